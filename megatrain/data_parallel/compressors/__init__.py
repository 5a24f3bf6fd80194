"""The compressors, by their names in `optimizer.compression.method`."""

from megatrain.data_parallel.compressors.base import Compressor
from megatrain.data_parallel.compressors.dithering import Dithering
from megatrain.data_parallel.compressors.onebit import OneBit
from megatrain.data_parallel.compressors.sparse import RandomK, TopK

COMPRESSORS: dict[str, type[Compressor]] = {
    "onebit": OneBit,
    "topk": TopK,
    "randomk": RandomK,
    "dithering": Dithering,
}

__all__ = ["COMPRESSORS", "Compressor"]
