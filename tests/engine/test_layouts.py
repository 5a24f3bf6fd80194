"""One config and one seed give one run, on any layout."""

import random
from functools import partial

import pytest

from tests.oracle import (
    PLAN,
    Case,
    Language,
    assert_same,
    check,
    config,
    draw_layout,
    on_layout,
)

SIZES = [(1, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 1), (1, 4, 2), (2, 2, 2), (4, 2, 1), (1, 1, 8)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a2_each_kind_of_parallelism_matches_plain_pytorch_with_clipping(pool, sizes):
    check(pool, Case(shard=PLAN), config(*sizes, zero=1))


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_layout_matches_plain_pytorch(pool, seed):
    draw = random.Random(seed)
    check(pool, Case(shard=PLAN), config(micro=draw.choice([1, 2, 3, 8]), **draw_layout(draw)))


@pytest.mark.parametrize(
    "layout",
    [
        {"pipe": 2},
        {"pipe": 2, "data": 2},
        {"pipe": 3, "layers_per_stage": [0, 3, 1], "activation_checkpointing_type": "every_layer"},
        {"pipe": 2, "data": 2, "zero": 3, "activation_checkpointing_type": "every_pipe_stage"},
        {"pipe": 2, "pipe_schedule": "gpipe", "activation_checkpointing_type": "attention"},
    ],
    ids=str,
)
def test_a4_dropout_is_the_same_on_every_layout_and_under_recompute(pool, layout):
    case = Case(partial(Language, dropout=0.3))
    alone = on_layout(pool, case, config())
    assert alone.losses[0] != on_layout(pool, Case(), config()).losses[0]
    assert_same(on_layout(pool, case, config(**layout)), alone)
