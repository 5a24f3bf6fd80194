"""What the BERT workloads share: the model's shape, its tensor plan and its Hugging Face form."""

import dataclasses

from megatrain.config import Config
from megatrain.config.workloads.bert import check_bert
from megatrain.models.bert import BertForMaskedWords, BertForSpans, BertShape
from megatrain.models.bert_names import hugging_face_names, modern_name
from megatrain.workloads import pretrained
from megatrain.workloads.text.tokenizers import Tokenizer
from megatrain.workloads.transformer import Transformer, settings_for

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
_FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}


def shape_of(config: Config, tokenizer: Tokenizer | None) -> BertShape:
    theirs = {}
    if (name := config.architecture.pretrained) is not None:
        theirs = pretrained.settings_of(name)
        pretrained.require(name, theirs, _FIXED, "BERT")
    settings = settings_for(config, theirs, tokenizer.size_with_marks if tokenizer else None)
    check_bert(config, settings)
    return BertShape(**settings)


def model_of(kind: type[BertForSpans] | type[BertForMaskedWords], shape: BertShape) -> Transformer:
    settings = {"architectures": [_EXPORTED_AS[kind]], **_FIXED, **dataclasses.asdict(shape)}
    return Transformer(
        lambda: kind(shape), "bert.layers", PLANS[kind], settings, hugging_face_names, modern_name
    )
