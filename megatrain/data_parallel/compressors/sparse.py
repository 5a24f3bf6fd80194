"""k elements: their 32-bit indices, and then their values."""

from abc import abstractmethod
from fractions import Fraction

import torch
from torch import Tensor

from megatrain.data_parallel.compressors.base import Compressor, generator, joined, read_as

_SAMPLE_STRIDE = 61  # A prime, so that the sample does not follow a column of the weight.


class _Sparse(Compressor):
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


class TopK(_Sparse):
    def choose(self, values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
        sizes, sample = values.abs(), values[::_SAMPLE_STRIDE]
        in_sample = 2 * count // _SAMPLE_STRIDE + 8
        # A CPU selects slowly. A sample gives a bar, which the largest most likely all pass.
        if values.is_cpu and 8 * in_sample < len(sample):
            bar = sample.abs().topk(in_sample, sorted=False).values.min()
            if len(passed := (sizes > bar).nonzero()[:, 0]) >= count:
                indices = passed[sizes[passed].topk(count, sorted=False).indices]
                return indices, values[indices]
        indices = sizes.topk(count, sorted=False).indices
        return indices, values[indices]


class RandomK(_Sparse):
    def choose(self, values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
        draws = generator(values.device, seed)
        drawn = torch.randint(len(values), (count,), generator=draws, device=values.device)
        indices = drawn.sort().values
        repeated = indices.diff(prepend=indices[:1] - 1) == 0
        return indices, values[indices].masked_fill_(repeated, 0)
