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
    """Attention within each sequence, with no mask: one call for each run of equal lengths."""

    def __init__(self, head_size: int, dropout: float) -> None:
        super().__init__()
        self.head_size, self.dropout = head_size, dropout

    def forward(self, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
        """[tokens, 3 * width], which holds queries, keys and values, gives [tokens, width]."""
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        if len(runs) == 1:
            return self._attend(qkv, *runs[0])
        parts = qkv.split([count * length for count, length in runs])
        return torch.cat([self._attend(part, *run) for part, run in zip(parts, runs, strict=True)])

    def _attend(self, qkv: Tensor, count: int, length: int) -> Tensor:
        by_head = qkv.view(count, length, 3, -1, self.head_size)
        query, key, value = (part.transpose(1, 2) for part in by_head.unbind(2))
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        return mixed.transpose(1, 2).reshape(count * length, -1)
