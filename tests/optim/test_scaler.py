import math

import pytest
import torch

from tests.optim.rig import Rig, config_for, gradients_of

OVERFLOW = {**gradients_of(2), "scale": torch.tensor(math.inf)}


def scales(events, **scaler):
    """The scale after each step: `x` overflows, `.` does not."""
    rig, seen = Rig(config_for(loss_scaler={"enable": True, "initial_scale": 8, **scaler})), []
    for event in events:
        assert rig.step(OVERFLOW if event == "x" else gradients_of(2)).skipped == (event == "x")
        seen.append(rig.optimizer.loss_scale)
    return seen


def test_the_scale_falls_once_the_credit_is_spent_and_stops_at_the_minimum():
    assert scales("x.xxx", min_scale=2) == [8, 8, 4, 2, 2]


def test_clean_steps_raise_the_scale_and_refill_the_credit():
    assert scales("x...xx", window=2) == [8, 8, 8, 16, 16, 8]


def test_consecutive_hysteresis_forgives_lone_overflows():
    assert scales("x.x.xx", consecutive_hysteresis=True) == [8, 8, 8, 8, 8, 4]


def test_a_static_scale_stays():
    assert scales("xxx...", dynamic=False, window=1) == [8] * 6


def test_a_run_that_can_only_overflow_stops():
    with pytest.raises(FloatingPointError, match="50 steps in a row at the loss scale 1,"):
        scales("x" * 60)


def test_gradients_are_unscaled_by_the_scale_that_backward_used():
    settings = {"method": "sgd", "gradient_clipping": 0}
    scaled = Rig(config_for(loss_scaler={"enable": True, "window": 1}, **settings))
    plain = Rig(config_for(**settings))
    for step in range(1, 4):
        assert scaled.step(gradients_of(step)) == plain.step(gradients_of(step))
    assert scaled.optimizer.loss_scale == 2.0**34
    scaled.assert_weights({piece.name: piece.tensor for piece in plain.weight_pieces()})


@pytest.mark.parametrize(
    ("precision", "scaler", "scale"),
    [
        ("float16", {}, 2.0**16),
        ("float16", {"initial_scale": 64}, 64),
        ("float16", {"enable": False}, 1),
        ("bfloat16", {"initial_scale": 64}, 1),
        ("float32", {"enable": True}, 2.0**32),
    ],
)
def test_only_float16_is_scaled_unasked(precision, scaler, scale):
    optimizer = Rig(config_for(precision, loss_scaler=scaler)).optimizer
    assert (optimizer.loss_scale, optimizer.scales_loss) == (scale, scale != 1)
