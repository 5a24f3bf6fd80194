"""What Hugging Face calls the settings and parameters of our decoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megatrain.models.gpt import GptShape

# What their models must have, to be ours.
FIXED: dict[str, dict[str, Any]] = {
    "gpt2": {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    "llama": {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
}
_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}
_ALIKE = ("model_type", "vocab_size", "tie_word_embeddings", "initializer_range")
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_LLAMA = ("num_key_value_heads", "head_dim", "max_position_embeddings", "attention_dropout")
_SETTINGS = {
    "gpt2": {key: key for key in (*_ALIKE, "resid_pdrop", "embd_pdrop")}
    | dict(zip(_SIZES, ("n_embd", "n_layer", "n_head", "n_inner"), strict=True))
    | {
        "max_position_embeddings": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "attention_dropout": "attn_pdrop",
    },
    "llama": {key: key for key in (*_ALIKE, *_SIZES, *_LLAMA, "rope_theta", "rope_scaling")}
    | {"norm_eps": "rms_norm_eps"},
}
_MODULES = {
    "gpt2": {
        "word_embeddings": "transformer.wte",
        "position_embeddings": "transformer.wpe",
        "layers": "transformer.h",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    "llama": {
        "word_embeddings": "model.embed_tokens",
        "layers": "model.layers",
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.gate_proj mlp.up_proj",
        "down": "mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
}


def hugging_face_names(shape: GptShape, name: str) -> list[Any]:
    """The tensors that make up the parameter `name`, in the form of export_names.json."""
    if name == "head.weight" and shape.tie_word_embeddings:
        return []
    modules, (*path, kind) = _MODULES[shape.model_type], name.split(".")
    if len(path) == 1:
        return [f"{modules[path[0]]}.{kind}"]
    _, number, part = path
    names = [f"{modules['layers']}.{number}.{each}.{kind}" for each in modules[part].split()]
    if not shape.is_llama:  # Its Conv1D layers hold their weights transposed.
        return [{"name": names[0], "transposed": kind == "weight" and "norm" not in part}]
    group = shape.num_attention_heads // shape.num_key_value_heads if part == "qkv" else 1
    return [{"name": names[0], "share": group}, *names[1:]]


def modern_name(shape: GptShape, name: str) -> str:
    """The file of a model with no head leaves out the first part of each name."""
    base = "model." if shape.is_llama else "transformer."
    return name if name.startswith((base, "lm_head.")) else base + name


def to_hugging_face(shape: GptShape) -> dict[str, Any]:
    kind, values = shape.model_type, dataclasses.asdict(shape)
    settings = {theirs: values[ours] for ours, theirs in _SETTINGS[kind].items()}
    return {"architectures": [_CLASSES[kind]], **FIXED[kind], **settings}


def from_hugging_face(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = _SETTINGS[settings["model_type"]]
    found = {ours: settings.get(theirs) for ours, theirs in names.items()}
    # transformers 5 keeps in one place what earlier versions kept in two.
    rope = dict(settings.get("rope_parameters") or found.pop("rope_scaling", None) or {})
    found["rope_theta"] = rope.pop("rope_theta", found.get("rope_theta"))
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        found["rope_scaling"] = rope
    return {key: value for key, value in found.items() if value is not None}
