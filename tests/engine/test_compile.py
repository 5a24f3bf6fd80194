"""Compiled blocks make the plain run. Most cases skip code generation, which takes a minute."""

import shutil

import pytest
import torch
from torch._dynamo.utils import counters

import megatrain as mt
from megatrain.ops import compiled
from tests.oracle import PLAN, Block, Case, Language, assert_same, config, plain, trained

COMPILE = ["training.compile=true"]


class Logging(Block):
    def forward(self, hidden):
        mt.log("size", hidden.square().mean())
        return super().forward(hidden)


def compiled_run(case, settings, backend):
    compiled.BACKEND = backend
    counters.clear()
    # Older torch generates code that keeps the fused kernel's sums in float32, even for float64.
    torch.backends.cuda.enable_flash_sdp(backend != "inductor" or torch.__version__ >= "2.13")
    return trained(case, settings), counters["stats"]["unique_graphs"]


def check(pool, case, backend="aot_eager", **layout):
    settings = config(**layout, overrides=COMPILE)
    job = compiled_run, case, settings, backend
    run, graphs = pool.run(settings.topology.world_size, *job, deadline=280)[0]
    assert_same(run, plain(case))
    return run, graphs


@pytest.mark.parametrize(
    "layout",
    [
        {"pipe": 2},
        {"data": 2, "zero": 3, "activation_checkpointing_type": "every_layer"},
    ],
    ids=["zero bubble", "ZeRO-3"],
)
def test_all_blocks_share_a_compilation(pool, layout):
    assert 1 <= check(pool, Case(), **layout)[1] <= 2


def test_split_layers_run_between_the_compiled_parts_on_stages(pool):
    assert check(pool, Case(shard=PLAN), tensor=2, pipe=2)[1] >= 1


def test_a_compiled_block_still_logs(pool):
    case = Case(lambda: Language(block=Logging))
    expected = trained(case, config()).metrics
    assert check(pool, case)[0].metrics == [pytest.approx(each) for each in expected]


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler's back end needs g++")
def test_generated_code_makes_the_plain_run(pool):
    assert check(pool, Case(), "inductor", pipe=2)[1] >= 1


def test_verify_turns_dropout_off_in_compiled_code(monkeypatch):
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    torch.manual_seed(0)
    case, layout = Case(), config(data=2, overrides=[*COMPILE, "training.precision=bfloat16"])
    report = mt.verify(Language(dropout=0.5), case.loss, layout, case.batches[:1], count=case.count)
    assert report.endswith("Verified.")


def test_attention_recompute_is_refused_with_it():
    with pytest.raises(mt.UserError, match="compiler decides what attention keeps"):
        config(activation_checkpointing_type="attention", overrides=COMPILE)


def test_a_missing_compiler_is_named_before_the_first_step(monkeypatch):
    monkeypatch.setattr(compiled, "BACKEND", "inductor")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(mt.UserError, match="no-such-compiler was not found"):
        compiled.Compiler(None, torch.Tensor, torch.device("cpu"))
