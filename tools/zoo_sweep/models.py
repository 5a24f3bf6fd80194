"""Which models the sweep has, and a tiny one of each with its batches."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .settings import OWN_SETTINGS
from .shrinking import FIRST_PLAIN_TOKEN, VOCABULARY, shrunk

Batch = dict[str, Tensor]
SAMPLES = 2

_OTHERS = {
    "encoder": "ForMaskedLM Albert Bert ConvBert DebertaV2 DistilBert Electra MPNet ModernBert "
    "Roberta XLMRoberta",
    "encoder-decoder": "ForConditionalGeneration Bart LongT5 M2M100 MBart MT5 Pegasus "
    "SwitchTransformers T5 T5Gemma",
    "vision": "ForImageClassification Beit ConvNext DeiT Dinov2 ResNet Siglip Swin ViT",
    "speech": "ForSequenceClassification Data2VecAudio Hubert Wav2Vec2 Wav2Vec2Conformer WavLM",
    "speech to text": "ForConditionalGeneration Whisper",
    "vision-language": "ForConditionalGeneration Gemma3 Idefics3 Llava Mistral3 PaliGemma Qwen2VL "
    "Qwen2_5_VL Qwen3VL",
}


def listed() -> list[tuple[str, str]]:
    """Each model's kind and class."""
    found = [("causal", name) for name in sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))]
    for kind, names in _OTHERS.items():
        head, *bodies = names.split()
        found += [(kind, body + head) for body in bodies]
    return found


def build(name: str) -> Any:
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(shrunk(kind.config_class(), OWN_SETTINGS))
    with torch.no_grad():
        for weight in model.parameters():
            # A gate that starts at zero would hide all that lies behind it.
            weight.add_(torch.randn(weight.shape), alpha=0.02)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def loss(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**batch)
    if output.get("loss") is not None:
        return output.loss
    return output.logits.log_softmax(-1)[..., 0].mean().neg()


def micro_batch(kind: str, config: Any, dtype: torch.dtype, length: int, seed: int) -> Batch:
    torch.manual_seed(seed)
    batch = _BATCHES.get(kind, _text)(config, dtype, length)
    if config.model_type == "git":  # It has no loss without an image.
        return _image(config, dtype, length) | batch
    if config.model_type.startswith("musicgen"):  # It has a label for each codebook.
        batch["labels"] = batch["labels"][..., None]
    return batch


def _text(config: Any, dtype: torch.dtype, length: int) -> Batch:
    tokens = torch.randint(FIRST_PLAIN_TOKEN, VOCABULARY, (SAMPLES, length))
    mask = torch.ones_like(tokens)
    mask[-1, -int(torch.randint(1, 3, ())) :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def _image(config: Any, dtype: torch.dtype, length: int) -> Batch:
    pixels = torch.randn(SAMPLES, 3, 16, 16, dtype=dtype)
    return {"pixel_values": pixels, "labels": torch.randint(2, (SAMPLES,))}


def _sound(config: Any, dtype: torch.dtype, length: int) -> Batch:
    sound = torch.randn(SAMPLES, 5 * length, dtype=dtype)
    return {"input_values": sound, "labels": torch.randint(2, (SAMPLES,))}


def _spectrum(config: Any, dtype: torch.dtype, length: int) -> Batch:
    shape = SAMPLES, config.num_mel_bins, 2 * config.max_source_positions
    labels = _text(config, dtype, length)["labels"]
    return {"input_features": torch.randn(shape, dtype=dtype), "labels": labels}


def _text_with_image(config: Any, dtype: torch.dtype, length: int) -> Batch:
    """Each image has 2 x 2 patches, which some models merge into one token."""
    batch, pixels, family = (
        _text(config, dtype, length),
        _image(config, dtype, length)["pixel_values"],
        config.model_type,
    )
    tokens = 4 if family in ("llava", "paligemma") else 1
    batch["input_ids"][:, 1 : 1 + tokens] = config.image_token_id
    is_image = (batch["input_ids"] == config.image_token_id).long()
    if family.startswith("qwen"):
        pixels = pixels.reshape(4 * SAMPLES, -1).repeat(1, 2)
        batch["image_grid_thw"] = torch.tensor([[1, 2, 2]] * SAMPLES)
        batch["mm_token_type_ids"] = is_image
    elif family == "idefics3":
        pixels = pixels[:, None]
    elif family == "mistral3":
        batch["image_sizes"] = torch.tensor([[16, 16]] * SAMPLES)
    elif family in ("gemma3", "paligemma"):
        batch["token_type_ids"] = is_image
    return batch | {"pixel_values": pixels}


_BATCHES: dict[str, Callable[[Any, torch.dtype, int], Batch]] = {
    "vision": _image,
    "speech": _sound,
    "speech to text": _spectrum,
    "vision-language": _text_with_image,
}
