"""One chunk's forward pass on one micro-batch: the user's loss, with stand-ins for the rest."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megatrain import trees
from megatrain.absent import Absent, AbsentRead
from megatrain.errors import UserError
from megatrain.parallel.pipeline.anatomy import Run, Unit
from megatrain.parallel.pipeline.backward import gather_on_use, recomputed, report_backward
from megatrain.parallel.pipeline.effects import (
    Effects,
    Switches,
    attributes_restored,
)
from megatrain.parallel.pipeline.logged import Logged
from megatrain.parallel.pipeline.outlines import describe_result
from megatrain.parallel.pipeline.route import Result, Route
from megatrain.parallel.pipeline.stage import Stage


class Activations(NamedTuple):
    """What a chunk hands on: each earlier call's structure, and the values still needed."""

    descriptions: dict[int, trees.Description]
    values: dict[Result, Tensor]


class _Done(BaseException):
    """Ends the loss after this chunk's last call. No `except Exception` in a model catches it."""


class ChunkRun(Run):
    """With `keep` false the graph is built but holds no activations: it will be run again."""

    def __init__(
        self, stage: Stage, chunk: int, route: Route, received: Activations, keep: bool = True
    ) -> None:
        super().__init__(stage.device)
        self._stage, self._chunk, self._route, self._keep = stage, chunk, route, keep
        self._received = received.values
        self._is_last = chunk == stage.layout.last
        self._final_call = None if self._is_last else route.last_call(chunk)
        self._calls = itertools.count()
        self._watched: set[int] = set()
        self._cleanup = ExitStack()
        passing = {key: v for key, v in received.values.items() if route.leaves(key, chunk)}
        self.sent = Activations(dict(received.descriptions), passing)
        self.logged: list[Logged] = []

    def run(self, function: Callable[[], Any]) -> Any:
        """The function's result on the last chunk, and None on the others."""
        if not self._is_last and self._final_call is None:
            return None
        saving = nullcontext() if self._keep else saved_tensors_hooks(_discard, _discard)
        if not self._is_last:
            switches = Switches(self._stage.anatomy.modules)
            self._cleanup.callback(switches.restore_modes)
            if not self._route.keeps_hooks:
                self._cleanup.callback(switches.remove_new_hooks)
        try:
            with self._cleanup, saving, self.active(), self._stage.tuned:
                result = trees.map_tensors(self._stage.whole, function())
        except _Done:
            return None
        if not self._is_last:
            raise self._diverged("the end")
        self._require_values(result, "The loss")
        return result

    def log(self, name: str, value: Any, reduce: str) -> None:
        if self._is_last or (self.inside is not None and self.inside.placed):
            value = self._stage.whole(value)
            self._require_values(value, f"log({name!r})")
            self.logged.append(Logged.of(name, value, reduce))

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index = next(self._calls)
        if index >= len(self._route.calls):
            self._require_own(unit)
            return self._compute(unit, args, kwargs)
        call = self._route.calls[index]
        if call.unit is not unit:
            raise self._diverged(unit.name)
        passed = call.outline.passed_on(args, kwargs)
        if call.chunk != self._chunk:
            result, left = self._stand_in(index, passed)
            if left:
                self._cleanup.enter_context(attributes_restored(unit.module.modules(), False))
                Effects(unit.module, args, kwargs).write(left)
            return result
        self._require_values((args, kwargs), unit.name)
        if self._is_last:
            return self._compute(unit, args, kwargs)
        effects = Effects(unit.module, args, kwargs) if call.outline.effects else None
        result = self._compute(unit, args, kwargs)
        self._hand_on(index, result, effects, passed)
        return result

    def _stand_in(self, index: int, passed: dict[int, Tensor]) -> Any:
        call, leaves = self._route.calls[index], itertools.count()

        def value(form: trees.Form) -> Tensor:
            received = self._received.get(Result(index, leaf := next(leaves)))
            if received is not None:  # A copy, since the model may change it in place.
                if form.strides is None:
                    return received.clone()
                return received.new_empty_strided(form.shape, form.strides).copy_(received)
            if leaf in passed:
                return passed[leaf]
            device = torch.device("cpu") if form.is_cpu else self.device
            return Absent(form.shape, form.dtype, device, {call.unit}, form.strides)

        return trees.rebuild(self.sent.descriptions.get(index, call.outline.description), value)

    def _hand_on(
        self, index: int, result: Any, effects: Effects | None, passed: dict[int, Tensor]
    ) -> None:
        call = self._route.calls[index]
        left = effects.read(call.outline.effects) if effects else []
        self.sent.descriptions[index] = describe_result(call.unit, result, left)
        for leaf, tensor in enumerate(trees.tensors((result, left))):
            needed = self._route.leaves(Result(index, leaf), self._chunk)
            if needed and tensor is not passed.get(leaf):
                if effects and any(tensor is each for each in trees.tensors(left)):
                    # The code that uses such a list, and then empties it, runs on a later chunk.
                    self._cleanup.callback(effects.take_back_appended)
                tensor = self._stage.whole(tensor)
                self._require_values(tensor, call.unit.name)
                # What glue does to it in place, the receiver's glue will do again.
                safe = tensor if index == self._final_call else tensor.clone()
                self.sent.values[Result(index, leaf)] = safe
        if index == self._final_call:
            raise _Done

    def _compute(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stage, block = self._stage, unit.block
        if block is None:
            return unit.forward(*args, **kwargs)
        stage.residency.reach(block)
        if not (torch.is_grad_enabled() and self._keep):
            return stage.run_block(unit, args, kwargs)
        recompute = stage.recompute if block % stage.recompute_interval == 0 else "disabled"
        gathering = gather_on_use(stage.residency, block) if stage.residency.gathers else None
        with (
            gathering or nullcontext(),
            stage.tuned.recomputing_attention(recompute == "attention"),
        ):
            # A layer without weights keeps little, and is often one that works in place.
            if recompute == "every_layer" and next(unit.module.parameters(), None) is not None:
                result = recomputed(stage, unit, args, kwargs)
            else:
                result = stage.run_block(unit, args, kwargs)
        if not gathering and block not in self._watched:
            self._watched.add(block)
            report_backward(stage, block, result)
        return result

    def _require_values(self, tree: Any, user: str) -> None:
        for tensor in map(self._stage.local, trees.tensors(tree)):
            if isinstance(tensor, Absent):
                raise UserError(
                    f"{user} needs a value that is missing. {AbsentRead(tensor.origins)}"
                )

    def _require_own(self, unit: Unit) -> None:
        """Past the end of the route, the last chunk is on its own."""
        layout = self._stage.layout
        if layout.last == 0:
            return
        if self._route.unread is None:
            raise self._diverged(unit.name)
        if unit.block is not None and unit.block not in layout.blocks[self._chunk]:
            raise UserError(
                f"The loss looks at the values from {self._route.unread} (by .item(), an `if`, a "
                f"mask or the like) before it calls {unit}, and only one pipeline stage has them. "
                "Move that code into a block or after the last one, report values with "
                "megatrain.log, or set topology.pipe_parallel_size to 1."
            )

    def _diverged(self, reached: str) -> UserError:
        return UserError(
            f"The loss took another path when it ran again on the same micro-batch, and reached "
            f"{reached}. Every pipeline stage runs it, so it must have no side effects, and draw "
            "random numbers only from the global generators of torch, NumPy and Python."
        )


def _discard(tensor: Any) -> Any:
    return None
