"""k elements: their 32-bit indices, and then their values."""

from abc import abstractmethod
from fractions import Fraction

import torch
from torch import Tensor

from megatrain.parallel.data.compressors.base import Compressor, joined, read_as


class Sparse(Compressor):
    @abstractmethod
    def choose(self, values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Indices, and the values to add there."""

    def count(self, elements: int) -> int:
        k = Fraction(str(self.config.k))  # As floats, 0.29 * 100 is below 29.
        return min(max(1, int(k * elements if k < 1 else k)), elements)

    def size(self, elements: int) -> int:
        return self.count(elements) * (4 + self._wire.itemsize)

    def encode(self, values: Tensor, seed: int) -> Tensor:
        indices, chosen = self.choose(values, self.count(len(values)), seed)
        return joined(indices.int(), chosen.to(self._wire))

    def add(self, payload: Tensor, total: Tensor, sign: int = 1) -> None:
        end = 4 * self.count(len(total))
        values = read_as(payload[end:], self._wire).to(self.dtype)
        total.index_add_(0, read_as(payload[:end], torch.int32), values, alpha=sign)

    @property
    def _wire(self) -> torch.dtype:
        return getattr(torch, self.config.precision or "", self.dtype)
