"""Runs one stage's list of instructions, whatever the schedule."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatrain import heartbeat, rng, schedule, timeline, trees
from megatrain.parallel.pipeline.backward import BackwardRun
from megatrain.parallel.pipeline.chunk import Activations, ChunkRun
from megatrain.parallel.pipeline.effects import BufferCopies, attributes_restored
from megatrain.parallel.pipeline.logged import Logged
from megatrain.parallel.pipeline.route import Result, Route
from megatrain.parallel.pipeline.stage import Stage
from megatrain.parallel.pipeline.trace import Tracer
from megatrain.parallel.pipeline.transport import Message, Transport
from megatrain.schedule import Backward, Exchange, Forward, WeightGradient
from megatrain.topology import ParameterRecord, Topology


@dataclass
class MicroBatch:
    """`function` runs the user's code; in training it gives the scalar to differentiate.

    The executor fills in `result`, on the last chunk's stage, and `logged`.
    """

    function: Callable[[], Any]
    address: tuple[object, ...]
    result: Any = None
    logged: list[Logged] = field(default_factory=list)

    def start(self, device: torch.device) -> Any:
        rng.seed(device, *self.address)
        return self.function()


class Pipeline:
    def __init__(
        self, stage: Stage, topology: Topology, records: Mapping[int, ParameterRecord]
    ) -> None:
        self.stage, self.topology = stage, topology
        self.folded = folded = len(stage.layout.stages) > topology.pipe.size
        self._tracer = Tracer(stage.anatomy, records, stage.device, stage.whole, folded)
        self._ran_on: dict[str, int] = {}

    def route(self, micro_batch: MicroBatch, training: bool) -> Route:
        if self.stage.layout.last == 0:
            return Route()
        with self.topology.muted(), self.stage.tuned:
            route = self._tracer.trace(lambda: micro_batch.start(self.stage.device))
        layout = self.stage.layout
        route.plan(layout, {} if training else self._ran_on)
        if training:
            self._ran_on |= {call.unit.name: layout.stages[call.chunk] for call in route.calls}
        return route

    def stage_that_updates(self, module_name: str) -> int:
        """The stage whose copy of a module's buffers counts, for a module outside the blocks."""
        while module_name and module_name not in self._ran_on:
            module_name = module_name.rpartition(".")[0]
        return self._ran_on.get(module_name, self.stage.layout.stages[-1])

    def run(self, micro_batches: Sequence[MicroBatch | None], training: bool) -> None:
        """None is a turn in which only other replicas have work; this one joins the collectives."""
        if micro_batches:
            _Step(self, micro_batches, training).run()


@dataclass
class _InFlight:
    """What a forward pass leaves for its backward pass."""

    route: Route
    received: Activations
    outputs: list[Tensor]
    buffers: BufferCopies


