"""What the general rules of shrinking get wrong, by a config's class. `...` keeps the default."""

from typing import Any

_SOUND = {
    "conv_dim": (8, 8),
    "conv_kernel": (3, 2),
    "conv_stride": (2, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_DECODER_START = {"decoder_start_token_id": 0}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "BambaConfig": {"attn_layer_indices": [1]},
    "BltConfig": {"use_cache": False},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "ConvNextConfig": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "Data2VecAudioConfig": _SOUND,
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DbrxFFNConfig": {"hidden_size": 32, "ffn_hidden_size": 32},
    "DeepseekV2Config": {"num_experts_per_tok": 2},
    "DoryConfig": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": ...},
    "Dots1Config": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "Gemma3nTextConfig": _SHARED_KEYS
    | {"intermediate_size": [16] * 4, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "Gemma4TextConfig": _SHARED_KEYS | {"global_head_dim": 16},
    "Gemma4UnifiedTextConfig": _SHARED_KEYS | {"global_head_dim": 16},
    "Gemma3Config": {"mm_tokens_per_image": 1},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "GraniteMoeHybridConfig": {"layer_types": ["linear_attention", "full_attention"]},
    "HubertConfig": _SOUND,
    "HunYuanDenseV1Config": {"head_dim": 8},
    "HunYuanMoEV1Config": {"head_dim": 8},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1Config": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 8,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"]},
    "LongT5Config": _DECODER_START | {"local_radius": 3},
    "Mamba2Config": {"num_heads": 8},
    "MinistralConfig": {"head_dim": 8},
    "MusicgenDecoderConfig": {"num_codebooks": 1},
    "MusicgenMelodyDecoderConfig": {"num_codebooks": 1},
    "NemotronConfig": {"num_key_value_heads": 2},
    "Qwen2VLTextConfig": {"rope_parameters": _THREE_AXES},
    "Qwen2VLVisionConfig": {"embed_dim": 16},
    "Qwen2_5_VLTextConfig": {"rope_parameters": _THREE_AXES},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"]},
    "ReformerConfig": {"is_decoder": True, "attn_layers": ["local", "lsh"], "hash_seed": 0}
    | {"axial_pos_embds": False, "local_attn_chunk_length": 4, "lsh_attn_chunk_length": 4},
    "ResNetConfig": {"hidden_sizes": [8, 16], "depths": [1, 1]},
    "SwinConfig": {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 8, "window_size": 2}
    | {"patch_size": 4, "hidden_size": ..., "num_layers": ...},
    "SwitchTransformersConfig": _DECODER_START
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "T5Config": _DECODER_START,
    "Wav2Vec2Config": _SOUND,
    "Wav2Vec2ConformerConfig": _SOUND,
    "WavLMConfig": _SOUND,
    "WhisperConfig": {"max_source_positions": 8},
    "XmodConfig": {"default_language": "en_XX"},
    "xLSTMConfig": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "use_cache": False},
    "ZambaConfig": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "ZayaConfig": {"num_experts_per_tok": 1},
}
