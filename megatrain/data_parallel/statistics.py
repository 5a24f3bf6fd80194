"""Batch norm's running statistics, as if one process had seen every micro-batch in order."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from megatrain.averaging import TWIN
from megatrain.topology import Group


class RunningStatistics:
    """One step's updates on this replica.

    k calls of a layer take its statistics from r to r * keep**k + c. Each replica notes k and c for
    its own micro-batches, and `fold` applies those of all replicas in their global order. A layer
    with no momentum keeps a plain mean, which is a sum with keep = 1 divided by the calls.
    """

    def __init__(self, layers: list[_BatchNorm], group: Group) -> None:
        self._group = group
        self._buffers: list[Tensor] = []
        self._counters: list[Tensor] = []
        keep, averages = [], []
        for layer, whose, name in itertools.product(layers, ("", TWIN), ("mean", "var")):
            if (buffer := layer._buffers.get(f"{whose}running_{name}")) is not None:
                self._buffers.append(buffer)
                self._counters.append(layer.get_buffer(f"{whose}num_batches_tracked"))
                keep.append(torch.full_like(buffer, 1 - (layer.momentum or 0), dtype=torch.float64))
                averages.append(torch.full_like(buffer, layer.momentum is None, dtype=torch.bool))
        self._keep, self._averages = torch.cat(keep), torch.cat(averages)
        self._start = self._last = self._read()
        self._turns: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def of(cls, model: nn.Module, group: Group) -> "RunningStatistics | None":
        norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
        layers = [norm for norm in norms if norm.track_running_stats] if group.size > 1 else []
        return cls(layers, group) if layers else None

    def note(self, turn: int, counts: bool) -> None:
        """What has changed since the last note came from this replica's `turn`-th micro-batch."""
        (calls_before, before), (calls, now) = self._last, self._read()
        self._last = calls, now
        new_calls, now = (calls - calls_before, now) if counts else (calls * 0, before)
        earlier_calls, earlier = self._turns.get(turn, (0, 0))
        added = now + (earlier - before) * self._keep**new_calls
        self._turns[turn] = earlier_calls + new_calls, added

    def fold(self) -> None:
        """Collective, and every replica must have noted the same turns."""
        if not self._turns:
            return
        turns = [self._turns[turn] for turn in sorted(self._turns)]
        own_calls, added = map(torch.stack, zip(*turns, strict=True))
        # Turn t of replica d is micro-batch t * replicas + d.
        sizes = [len(buffer) for buffer in self._buffers]
        by_buffer = torch.stack([part[:, 0] for part in own_calls.split(sizes, 1)], 1)
        calls = by_buffer.new_zeros(len(turns), self._group.size, len(sizes))
        calls[:, self._group.rank] = by_buffer
        columns = self._group.all_reduce(calls).flatten(0, 1).cumsum(0).split(1, 1)
        so_far = torch.cat([c.expand(-1, n) for c, n in zip(columns, sizes, strict=True)], 1)
        later = (so_far[-1] - so_far)[self._group.rank :: self._group.size]
        total = self._group.all_reduce((added * self._keep**later).sum(0))
        calls = self._start[0] + so_far[-1]
        values = self._start[1] * self._keep ** so_far[-1] + total
        values = torch.where(self._averages, values / calls, values)
        parts = zip(values.split(sizes), calls.split(sizes), so_far[-1].split(sizes), strict=True)
        for buffer, counter, (value, count, new) in zip(
            self._buffers, self._counters, parts, strict=True
        ):
            buffer.copy_(torch.where(new > 0, value, buffer))
            counter.copy_(count[0])

    def _read(self) -> tuple[Tensor, Tensor]:
        """Each statistic's calls so far, and its value."""
        pairs = zip(self._counters, self._buffers, strict=True)
        calls = torch.cat([counter.expand(len(buffer)) for counter, buffer in pairs])
        values = torch.cat(self._buffers).double()
        return calls, torch.where(self._averages, values * calls, values)
