"""Bits in 32-bit words, the first one at the top of the first word.

On a CPU, NumPy does this four times as fast as torch.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Times eight bytes of 0 or 1, this has those eight bits in its highest byte, the first on top.
_GATHER = 0x8040201008040201 - 2**64


def word_bytes(bits: int) -> int:
    return -(-bits // 32) * 4


def are_negative(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy() < 0) if _for_numpy(values) else values < 0


def pack(bits: Tensor) -> Tensor:
    """The words' bytes."""
    bits = F.pad(bits, (0, spare)) if (spare := -len(bits) % 32) else bits
    if _for_numpy(bits):
        return _swapped(torch.from_numpy(np.packbits(bits.numpy())))
    return _swapped((bits.view(torch.int64) * _GATHER >> 56).to(torch.uint8))


def unpack(words: Tensor, pair: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with `pair[0]` for each 0, and `pair[1]` for each 1."""
    rows, octets = pair[_bits_of_each_byte(words.device)], _swapped(words)
    if _for_numpy(out) and len(out) == 8 * len(octets):
        rows.numpy().take(octets.numpy(), 0, out.view(-1, 8).numpy(), mode="clip")
        return out
    return out.copy_(rows.index_select(0, octets.int()).view(-1)[: len(out)])


def _for_numpy(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _swapped(words: Tensor) -> Tensor:
    """A word's highest byte is its last in memory."""
    if _for_numpy(words):
        return torch.from_numpy(words.numpy().view(np.uint32).byteswap().view(np.uint8))
    return words.view(-1, 4).flip(1).view(-1)


@functools.cache
def _bits_of_each_byte(device: torch.device) -> Tensor:
    return torch.arange(256, device=device)[:, None] >> torch.arange(7, -1, -1, device=device) & 1
