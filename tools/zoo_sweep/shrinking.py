"""Makes a model's default config tiny, and keeps one layer of each type that it has."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

WIDTH, HEADS, VOCABULARY, POSITIONS = 32, 4, 64, 64
_HEAD = WIDTH // HEADS

# For a whole number under one of these names. The first pattern that matches the name counts.
_SIZES = {
    r"(decoder_|unpadded_|pronunciation_|shape_|audio_|encoder_hash_byte_group_)?vocab(_size)?"
    r"|vocab_size_per_layer_input|ngram_vocab_size_base|codebook_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|dim|embedding_dim|(input_|output_)?embedding_size"
    r"|word_embed_proj_dim|lru_width|out_hidden_size|ple_embed_dim|hidden_size_global"
    r"|output_hidden_size|projection_(dim|size)|output_channels|vision_output_dim": WIDTH,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|dim_ff|d_inner|mlp_dim"
    r"|feed_forward_size|hidden_dim": 16,
    r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|linear_num_key_heads": 2,
    r"(swa_)?num_(encoder_|decoder_)?(attention_)?heads|n_heads?|((en|de)coder_)?attention_heads"
    r"|linear_num_(value_)?heads|index(er)?_n(um)?_heads|num_query_groups": HEADS,
    r"qk_head_dim": 2 * _HEAD,
    r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": _HEAD,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size|.*_embed_dim": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|zero_expert_num|hc_sinkhorn_iters": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": POSITIONS,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|index_topk": 4,
    r"(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state|rotary_dim|split_ngram_parts": 4,
    r"mamba_n(um)?_heads": 8,
    r"mamba_d_head": _HEAD,
    r"mamba_d_ssm": 2 * WIDTH,
    r"num_position_embeddings": 16,
    r"image_size": 16,
    r"patch_size": 8,
}
_DEPTH = re.compile(r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth")
_TOKEN = re.compile(r".*_token_(id|index)")
_NOISE = re.compile(r".*(drop|jitter|mask_\w+_prob).*")
_SPECIAL_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "image": 3, "video": 4, "audio": 5}
FIRST_PLAIN_TOKEN = 10


def shrunk(config: PreTrainedConfig, own: dict[str, dict[str, Any]]) -> PreTrainedConfig:
    """`own` has, by the name of a config's class, what the general rules get wrong for it."""
    values = config.to_dict()
    changes = {key: new for key in values if (new := _small(key, values[key])) is not None}
    changes |= _few_layers(values)
    if "qk_rope_head_dim" in values:  # Latent attention has keys for every head.
        changes["num_key_value_heads"] = HEADS
    for key in values:
        if isinstance(part := vars(config).get(key), PreTrainedConfig):
            changes[key] = shrunk(part, own).to_dict()
    if type(changes.get("text_config", {}).get("intermediate_size")) is int:
        # As in the real model, the text's layers outweigh the image's, and so are the blocks.
        changes["text_config"]["intermediate_size"] = 2 * WIDTH
    changes |= own.get(type(config).__name__, {})
    given = {key: copy.deepcopy(value) for key, value in changes.items() if value is not ...}
    return type(config)(**given)


def _small(key: str, value: Any) -> Any:
    """None keeps the default."""
    if _TOKEN.fullmatch(key) and value is not None:
        return _SPECIAL_TOKENS.get(key.partition("_token")[0], 6 + len(key) % 4)
    if type(value) is float and _NOISE.fullmatch(key):
        return 0.0
    if type(value) is int and value > 0:
        return next((size for name, size in _SIZES.items() if re.fullmatch(name, key)), None)
    return None


def _few_layers(values: dict[str, Any]) -> dict[str, Any]:
    """The first layer with each entry of the lists that have an entry for every layer."""
    depths = {key: n for key, n in values.items() if _DEPTH.fullmatch(key) and type(n) is int}
    depth = values.get("num_hidden_layers") or max(depths.values(), default=0)
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth > 3}
    kinds = [v for key, v in lists.items() if isinstance(v[0], str) or key == "no_rope_layers"]
    kept = {entries.index(entry) for entries in kinds for entry in entries} | {0}
    kept = sorted(kept if len(kept) > 1 else {0, 1})
    few = {key: [_small(key, v[n]) or v[n] for n in kept] for key, v in lists.items()}
    return dict.fromkeys(depths, len(kept)) | few
