"""What Hugging Face calls each parameter of our BERT."""

_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "segments": "token_type_embeddings",
    "norm": "LayerNorm",
}
_LAYER = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}
_HEADS = {
    "head": "qa_outputs",
    "head.transform": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.decoder": "cls.predictions",
}


def hugging_face_names(name: str) -> list[str]:
    """The tensors that make up the parameter `name` when joined along their first dimension."""
    if name == "head.decoder.weight":
        name = "bert.embeddings.words.weight"
    module, _, kind = name.rpartition(".")
    match module.split("."):
        case ["bert", "embeddings", part]:
            return [f"bert.embeddings.{_EMBEDDINGS[part]}.{kind}"]
        case ["bert", "layers", number, part]:
            return [f"bert.encoder.layer.{number}.{theirs}.{kind}" for theirs in _LAYER[part]]
    return [f"{_HEADS[module]}.{kind}"]


def modern_name(name: str) -> str:
    """Older files, and those of a model with no head, spell some names differently."""
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.")) else name
