"""One bit an element, set where it is negative, and one scale."""

import torch
from torch import Tensor

from megatrain.parallel.data.compressors import bits
from megatrain.parallel.data.compressors.base import Compressor, joined, read_as


class OneBit(Compressor):
    def size(self, elements: int) -> int:
        return bits.word_bytes(elements) + self.dtype.itemsize

    def encode(self, values: Tensor, seed: int) -> Tensor:
        # torch adds pairwise, which is as good as a sum in float64.
        scale = values.new_ones(()) if self.config.scaling is False else values.abs().mean()
        return joined(bits.pack(bits.are_negative(values)), scale)

    def add(self, payload: Tensor, total: Tensor, sign: int = 1) -> None:
        self.decode(payload, values := torch.empty_like(total))
        total.add_(values, alpha=sign)

    def decode(self, payload: Tensor, out: Tensor) -> None:
        end = len(payload) - self.dtype.itemsize
        scale = read_as(payload[end:], self.dtype)
        bits.unpack(payload[:end], torch.cat([scale, -scale]), out)
