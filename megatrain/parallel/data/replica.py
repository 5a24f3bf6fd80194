"""When this rank's buckets are gathered and reduced.

Replicas may take different paths through a model, but their collectives must match. So a pass
through a chunk is a *sweep* over all its blocks in a fixed order: the model only says how far it
has got, and blocks that it skipped are served on the way.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.config.optimizer import OptimizerConfig
from megatrain.parallel.data.bucket import Bucket, Slot
from megatrain.parallel.data.compression import CompressingReducer
from megatrain.parallel.data.copies import average_unsplit
from megatrain.parallel.data.norm_group import NormGroup
from megatrain.parallel.data.reducer import Reducer
from megatrain.parallel.data.statistics import RunningStatistics
from megatrain.topology import ParameterRecord, Pending, Topology

# Each holds a bucket's whole gradients at stages 2 and 3, and on gloo a copy of them at stage 1.
_REDUCTIONS_IN_FLIGHT = 2


@dataclass
class _Sweep:
    blocks: range
    reduces: bool
    position: int = -1


class Replica:
    """Buckets outside the blocks stay whole for a step, and are reduced once, at its end."""

    def __init__(self, model: nn.Module, topology: Topology, config: OptimizerConfig) -> None:
        self._model, self._topology = model, topology
        self.stage = config.zero_stage if topology.data.size > 1 else 0
        self.reducer = Reducer(config.compression, topology, scatters=self.stage > 0)
        if config.compression.method != "none":
            self.reducer = CompressingReducer(config, topology)
        self.turn = 0
        self.gathers = self.stage == 3
        self.buckets: list[Bucket] = []
        self.sinks: dict[int, Callable[[], tuple[Tensor, bool]]] = {}
        self.used: set[ParameterRecord] = set()
        self._by_block: dict[int | None, list[Bucket]] = {None: []}
        self._reductions: deque[Pending] = deque()
        self._sweep: _Sweep | None = None
        self._training = False
        self._statistics: RunningStatistics | None = None
        self._norms = NormGroup(topology.norm, ())

    def add(self, bucket: Bucket) -> None:
        bucket.attach()
        self.buckets.append(bucket)
        self._by_block.setdefault(bucket.block, []).append(bucket)
        if not bucket.trainable:
            return
        self.reducer.add(bucket.records, bucket.sum_dtype)
        for slot in bucket.slots:
            self.sinks[id(slot.parameter)] = functools.partial(self._sink, bucket, slot)
            slot.parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def remove(self, bucket: Bucket) -> None:
        self.buckets.remove(bucket)
        self._by_block[bucket.block].remove(bucket)
        self.reducer.feedback.remove(bucket.records)
        for slot in bucket.slots:
            self.sinks.pop(id(slot.parameter), None)
            slot.drop()

    @contextmanager
    def step(self, training: bool, has_work: Sequence[bool]) -> Iterator[None]:
        """After a training step, each shard holds the gradient of the whole batch."""
        self._training, self.used = training, set()
        self._norms = NormGroup(self._topology.norm, has_work)
        self._statistics = (
            RunningStatistics.of(self._model, self._topology.data) if training else None
        )
        for bucket in self.buckets:
            bucket.clear_gradients()
        for pending in [bucket.gather() for bucket in self._by_block[None]]:
            pending.wait()
        try:
            yield
        finally:
            self._training = False
        for bucket in self._by_block[None]:
            bucket.release()
        if training:
            self._finish_gradients()
        if self._statistics:
            self._statistics.fold()

    @contextmanager
    def forward(self, blocks: range) -> Iterator[None]:
        with self._sweeping(_Sweep(blocks, reduces=False)):
            yield
        if self._statistics:
            self._statistics.note(self.turn, self._norms.leads(self.turn))

    def norm_total(self) -> Callable[[Tensor], Tensor] | None:
        """How batch norm adds up over the replicas that share this turn with it, if any do."""
        return self._norms.total(self.turn)

    def backward(self, blocks: range, last: bool) -> AbstractContextManager[None]:
        return self._sweeping(_Sweep(blocks[::-1], reduces=last or self.stage >= 2))

    def reach(self, block: int) -> None:
        """The pass is about to work on `block`, and is done with those before it in the sweep."""
        sweep = self._sweep
        if sweep is None or block not in sweep.blocks:
            return
        position = sweep.blocks.index(block)
        if position < sweep.position and self.gathers:
            self._another_lap(sweep, wanted=True)
        self._advance(sweep, position)

    @contextmanager
    def _sweeping(self, sweep: _Sweep) -> Iterator[None]:
        self._sweep = sweep if sweep.reduces or self.gathers else None
        try:
            yield
        finally:
            self._sweep = None
        while self.gathers and sweep.blocks and self._another_lap(sweep, wanted=False):
            pass
        if sweep.reduces and not self.gathers:
            self._advance(sweep, len(sweep.blocks))

    def _another_lap(self, sweep: _Sweep, wanted: bool) -> bool:
        """End a lap. If any replica passes through the blocks again, all go round once more."""
        self._advance(sweep, len(sweep.blocks))
        sweep.position = -1
        return self._on_any_replica([wanted])[0]

    def _advance(self, sweep: _Sweep, position: int) -> None:
        def buckets(offset: int) -> list[Bucket]:
            index = sweep.position + offset
            return (
                self._by_block.get(sweep.blocks[index], [])
                if 0 <= index < len(sweep.blocks)
                else []
            )

        while sweep.position < position:
            for bucket in buckets(0):
                bucket.release()
                if sweep.reduces and bucket.trainable:
                    self._reduce(bucket)
            sweep.position += 1
            gathering = [bucket.gather() for bucket in buckets(0)]
            for bucket in buckets(1):
                bucket.gather()
            for pending in gathering:
                pending.wait()

    def _reduce(self, bucket: Bucket, only: set[ParameterRecord] | None = None) -> None:
        with torch._C.DisableTorchFunction():
            self._wait_for_reductions(_REDUCTIONS_IN_FLIGHT - 1)
            self._reductions.append(bucket.reduce(self.reducer, only))

    def _wait_for_reductions(self, leave: int = 0) -> None:
        while len(self._reductions) > leave:
            self._reductions.popleft().wait()

    def _finish_gradients(self) -> None:
        trainable = [bucket for bucket in self.buckets if bucket.trainable]
        records = [record for bucket in trainable for record in bucket.records]
        # A block's weight that is also used outside its block may get a gradient after its turn.
        written = set().union(*(bucket.written for bucket in trainable))
        votes = self._on_any_replica([r in each for each in (written, self.used) for r in records])
        late, used = (set(itertools.compress(records, votes[at:])) for at in (0, len(records)))
        for bucket in trainable:
            if bucket.block is None or not late.isdisjoint(bucket.records):
                self._reduce(bucket, None if bucket.block is None else late)
        self._wait_for_reductions()
        for bucket in trainable:
            self.reducer.finish(bucket.shard, used)
        if self._topology.tensor.size > 1:
            average_unsplit((bucket.shard for bucket in trainable), self._topology.tensor)

    def _on_any_replica(self, flags: list[bool]) -> list[bool]:
        votes = torch.tensor([*flags, False], dtype=torch.uint8, device="cpu")
        return self._topology.data.all_reduce(votes, dist.ReduceOp.MAX).bool().tolist()[:-1]

    def _sink(self, bucket: Bucket, slot: Slot) -> tuple[Tensor, bool]:
        self.used.add(slot.record)
        return bucket.gradient(slot)

    def _take_gradient(self, parameter: nn.Parameter | Tensor) -> None:
        with torch._C.DisableTorchFunction():  # The tuned path would see each of these calls.
            gradient = parameter.grad
            if self._training and gradient is not None:
                total, empty = self.sinks[id(parameter)]()
                (total.copy_ if empty else total.add_)(gradient.to_dense())
                parameter.grad = None
