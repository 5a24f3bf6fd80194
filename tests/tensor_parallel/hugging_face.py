"""Tiny Hugging Face models with their plans."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
Bert, Gpt2 = transformers.BertForMaskedLM, transformers.GPT2LMHeadModel
Llama, Qwen3 = transformers.LlamaForCausalLM, transformers.Qwen3ForCausalLM

SIZES = {"vocab_size": 101, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT_PLAN = {
    "*.self.query": "column",
    "*.self.key": "column",
    "*.self.value": "column",
    "*.intermediate.dense": "column",
    "*.output.dense": "row",
    "*.word_embeddings": "vocabulary",
    "*.decoder": "vocabulary",
}
GPT2_PLAN = {"*.c_attn": "qkv", "*.c_fc": "column", "*.c_proj": "row", "*.wte": "vocabulary"}
LLAMA_PLAN = {
    "*.[qkv]_proj": "column",
    "*.gate_proj": "column",
    "*.up_proj": "column",
    "*.o_proj": "row",
    "*.down_proj": "row",
    "*.embed_tokens": "vocabulary",
    "lm_head": "vocabulary",
}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
BERT = {"intermediate_size": 24, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "bert": (Bert, BERT, BERT_PLAN, "bert.encoder.layer"),
    "gpt2": (Gpt2, NO_DROPOUT, GPT2_PLAN, "transformer.h"),
    "llama": (Llama, GROUPED, LLAMA_PLAN, "model.layers"),
    "qwen3": (Qwen3, GROUPED, LLAMA_PLAN, "model.layers"),
}


def tiny(name, **options):
    """The model in float64, its plan and its blocks."""
    kind, settings, plan, blocks = MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES, **settings, **options, initializer_range=0.2))
    return model.double(), plan, blocks


def text(samples, length=7, seed=0):
    ids = torch.randint(101, (samples, length), generator=torch.Generator().manual_seed(seed))
    ids[0, 1] = 100
    mask = torch.ones_like(ids)
    mask[::2, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
