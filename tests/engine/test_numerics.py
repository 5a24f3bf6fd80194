"""torch's flags belong to a process, so each test has a rank of its own."""

import os

import pytest
import torch
from torch import backends

import megatrain as mt
from megatrain.verification.command import run_verified
from tests.oracle import PLAN, Case, check, config, engine_for, labelled, language_loss

SCRIPTS = {
    "nothing": lambda: None,
    "older flag": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "precision": lambda: torch.set_float32_matmul_precision("medium"),
    "one switch": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "every switch": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def uses_tf32():
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [operation.fp32_precision == "tf32" for operation in operations]


def older_flags():
    """torch's compiler reads these."""
    try:
        return backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:
        return "mixed"


def follow_the_key(script):
    SCRIPTS[script]()
    before = uses_tf32(), older_flags()
    engine_for(Case(), config())
    assert (uses_tf32(), older_flags()) == before
    for allowed, precision in (False, "highest"), (True, "high"):
        engine_for(Case(), config(overrides=[f"training.tf32={allowed}"]))
        assert (uses_tf32(), older_flags()) == ([allowed] * 3, (allowed, precision))


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_tf32_key_overrules_the_script_only_if_given(pool, script):
    pool.run(1, follow_the_key, script)


def watched_loss(seen):
    def loss(model, batch):
        seen.extend(uses_tf32())
        return language_loss(model, batch)

    return loss


def verify_in_a_test(script):
    SCRIPTS[script]()
    before, seen = (uses_tf32(), older_flags()), []
    settings, case = config(overrides=["training.tf32=true"]), Case()
    mt.verify(case.build(), watched_loss(seen), settings, case.batches[:1], count=labelled)
    assert seen and not any(seen)
    assert (uses_tf32(), older_flags()) == before


@pytest.mark.parametrize("script", SCRIPTS)
def test_verify_turns_tf32_off_and_puts_the_flags_back(pool, script):
    pool.run(1, verify_in_a_test, script)


def verify_a_script():
    seen = []

    def job():
        case = Case(loss=watched_loss(seen))
        engine_for(case, config(overrides=["training.tf32=true"])).train_step(case.batches[0])

    with pytest.raises(SystemExit, match="0"):
        run_verified(job, 1, None, True)
    assert seen and not any(seen) and all(uses_tf32())


def test_the_verify_command_turns_tf32_off_during_its_steps(pool):
    pool.run(1, verify_a_script)


def follow_the_deterministic_key():
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    backends.cudnn.benchmark = True
    for value, expected in ("null", False), ("true", True), ("null", True), ("false", False):
        engine_for(Case(), config(overrides=[f"training.deterministic={value}"]))
        assert torch.are_deterministic_algorithms_enabled() == expected
    assert not backends.cudnn.benchmark and os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_the_deterministic_key_sets_what_torch_asks_for(pool):
    pool.run(1, follow_the_deterministic_key)


@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 2, 2)])
def test_a_deterministic_run_is_the_plain_run(pool, sizes):
    """In this mode torch fills new memory with NaN, so a read before a write would show."""
    check(pool, Case(shard=PLAN), config(*sizes, zero=3, overrides=["training.deterministic=true"]))
