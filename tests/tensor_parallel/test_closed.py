"""A block whose plan is closed runs on local tensors, and any other stays on split ones."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from megatrain.parallel.pipeline import library
from megatrain.parallel.tensor.closed import ClosedBlock
from tests.oracle import (
    PLAN,
    WIDTH,
    Block,
    Case,
    Language,
    assert_same,
    config,
    engine_for,
    entropy,
    plain,
    token_batch,
    trained,
)
from tests.pipeline import test_hugging_face as hugging_face

BATCHES = [token_batch(seed, length=length) for seed, length in enumerate([6, 4, 5])]


def with_verdicts(case, settings):
    """The run, and for each trial the number of its partial parameters, or None if it failed."""
    verdicts, real = set(), ClosedBlock.try_out

    def try_out(*args):
        plan = real(*args)
        verdicts.add(plan and len(plan.partial))
        return plan

    with (
        patch.object(ClosedBlock, "try_out", try_out),
        patch.object(library, "_LIBRARIES", (*library._LIBRARIES, "tests.")),
    ):
        return trained(case, settings), verdicts


def verdicts_of(pool, case, tolerance=1e-10, **layout):
    settings = config(tensor=2, **layout)
    run, verdicts = pool.run(settings.topology.world_size, with_verdicts, case, settings)[0]
    assert_same(run, plain(case), tolerance)
    return verdicts


def own_loss(model, batch):
    return entropy(model(batch["tokens"]).logits, batch)


def without_float32(build):
    """Their norms round to float32, which would hide any error below that."""
    model = build()
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.__class__ = torch.nn.RMSNorm
            module.normalized_shape, module.eps = module.weight.shape, 1e-6
            module.elementwise_affine = True
    return model


@pytest.mark.parametrize(
    ("model", "layout", "partial_parameters"),
    [
        ("llama", {}, 0),
        ("llama", {"pipe": 2, "activation_checkpointing_type": "selective"}, 0),
        ("llama", {"sequence_parallel": True, "pipe": 2}, 2),
        ("llama", {"sequence_parallel": True, "activation_checkpointing_type": "selective"}, 2),
        ("qwen3", {"data": 2, "zero": 3, "activation_checkpointing_type": "every_layer"}, 2),
        ("lora", {}, 2),
        ("bert", {}, 0),
    ],
    ids=str,
)
def test_hugging_faces_blocks_run_on_local_tensors(pool, model, layout, partial_parameters):
    build = partial(without_float32, getattr(hugging_face, model))
    case = Case(build, own_loss, BATCHES, blocks=None)
    assert verdicts_of(pool, case, **layout) == {partial_parameters}


class WholeSize(Block):
    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).view(*hidden.shape[:2], 2 * WIDTH).tanh())


class ScaledByShape(Block):
    def __init__(self, dropout):
        super().__init__()
        torch.nn.init.zeros_(self.down.weight)  # So that the real weights would hide it.

    def forward(self, hidden):
        inner = self.up(hidden)
        return hidden + self.down(inner / inner.shape[-1])


class AcrossFeatures(Block):
    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).softmax(-1))


class GatedByItsInput(Block):
    """The same in forward on local tensors, but the gate's gradient would lack a rank's part."""

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden) * hidden[..., :1])


class Leaking(Block):
    def forward(self, hidden):
        self.inner = self.up(hidden)
        return hidden + self.down(F.gelu(self.inner))


def with_leak(model, batch):
    return entropy(model(batch["tokens"]), batch) + model.blocks[0].inner.square().mean()


@pytest.mark.parametrize("block", [WholeSize, ScaledByShape, AcrossFeatures, GatedByItsInput])
def test_a_block_that_local_tensors_would_change_stays_split(pool, block):
    case = Case(partial(Language, 2, block=block), batches=BATCHES, shard=PLAN)
    assert verdicts_of(pool, case) == {None}


def test_a_block_that_leaves_a_split_tensor_behind_stays_split(pool):
    case = Case(partial(Language, 2, block=Leaking), with_leak, [BATCHES], shard=PLAN)
    assert verdicts_of(pool, case) == {None}


@pytest.mark.parametrize(("sequence_parallel", "count"), [(False, 0), (True, 4)])
def test_a_flat_block_runs_on_local_tensors(pool, sequence_parallel, count):
    case = Case(batches=BATCHES, shard=PLAN)
    assert verdicts_of(pool, case, sequence_parallel=sequence_parallel, pipe=2) == {count}


def checkpointing(reentrant):
    model = without_float32(hugging_face.llama)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_works_with_a_split(pool, reentrant):
    case = Case(partial(checkpointing, reentrant), own_loss, BATCHES, blocks=None)
    assert verdicts_of(pool, case) == set()


def meddled_with_on_rank_0(case, settings):
    engine, losses = engine_for(case, settings), []
    for number, batch in enumerate(case.batches):
        if engine.is_main and number == 1:
            engine.model.config.note = "changed"
        if engine.is_main and number == 2:
            engine.model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
        losses.append(engine.train_step(batch).loss)
    return losses


def test_a_script_may_change_or_hook_a_block_on_one_rank(pool):
    case = Case(partial(without_float32, hugging_face.llama), own_loss, BATCHES, blocks=None)
    found = pool.run(
        2, meddled_with_on_rank_0, case, config(2, sequence_parallel=True), deadline=60
    )
    assert found[0] == pytest.approx(plain(case).losses, rel=1e-10)