class _Step:
    def __init__(
        self, pipeline: Pipeline, micro_batches: Sequence[MicroBatch | None], training: bool
    ) -> None:
        self._pipeline, self._stage = pipeline, pipeline.stage
        self._micro_batches, self._training = micro_batches, training
        layout, pipe = self._stage.layout, pipeline.topology.pipe
        self._program = schedule.program(
            layout.schedule,
            pipe.size,
            len(micro_batches),
            layout.chunks_per_stage,
            pipe.rank,
            training,
            blocking=self._stage.device.type != "cpu",
        )
        exchanges = [step for step in self._program if isinstance(step, Exchange)]
        incoming = [t for step in exchanges for t in self._real(step.receives)]
        self._transport = Transport(pipe, self._stage.device, [t.peer for t in incoming])
        self._final_chunk = max(c for c, owner in enumerate(layout.stages) if owner == pipe.rank)
        self._again = training and self._stage.recompute == "every_pipe_stage"
        # Keyed by (is a gradient, micro-batch, receiving chunk).
        self._mail: dict[tuple[bool, int, int], Message] = {}
        self._routes: dict[int, Route] = {}
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._deferred: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self) -> None:
        self._trace_while_idle()
        for instruction in self._program:
            heartbeat.beat()
            match instruction:
                case Forward(chunk, index):
                    self._stage.residency.turn = index
                    with timeline.span("forward", instruction):
                        self._forward(chunk, index)
                case Backward(chunk, index, defer):
                    self._stage.residency.turn = index
                    with timeline.span("backward", instruction):
                        self._backward(chunk, index, defer and self._stage.tuned.may_defer)
                case WeightGradient(chunk, index) if self._stage.tuned.may_defer:
                    with timeline.span("weight", instruction), self._reducing(chunk, index):
                        self._stage.tuned.run_deferred(self._deferred.pop((chunk, index), []))
                case Exchange(sends, receives):
                    self._exchange(self._real(sends), self._real(receives))
        self._transport.finish()

    def _trace_while_idle(self) -> None:
        """A later stage has nothing else to do until the step's first activations arrive.

        With one chunk a stage, glue may read buffers that earlier micro-batches have moved.
        """
        stage = self._pipeline.topology.pipe.rank
        if stage == 0 or not self._pipeline.folded:
            return
        for index, micro_batch in enumerate(self._micro_batches):
            if not self._transport.is_awaiting(stage - 1):
                return
            if micro_batch is not None:
                self._routes[index] = self._pipeline.route(micro_batch, self._training)

    def _real(self, transfers: Sequence[schedule.Transfer]) -> list[schedule.Transfer]:
        return [t for t in transfers if self._micro_batches[t.micro_batch] is not None]

    def _exchange(self, sends: list[schedule.Transfer], receives: list[schedule.Transfer]) -> None:
        outgoing = [(transfer.peer, self._mail.pop(transfer.value)) for transfer in sends]
        with timeline.span("exchange", Exchange(tuple(sends), tuple(receives))):
            arrived = self._transport.exchange(outgoing, [transfer.peer for transfer in receives])
        self._mail.update(zip((transfer.value for transfer in receives), arrived, strict=True))

    def _forward(self, chunk: int, index: int) -> None:
        micro_batch, layout = self._micro_batches[index], self._stage.layout
        with self._stage.residency.forward(layout.blocks[chunk]):
            if micro_batch is None:
                return
            route = self._routes.pop(index, None) or self._pipeline.route(
                micro_batch, self._training
            )
            if chunk != self._final_chunk:
                self._routes[index] = route
            received = (
                _open(self._mail.pop((False, index, chunk))) if chunk else Activations({}, {})
            )
            run = ChunkRun(self._stage, chunk, route, received, keep=not self._again)
            anatomy = self._stage.anatomy
            buffers = BufferCopies(anatomy.modules if self._again else ())
            # Glue runs once for each chunk, but its buffers must move once for each rank.
            with BufferCopies(() if chunk == self._final_chunk else anatomy.glue).in_use():
                result = run.run(lambda: micro_batch.start(self._stage.device))
        micro_batch.logged += run.logged
        if chunk == layout.last:
            micro_batch.result = trees.map_tensors(Tensor.detach, result)
        else:
            self._mail[False, index, chunk + 1] = _seal(run.sent)
        if self._training:
            self._in_flight[chunk, index] = _InFlight(
                route, received, _outputs(run, result), buffers
            )

    def _backward(self, chunk: int, index: int, defer: bool) -> None:
        stage, flight = self._stage, self._in_flight.pop((chunk, index), None)
        if self._again:
            self._recompute(chunk, index, flight)
        with nullcontext() if defer else self._reducing(chunk, index):
            if flight is None:
                return
            if chunk == stage.layout.last:
                outputs, gradients = flight.outputs[:1], [torch.ones_like(flight.outputs[0])]
            else:
                positions, gradients = self._mail.pop((True, index, chunk))
                outputs = [flight.outputs[position] for position in positions]
            with BackwardRun(stage).active(), stage.tuned:
                deferred = stage.tuned.backward(outputs, gradients, defer)
            if defer:
                self._deferred[chunk, index] = deferred
        if chunk:
            received = enumerate(flight.received.values.values())
            found = {position: v.grad for position, v in received if v.grad is not None}
            self._mail[True, index, chunk - 1] = Message(list(found), list(found.values()))

    def _recompute(self, chunk: int, index: int, flight: _InFlight | None) -> None:
        stage, micro_batch = self._stage, self._micro_batches[index]
        with stage.residency.forward(stage.layout.blocks[chunk]):
            if flight is not None and micro_batch is not None:
                run = ChunkRun(stage, chunk, flight.route, flight.received)
                with attributes_restored(stage.anatomy.modules, False), flight.buffers.in_use():
                    flight.outputs = _outputs(run, run.run(lambda: micro_batch.start(stage.device)))

    def _reducing(self, chunk: int, index: int) -> AbstractContextManager[None]:
        last = index == len(self._micro_batches) - 1
        return self._stage.residency.backward(self._stage.layout.blocks[chunk], last)


def _outputs(run: ChunkRun, result: Any) -> list[Tensor]:
    return [*run.sent.values.values(), *trees.tensors(result)]


def _seal(sent: Activations) -> Message:
    labels = [(*key, value.requires_grad) for key, value in sent.values.items()]
    return Message([list(sent.descriptions.items()), labels], list(sent.values.values()))


def _open(message: Message) -> Activations:
    descriptions, labels = message.header
    values = {
        Result(call, leaf): tensor.detach().requires_grad_(requires_grad)
        for (call, leaf, requires_grad), tensor in zip(labels, message.tensors, strict=True)
    }
    return Activations(dict(descriptions), values)
