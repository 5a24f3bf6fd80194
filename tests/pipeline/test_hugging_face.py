"""Hugging Face's models, as they are, in a pipeline."""

import pytest
import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    Wav2Vec2Config,
    Wav2Vec2ForSequenceClassification,
)

from tests.oracle import VOCABULARY, Case, assert_same, config, entropy, on_layout, plain

SHAPE = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT = SHAPE | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


def bert():
    return BertForMaskedLM(BertConfig(**TEXT, intermediate_size=16)).eval()


def gpt2():
    return GPT2LMHeadModel(GPT2Config(**TEXT, n_positions=16)).eval()


def llama():
    return LlamaForCausalLM(LlamaConfig(**TEXT, intermediate_size=16, num_key_value_heads=1))


def t5():
    shape = T5Config(vocab_size=VOCABULARY, d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    return T5ForConditionalGeneration(shape).eval()


def wav2vec2():
    convolutions = {"conv_dim": (4, 4), "conv_kernel": (3, 2), "conv_stride": (2, 1)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    shape = Wav2Vec2Config(
        **SHAPE, **convolutions, **positions, intermediate_size=16, do_stable_layer_norm=True
    )
    return Wav2Vec2ForSequenceClassification(shape).eval()


def text_loss(model, batch):
    tokens = batch["tokens"]
    mask = (torch.arange(tokens.shape[1]) < 3 + tokens[:, :1] % 3).long()
    extra = {"decoder_input_ids": tokens.flip(1)} if model.config.is_encoder_decoder else {}
    output = model(input_ids=tokens, attention_mask=mask, output_hidden_states=True, **extra)
    inner = sum((output.get("hidden_states") or output.encoder_hidden_states)[1:])
    return entropy(output.logits + inner.mean(-1, keepdim=True) * output.logits.tanh(), batch)


def speech_loss(model, batch):
    logits = model(batch["tokens"].double().repeat(1, 4).sin()).logits
    return torch.nn.functional.cross_entropy(logits, batch["tokens"][:, 0] % 2)


CASES = {
    **{model.__name__: Case(model, text_loss, blocks=None) for model in (bert, gpt2, llama, t5)},
    "wav2vec2": Case(wav2vec2, speech_loss, count=None, blocks=None),
}


@pytest.mark.parametrize(
    "layout",
    [
        {"pipe": 3, "layers_per_stage": [0, 3, 1], "activation_checkpointing_type": "every_layer"},
        {"pipe": 2, "data": 2, "zero": 3, "pipe_schedule": "interleaved"},
    ],
    ids=["uneven", "ZeRO-3"],
)
@pytest.mark.parametrize("name", CASES)
def test_an_unmodified_model_matches_its_plain_run(pool, name, layout):
    # Llama and T5 take their norms in float32, whatever the dtype of the model.
    tolerance = 1e-6 if name in ("llama", "t5") else 1e-10
    settings = config(**layout, overrides=["optimizer.gradient_clipping=0"])
    assert_same(on_layout(pool, CASES[name], settings), plain(CASES[name], clip=0), tolerance)
