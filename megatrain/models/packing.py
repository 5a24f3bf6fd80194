"""Sequences laid end to end, so that no work is spent on padding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megatrain.ops.attention import Packing, packed_attention


def positions_within(lengths: Sequence[int]) -> Tensor:
    """Each token's position in its own sequence."""
    return torch.cat([torch.arange(length) for length in lengths])


def to_rows(packed: Tensor, lengths: Sequence[int], fill: float) -> Tensor:
    """[tokens, ...] as [sequences, longest, ...]; a view if the lengths are equal."""
    if len(set(lengths)) == 1:
        return packed.unflatten(0, (len(lengths), lengths[0]))
    return nn.utils.rnn.pad_sequence(list(packed.split(list(lengths))), True, fill)


class PackedAttention(nn.Module):
    """Attention within each sequence. `group` query heads share a key and a value head."""

    def __init__(
        self, head_size: int, dropout: float, causal: bool = False, group: int = 1
    ) -> None:
        super().__init__()
        self.head_size, self.dropout, self.causal, self.group = head_size, dropout, causal, group

    def forward(self, qkv: Tensor, packing: Packing | int, turns: Tensor | None = None) -> Tensor:
        """[tokens, features], which holds queries, keys and values, gives [tokens, queries].

        `turns` is [tokens, 2, head_size]: the cosines and sines of rotary positions.
        """
        by_head = qkv.unflatten(1, (-1, self.head_size))
        shared = by_head.shape[1] // (self.group + 2)
        query, key, value = by_head.split([self.group * shared, shared, shared], 1)
        if turns is not None:
            cosines, sines = turns.chunk(2, 1)
            query, key = _rotated(query, cosines, sines), _rotated(key, cosines, sines)
        rate = self.dropout if self.training else 0.0
        return packed_attention(query, key, value, packing, rate, self.causal).flatten(1)


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.addcmul(heads * cosines, torch.cat([-second, first], -1), sines)
