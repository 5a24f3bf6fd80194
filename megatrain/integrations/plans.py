"""The tensor plans that Hugging Face's models carry, and ready ones for some that have none."""

from fnmatch import filter as matching

from torch import nn

from megatrain.integrations.models import pretrained_parts

# Whatever has another style stays whole, which is slower and as exact.
_STYLES = {
    "colwise": "column",
    "packed_colwise": "fused:1,1",
    "rowwise": "row",
    "rowwise_split_input": "row",
    "rowwise_rep": "row",
    "colwise_gather_output": "vocabulary",
    "colwise_rep": "vocabulary",
    "embedding_rowwise": "vocabulary",
}
_READY_PLANS = {
    "bert": {
        **{f"*.self.{name}": "column" for name in ("query", "key", "value")},
        "*.intermediate.dense": "column",
        "*.output.dense": "row",
        "*.word_embeddings": "vocabulary",
        "*.predictions.decoder": "vocabulary",
    },
    "gpt2": {"*.attn.c_attn": "qkv", "*.c_fc": "column", "*.c_proj": "row", "wte": "vocabulary"},
}


def own_plan(model: nn.Module) -> dict[str, str]:
    """The tensor plans of the Hugging Face models in `model`, by whole module names."""
    plan = {}
    for path, part in pretrained_parts(model).items():
        theirs = getattr(part, "_tp_plan", None) or {}
        styles = {key: _STYLES[s] for key, s in theirs.items() if s in _STYLES}
        modules = dict(part.named_modules())
        for pattern, style in (styles or _READY_PLANS.get(part.config.model_type, {})).items():
            for name in matching(modules, pattern):
                layer = getattr(modules[name], "base_layer", modules[name])
                if isinstance(layer, nn.Linear | nn.Embedding) or hasattr(layer, "nf"):
                    plan[f"{path}.{name}".lstrip(".")] = style
    return plan
