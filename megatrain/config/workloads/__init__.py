"""The sections of the built-in workloads."""

from megatrain.config.workloads import byol, data2vec, images
from megatrain.config.workloads.bert import BertArchitecture, MaskedWordData, SquadData, check_bert
from megatrain.config.workloads.gpt import GptArchitecture, GptData, check_gpt
from megatrain.config.workloads.schema import WorkloadSchema

WORKLOADS: dict[str, WorkloadSchema] = {
    "bert-mlm": WorkloadSchema(BertArchitecture, MaskedWordData, check_bert),
    "bert-squad": WorkloadSchema(BertArchitecture, SquadData, check_bert),
    "gpt": WorkloadSchema(GptArchitecture, GptData, check_gpt),
    "image-classifier": images.SCHEMA,
    "byol": byol.SCHEMA,
    "data2vec": data2vec.SCHEMA,
}
