"""k elements, drawn with replacement."""

import torch
from torch import Tensor

from megatrain.parallel.data.compressors.base import generator
from megatrain.parallel.data.compressors.sparse import Sparse


class RandomK(Sparse):
    def choose(self, values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
        draws = generator(values.device, seed)
        drawn = torch.randint(len(values), (count,), generator=draws, device=values.device)
        indices = drawn.sort().values
        repeated = indices.diff(prepend=indices[:1] - 1) == 0
        return indices, values[indices].masked_fill_(repeated, 0)
