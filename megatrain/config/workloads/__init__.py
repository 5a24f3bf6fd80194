"""The sections of the built-in workloads."""

from megatrain.config.workloads.bert import BertArchitecture, MaskedWordData, SquadData, check_bert
from megatrain.config.workloads.byol import ByolArchitecture, ByolData, check_byol
from megatrain.config.workloads.data2vec import Data2VecArchitecture, SpeechData, check_data2vec
from megatrain.config.workloads.gpt import GptArchitecture, GptData, check_gpt
from megatrain.config.workloads.images import (
    ClassifierArchitecture,
    ClassifierData,
    check_classifier,
)
from megatrain.config.workloads.schema import WorkloadSchema

WORKLOADS: dict[str, WorkloadSchema] = {
    "bert-mlm": WorkloadSchema(BertArchitecture, MaskedWordData, check_bert),
    "bert-squad": WorkloadSchema(BertArchitecture, SquadData, check_bert),
    "gpt": WorkloadSchema(GptArchitecture, GptData, check_gpt),
    "image-classifier": WorkloadSchema(ClassifierArchitecture, ClassifierData, check_classifier),
    "byol": WorkloadSchema(ByolArchitecture, ByolData, check_byol),
    "data2vec": WorkloadSchema(Data2VecArchitecture, SpeechData, check_data2vec),
}
