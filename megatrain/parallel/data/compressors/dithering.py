"""Each element is rounded, at random and without bias, to one of a few levels.

An element that is not 0 takes the Elias delta codes of its distance from the last such one and of
its level, and a sign bit. A delta code has three fields, and the payload holds all first fields,
then all second and all third ones, then the signs: so no code waits for the one before it to be
read. After the bits come the number of those elements, and the norm.
"""

import torch
from torch import Tensor

from megatrain.parallel.data.compressors import bits
from megatrain.parallel.data.compressors.base import Compressor, generator, joined, read_as


class Dithering(Compressor):
    def size(self, elements: int) -> None:
        return None

    def encode(self, values: Tensor, seed: int) -> Tensor:
        sizes = values.abs()
        norm = sizes.max() if self.config.normalize == "max" else sizes.square().sum().sqrt()
        exact = (sizes / norm * self._top).nan_to_num_(0, 0, 0).clamp_(max=self._top)
        if self.config.partition == "linear":
            below, step = exact.floor(), torch.ones_like(exact)
        else:
            step = torch.exp2(exact.frexp().exponent.sub_(1).clamp_min_(0).to(self.dtype))
            below = step * (exact >= 1)
        chance = torch.empty_like(exact).uniform_(generator=generator(values.device, seed))
        levels = below + step * (chance * step < exact - below)
        return self.pack(levels.long(), bits.are_negative(values), norm)

    def pack(self, levels: Tensor, negative: Tensor, norm: Tensor) -> Tensor:
        indices = levels.nonzero()[:, 0]
        numbers = torch.cat([indices.diff(prepend=indices.new_full((1,), -1)), levels[indices]])
        widths = _log2(numbers)
        zeros = _log2(widths + 1)
        ones = (zeros + 1).cumsum(0) - 1
        unary = negative.new_zeros(len(ones) + int(zeros.sum())).index_fill_(0, ones, True)
        fields = [unary, _low_bits(widths + 1, zeros), _low_bits(numbers, widths)]
        stream = torch.cat([*fields, negative[indices]])
        return joined(bits.pack(stream), indices.new_tensor(len(indices)).int(), norm)

    def add(self, payload: Tensor, total: Tensor, sign: int = 1) -> None:
        end = len(payload) - 4 - self.dtype.itemsize
        if not (count := int(read_as(payload[end : end + 4], torch.int32))):
            return
        pair = torch.arange(2, device=total.device) > 0
        stream = bits.unpack(payload[:end], pair, pair.new_empty(8 * end))
        ones = stream.nonzero()[: 2 * count, 0]
        zeros = ones.diff(prepend=ones.new_full((1,), -1)) - 1
        lengths, stream = _read(stream[int(ones[-1]) + 1 :], zeros)
        numbers, stream = _read(stream, lengths - 1)
        gaps, levels = numbers.split(count)
        step = read_as(payload[end + 4 :], self.dtype) / self._top
        values = torch.where(stream[:count], -levels, levels) * step
        total.index_add_(0, gaps.cumsum(0) - 1, values, alpha=sign)

    @property
    def _top(self) -> int:
        k = int(self.config.k or 1)
        return k if self.config.partition == "linear" else 2 ** (k - 1)


def _log2(numbers: Tensor) -> Tensor:
    return numbers.double().frexp().exponent.long() - 1


def _places(widths: Tensor) -> tuple[Tensor, Tensor]:
    """For each bit of fields of these widths: its field, and its power of two."""
    field = torch.repeat_interleave(widths)
    return field, widths.cumsum(0)[field] - torch.arange(1, len(field) + 1, device=field.device)


def _low_bits(numbers: Tensor, widths: Tensor) -> Tensor:
    field, power = _places(widths)
    return (numbers[field] >> power & 1).bool()


def _read(stream: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers from their low bits, under a leading 1; and the rest of the stream."""
    field, power = _places(widths)
    numbers = (1 << widths).index_add_(0, field, stream[: len(field)].long() << power)
    return numbers, stream[len(field) :]
