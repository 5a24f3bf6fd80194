"""Selective recompute keeps a block's products, and does the rest again."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.ops import compiled
from tests.oracle import (
    PLAN,
    Block,
    Case,
    Language,
    assert_same,
    check,
    config,
    engine_for,
    language_loss,
    on_layout,
    token_batch,
)
from tests.pipeline.test_habits import Saving

SELECTIVE = {"activation_checkpointing_type": "selective"}
aten = torch.ops.aten


class Watching(TorchDispatchMode):
    """Counts the operations, and knows which ones' results are still alive."""

    def __init__(self):
        super().__init__()
        self.calls, self._made = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket] += 1
        if isinstance(result, torch.Tensor):
            self._made.append((func.overloadpacket, StorageWeakRef(result.untyped_storage())))
        return result

    def alive(self):
        return Counter(name for name, storage in self._made if not storage.expired())


def watched(**layout):
    watching, alive = Watching(), []

    def loss(model, batch):
        value = language_loss(model, batch)
        alive.append(watching.alive())
        return value

    engine = engine_for(Case(loss=loss), config(**layout))
    with watching:
        engine.train_step([token_batch(0, 2)])
    return watching.calls, alive[0]


def test_no_product_is_done_again_and_no_activation_is_kept():
    (calls, alive), (calls_again, alive_again) = watched(), watched(**SELECTIVE)
    for product in aten.mm, aten.addmm, aten._scaled_dot_product_flash_attention_for_cpu:
        assert calls_again[product] == calls[product] > 0
    assert (calls[aten.gelu], alive[aten.gelu]) == (4, 4)
    assert (calls_again[aten.gelu], alive_again[aten.gelu]) == (8, 0)


def saved_by_a_compiled_block(settings):
    compiled.BACKEND, sizes = "aot_eager_decomp_partition", []

    def loss(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t, lambda t: t
        ):
            return language_loss(model, batch)

    engine_for(Case(partial(Language, 1), loss), settings).train_step([token_batch(0, 2, 64)])
    return sum(sizes)


def test_a_compiled_block_keeps_less_too(pool):
    usual, selective = (
        pool.run(
            1, saved_by_a_compiled_block, config(**layout, overrides=["training.compile=true"])
        )
        for layout in ({}, SELECTIVE)
    )
    assert selective[0] < 0.85 * usual[0]


class InPlace(Block):
    def forward(self, hidden):
        output = self.down(F.relu(self.up(super().forward(hidden)), inplace=True))
        output += hidden
        return output * output.sigmoid()


@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"data": 2, "pipe": 2, "zero": 3}], ids=str)
def test_a_product_that_is_changed_in_place_is_done_again(pool, layout):
    check(pool, Case(partial(Language, block=InPlace), shard=PLAN), config(**layout, **SELECTIVE))


def test_a_block_may_have_a_checkpoint_of_its_own(pool):
    check(pool, Case(partial(Language, block=partial(Saving, True))), config(**SELECTIVE))


def test_it_repeats_dropout(pool):
    case = Case(partial(Language, dropout=0.3))
    assert_same(on_layout(pool, case, config(pipe=2, **SELECTIVE)), on_layout(pool, case, config()))
