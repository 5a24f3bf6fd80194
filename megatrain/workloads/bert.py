"""What the BERT workloads share: the model's shape, tokenizer, weights and tensor plan."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint import Files
from megatrain.config import Config
from megatrain.config.workloads.bert import check_bert
from megatrain.engine import Engine
from megatrain.errors import UserError
from megatrain.models.bert import BertForMaskedWords, BertForSpans, BertShape
from megatrain.trainer import saved_files
from megatrain.workloads import pretrained
from megatrain.workloads.text import tokenizers
from megatrain.workloads.text.tokenizers import Tokenizer

_ENCODER_PLAN = {
    "bert.embeddings.words": "vocabulary",
    "bert.layers.*.qkv": "qkv",
    "bert.layers.*.attention_out": "row",
    "bert.layers.*.up": "column",
    "bert.layers.*.down": "row",
}
PLANS = {
    BertForSpans: _ENCODER_PLAN,
    BertForMaskedWords: _ENCODER_PLAN | {"head.decoder": "vocabulary"},
}
_EXPORTED_AS = {BertForSpans: "BertForQuestionAnswering", BertForMaskedWords: "BertForMaskedLM"}

log = logging.getLogger("megatrain")


def chosen_tokenizer(config: Config) -> Tokenizer | None:
    """The one that the config names, or the checkpoint's, or the pretrained model's."""
    saved = tokenizers.from_files(saved_files(config), "The checkpoint's tokenizer")
    if config.data.tokenizer is not None:
        named = tokenizers.load(config.data.tokenizer, "data.tokenizer")
        if saved and saved.fingerprint != named.fingerprint:
            raise UserError(
                f"data.tokenizer {config.data.tokenizer} is not the tokenizer with which the "
                "checkpoint was trained. Remove the key, or start afresh in another save_dir."
            )
        return named
    if saved or config.architecture.pretrained is None:
        return saved
    return tokenizers.load(config.architecture.pretrained, pretrained.KEY)


def shape_of(config: Config, tokenizer: Tokenizer | None) -> BertShape:
    architecture = config.architecture
    defaults = {"vocab_size": tokenizer.size} if tokenizer else {}
    if architecture.pretrained is not None:
        theirs = pretrained.settings_of(architecture.pretrained)
        defaults |= theirs
        for key, value in architecture.given().items():
            if theirs.get(key, value) != value:
                message = "architecture.%s is %s, which wins over the pretrained model's %s."
                log.warning(message, key, value, theirs[key])
    settings = architecture.settings(config.data.sequence_length, defaults)
    check_bert(config, settings)
    if tokenizer and tokenizer.size > settings["vocab_size"]:
        raise UserError(
            f"architecture.vocab_size is {settings['vocab_size']}, but the tokenizer has "
            f"{tokenizer.size} tokens. Raise it, or set it to null."
        )
    return BertShape(**settings)


def build_engine(
    config: Config,
    model: type[BertForSpans] | type[BertForMaskedWords],
    shape: BertShape,
    tokenizer: Tokenizer | None,
    loss: Callable[[Any, Any], Tensor],
    count: Callable[[Any], int] | None = None,
) -> Engine:
    with torch.device("meta"):
        shapes = {name: tuple(value.shape) for name, value in model(shape).named_parameters()}
    weights = None
    if config.architecture.pretrained is not None:
        weights = pretrained.Weights(config.architecture.pretrained)
        if fresh := weights.check(shapes):
            log.info("Not in the pretrained model, so drawn afresh: %s.", ", ".join(fresh))
    engine = Engine(
        lambda: model(shape),
        loss,
        config,
        blocks="bert.layers",
        count=count,
        shard=PLANS[model],
        weights=weights,
    )
    files = pretrained.export_files(shape, _EXPORTED_AS[model], shapes)
    engine.register_state("files", Files(files | (tokenizer.files if tokenizer else {})))
    return engine
