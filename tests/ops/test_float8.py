"""Linear layers in 8 bits: their numbers, and their runs on each kind of layout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import megatrain as mt
from megatrain.ops import compiled, float8
from tests.oracle import (
    VOCABULARY,
    Case,
    assert_same,
    config,
    engine_for,
    entropy,
    on_layout,
    plain,
)

FLOAT8 = ["training.float8=true"]


def rounded(tensor, dtype):
    scale = tensor.abs().max() / torch.finfo(dtype).max
    return (tensor / scale).to(dtype).float() * scale


@pytest.mark.parametrize("tokens", [16, 21])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_each_product_is_that_of_its_rounded_operands(tokens, size):
    torch.manual_seed(0)
    input, weight, bias = torch.randn(1, tokens, 32) * size, torch.randn(48, 32), torch.randn(48)
    leaves, upstream = (
        [t.requires_grad_() for t in (input, weight, bias)],
        torch.randn(1, tokens, 48),
    )
    output = float8.linear(*leaves)
    found = output, *torch.autograd.grad(output, leaves, upstream)
    x, w = (rounded(each.detach(), torch.float8_e4m3fn) for each in (input[0], weight))
    g = rounded(upstream[0], torch.float8_e5m2)
    expected = x @ w.t() + bias, g @ w, g.t() @ x, upstream.sum((0, 1))
    exact = F.linear(*leaves), *torch.autograd.grad(F.linear(*leaves), leaves, upstream)
    for ours, theirs, unrounded in zip(found, expected, exact, strict=True):
        assert (ours - theirs).double().norm() < 1e-5 * theirs.double().norm()
        assert (ours - unrounded).double().norm() < 0.08 * unrounded.double().norm()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_is_not_clipped_away(value):
    input = torch.ones(16, 16)
    assert float8.linear(0 * input, input).eq(0).all()
    input[3, 3] = value
    assert not float8.linear(input, torch.ones(16, 16)).isfinite().all()


def llama(width=32):
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))


def loss(model, batch):
    return entropy(model(batch["tokens"]).logits, batch)


CASE = Case(llama, loss, blocks="model.layers")


def error(run, expected):
    """Of the change in the blocks' matrices, over that change."""
    start, names = CASE.build().state_dict(), [n for n in expected.weights if "_proj" in n]
    wrong, moved = (
        torch.cat([(expected.weights[name] - other[name]).flatten() for name in names]).norm()
        for other in (run.weights, start)
    )
    return wrong / moved


@pytest.fixture(scope="module")
def alone(pool):
    return on_layout(pool, CASE, config(overrides=FLOAT8))


def test_a_run_follows_the_plain_one_within_its_rounding(alone):
    assert 0.01 < error(alone, plain(CASE)) < 0.2


@pytest.mark.parametrize(
    "layout",
    [
        {"pipe": 2, "activation_checkpointing_type": "selective"},
        {"data": 2, "zero": 3, "activation_checkpointing_type": "every_layer"},
    ],
    ids=str,
)
def test_layouts_that_split_no_tensor_round_alike(pool, alone, layout):
    assert_same(on_layout(pool, CASE, config(**layout, overrides=FLOAT8)), alone)


@pytest.mark.parametrize(
    ("layout", "compiles"),
    [({"tensor": 2}, False), ({"tensor": 2, "sequence_parallel": True}, True)],
    ids=str,
)
def test_split_and_compiled_layers_round_as_much(pool, monkeypatch, layout, compiles):
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    settings = config(**layout, overrides=[*FLOAT8, f"training.compile={compiles}"])
    assert 0.01 < error(on_layout(pool, CASE, settings), plain(CASE)) < 0.2


def test_a_model_with_no_layer_that_suits_is_refused():
    with pytest.raises(mt.UserError, match="finds no nn.Linear"):
        engine_for(Case(partial(llama, 24), loss, blocks=None), config(overrides=FLOAT8))


def test_a_split_that_leaves_an_odd_size_is_refused(pool):
    with pytest.raises(mt.UserError, match=r"a tensor rank holds \[8, 16\]"):
        on_layout(pool, Case(partial(llama, 16), loss, blocks=None), config(2, overrides=FLOAT8))
