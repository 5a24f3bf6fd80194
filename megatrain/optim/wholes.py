"""Norms and values of whole parameters, of which each rank may hold only a part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.topology import ParameterRecord, Segment, Topology

_ROW = 1024  # On a CPU, a float32 norm drifts with its length: by 1% at 20 million elements.


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each flat tensor's sum of squares in float64, with no copy and no wait for the device."""
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(list(tensors), 2, torch.float64)).square()
    return torch.stack([_squared_norm_by_rows(flat) for flat in tensors])


def _squared_norm_by_rows(flat: Tensor) -> Tensor:
    rest = len(flat) % _ROW
    rows = torch.linalg.vector_norm(flat[rest:].view(-1, _ROW), dim=1)
    terms = torch.cat([flat[:rest], rows]).double()
    return terms @ terms


@dataclass(frozen=True)
class Wholes:
    """Collectives over the ranks of a stage. All call them alike, even with empty segments."""

    topology: Topology
    sharded: bool

    def norms(self, records: Sequence[ParameterRecord], *kinds: Sequence[Tensor]) -> Tensor:
        """A row of norms for each kind of tensor, given this rank's segment for each record."""
        squares = torch.stack([squared_norms(segments) for segments in kinds])
        if self.sharded:
            self.topology.data.all_reduce(squares)
        if any(record.split for record in records):
            if self.topology.tensor.rank:
                for index, record in enumerate(records):
                    if record.split is None:
                        squares[:, index].zero_()
            self.topology.tensor.all_reduce(squares)
        return squares.sqrt_()

    def gather(self, segment: Segment, flat: Tensor) -> Tensor:
        """A new whole tensor, from each rank's segment of it."""
        record = segment.record
        whole = flat.new_zeros(record.shape)
        for piece in record.pieces(flat, segment.start):
            whole[piece.box] = piece.tensor
        if self.sharded:
            self.topology.data.all_reduce(whole)
        if record.split:
            self.topology.tensor.all_reduce(whole)
        return whole
