"""Sequences laid end to end, so that no work is spent on padding."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def positions_within(lengths: Sequence[int]) -> Tensor:
    """Each token's position in its own sequence."""
    return torch.cat([torch.arange(length) for length in lengths])


def to_rows(packed: Tensor, lengths: Sequence[int], fill: float) -> Tensor:
    """[tokens, ...] as [sequences, longest, ...]; a view if the lengths are equal."""
    if len(set(lengths)) == 1:
        return packed.unflatten(0, (len(lengths), lengths[0]))
    return nn.utils.rnn.pad_sequence(list(packed.split(list(lengths))), True, fill)


class PackedAttention(nn.Module):
    """Attention within each sequence, with no mask: one call for each run of equal lengths.

    `group` query heads share a key and a value head.
    """

    def __init__(
        self, head_size: int, dropout: float, causal: bool = False, group: int = 1
    ) -> None:
        super().__init__()
        self.head_size, self.dropout, self.causal, self.group = head_size, dropout, causal, group

    def forward(self, qkv: Tensor, lengths: Sequence[int], turns: Tensor | None = None) -> Tensor:
        """[tokens, features], which holds queries, keys and values, gives [tokens, queries].

        `turns` is [tokens, 2, head_size]: the cosines and sines of rotary positions.
        """
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        if len(runs) == 1:
            return self._attend(qkv, turns, *runs[0])
        sizes = [count * length for count, length in runs]
        angles = [None] * len(runs) if turns is None else turns.split(sizes)
        parts = zip(qkv.split(sizes), angles, runs, strict=True)
        return torch.cat([self._attend(part, turn, *run) for part, turn, run in parts])

    def _attend(self, qkv: Tensor, turns: Tensor | None, count: int, length: int) -> Tensor:
        by_head = qkv.view(count, length, -1, self.head_size)
        shared = by_head.shape[2] // (self.group + 2)
        query, key, value = by_head.split([self.group * shared, shared, shared], 2)
        if turns is not None:
            cosines, sines = turns.view(count, length, 2, -1).chunk(2, 2)
            query, key = _rotated(query, cosines, sines), _rotated(key, cosines, sines)
        mixed = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal,
            enable_gqa=self.group > 1,
        )
        return mixed.transpose(1, 2).reshape(count * length, -1)


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.addcmul(heads * cosines, torch.cat([-second, first], -1), sines)
