"""What Hugging Face's models say about themselves: tensor plans, stored names and settings.

Nothing here imports `transformers` or `peft` unless the model comes from them.
"""

import json
import re
from collections.abc import Callable, Collection
from fnmatch import filter as matching
from importlib import import_module
from typing import Any

from torch import nn

from megatrain.checkpoint.export import WEIGHTS_NAME_FILE
from megatrain.checkpoint.export_names import NAMES_FILE
from megatrain.errors import UserError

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
_PLAIN_ADAPTERS: dict[str, tuple[object, ...]] = {
    "init_lora_weights": (True, "gaussian", "orthogonal"),
    "use_dora": (),
    "trainable_token_indices": (),
}
_QUANTIZED = re.compile(r"\.(weight_scale(_inv)?|weight\.absmax|SCB|qweight)$")


def own_plan(model: nn.Module) -> dict[str, str]:
    """The tensor plans of the Hugging Face models in `model`, by whole module names."""
    plan = {}
    for path, part in _pretrained_parts(model).items():
        theirs = getattr(part, "_tp_plan", None) or {}
        styles = {key: _STYLES[s] for key, s in theirs.items() if s in _STYLES}
        modules = dict(part.named_modules())
        for pattern, style in (styles or _READY_PLANS.get(part.config.model_type, {})).items():
            for name in matching(modules, pattern):
                layer = getattr(modules[name], "base_layer", modules[name])
                if isinstance(layer, nn.Linear | nn.Embedding) or hasattr(layer, "nf"):
                    plan[f"{path}.{name}".lstrip(".")] = style
    return plan


def stored_names(model: nn.Module, stored: Collection[str]) -> dict[str, str]:
    """For the model's weights and buffers, their names in a file with the names `stored`.

    The file may be of the model without its head or its adapters, or have an older spelling.
    """
    own = model.state_dict(keep_vars=True)
    found = {name: name for name in stored if name in own}
    if marks := [name for name in stored if name not in own and _QUANTIZED.search(name)]:
        raise UserError(
            f"weights= holds {marks[0]}, so it is quantized, and its values mean nothing without "
            "their scales. Give the model's weights from before they were quantized."
        )
    path, part = next(iter(_pretrained_parts(model).items()), ("", None))
    if part is None:
        return found
    if not any(".lora_" in name for name in stored):
        _refuse_derived_adapters(part)
    inside: dict[str, list[str]] = {}  # peft keeps two copies of a module that it trains whole.
    for name in part.state_dict(keep_vars=True):
        inside.setdefault(_without_adapters(name), []).append(f"{path}.{name}".lstrip("."))
    rename = _renaming(part, inside)
    for name in stored:
        renamed, is_converted = rename(name)
        full = [each for each in inside.get(renamed, ()) if each not in found]
        if not full or name in found:
            continue
        if is_converted:
            raise UserError(
                f"weights= holds {name}, which transformers must convert to make {full[0]}. Load "
                "the model with from_pretrained, and either pass that, or save it once with "
                "save_pretrained(folder, save_original_format=False) and give that folder."
            )
        found |= dict.fromkeys(full, name)
    return found


def files_beside_weights(model: Any) -> dict[str, bytes]:
    """With these, an export is a folder that `transformers`, or for adapters `peft`, loads."""
    if hasattr(model, "get_base_model") and hasattr(model, "peft_config"):
        # A learnt prompt is computed as peft saves it, so such a model is exported whole.
        return {} if model.active_peft_config.is_prompt_learning else _adapter_files(model)
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    settings = json.loads(model.config.to_json_string())
    if classes := _pretrained_parts(model).get(""):
        settings["architectures"] = [type(classes).__name__]
    # An export holds master weights, and not those of the file that the model came from.
    files = {"config.json": _json({k: v for k, v in settings.items() if not k.endswith("dtype")})}
    if (generation := getattr(model, "generation_config", None)) is not None:
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _pretrained_parts(model: nn.Module) -> dict[str, Any]:
    def is_pretrained(module: nn.Module) -> bool:
        return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)

    return {path: module for path, module in model.named_modules() if is_pretrained(module)}


def _refuse_derived_adapters(model: nn.Module) -> None:
    """These start from the base's values, which are random until the files are read."""
    for settings in getattr(model, "peft_config", {}).values():
        for key, plain in _PLAIN_ADAPTERS.items():
            if (value := getattr(settings, key, None)) and value not in plain:
                raise UserError(
                    f"With {key}={value!r}, peft makes the adapters from the model's weights, "
                    "before weights= is read. Load the model with from_pretrained, add the "
                    "adapters to that, and leave weights= out."
                )


def _without_adapters(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)


def _renaming(model: Any, names: dict[str, list[str]]) -> Callable[[str], tuple[str, Any]]:
    """A stored name as `from_pretrained` reads it, and whether that also changes the values."""
    prefix = model.base_model_prefix

    def by_prefix(name: str) -> tuple[str, bool]:
        spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
        return next((each for each in spellings if each in names), name), False

    try:
        loading = import_module("transformers.core_model_loading")
        rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:  # Before version 5, only the prefix could differ.
        return by_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    return lambda name: loading.rename_source_key(name, renamings, converters, prefix, names)


def _adapter_files(model: Any) -> dict[str, bytes]:
    """As with `save_pretrained`, the adapters alone."""
    adapter, names = model.active_adapter, list(model.state_dict(keep_vars=True))
    # peft picks and renames the entries of a state dict; each stands here for its own name.
    chosen = import_module("peft").get_peft_model_state_dict(
        model, {name: name for name in names}, adapter, save_embedding_layers=False
    )
    exported: dict[str, list[str]] = {name: [] for name in names}
    for theirs, ours in chosen.items():
        exported[ours].append(theirs)
    settings = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    return {
        "adapter_config.json": _json(settings),
        NAMES_FILE: _json(exported),
        WEIGHTS_NAME_FILE: b"adapter_model.safetensors",
    }


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2, default=sorted).encode()
