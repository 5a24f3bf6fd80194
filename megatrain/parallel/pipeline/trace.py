"""Runs the loss on absent values, to learn which modules it calls and what each of them needs.

Outside a replay each micro-batch is traced, so control flow and shapes may change freely. A unit is
only entered when the shapes of its arguments are new.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from megatrain import trees
from megatrain.absent import Absent, AbsentRead
from megatrain.errors import UserError
from megatrain.parallel.pipeline.anatomy import Anatomy, Run, Unit
from megatrain.parallel.pipeline.counters import Counters, Numbers, numbers_of
from megatrain.parallel.pipeline.effects import Effects, Switches, attributes_restored, collectors
from megatrain.parallel.pipeline.library import is_from_library
from megatrain.parallel.pipeline.outlines import HIDDEN_PATH, outline_of
from megatrain.parallel.pipeline.route import Call, Outline, Result, Route, Unsendable
from megatrain.parallel.pipeline.tracker import Tracker, memory
from megatrain.topology import ParameterRecord

_REMEMBERED_SHAPES = 4096
_LATE_BUFFER = Unsendable(
    None, "It reads a buffer that only the last stage updates. Keep that in a block."
)
_BLOCKS_BUFFER = (
    "It reads {}, a buffer that only its block's stage updates. Return the value from the block."
)


class Tracer:
    """Keeps what traces have learnt about a model. `records` is keyed by parameters' ids.

    `folded` says that a stage has several chunks, and so runs the glue several times.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        records: Mapping[int, ParameterRecord],
        device: torch.device,
        whole: Callable[[Any], Any],
        folded: bool,
    ) -> None:
        self.anatomy, self.records, self.device, self.whole = anatomy, records, device, whole
        placed = [unit for unit in anatomy.units if unit.placed]
        self.weights = {unit: {records[id(p)] for p in unit.module.parameters()} for unit in placed}
        self.outlines: OrderedDict[Any, Outline] = OrderedDict()
        self.kinds: dict[tuple[Unit, bool], Any] = {}
        self.changeable: set[Unit] = set()
        self._folded = folded
        self._loose = anatomy.glue + [u.module for u in anatomy.units if u.block is None]
        self._buffered = [module for module in anatomy.modules if module._buffers]
        self._late_buffers: set[tuple[nn.Module, str]] = set()
        self.updated: dict[tuple[Unit, str], Unsendable] = {}
        self.counters = Counters()
        own = (module for module in self._loose if not is_from_library(type(module)))
        self._counting = list(dict.fromkeys([*anatomy.glue, *own]))

    def trace(self, function: Callable[[], Any]) -> Route:
        route = self._trace_with_care(function)

        def twice() -> Numbers:
            if route.unread:  # The first run ends the trace, so any of them may count.
                return {}
            return self._trace(lambda: (function(), function()), True, learns=False).numbers

        self.counters.learn(route.numbers, twice)
        return route

    def _trace_with_care(self, function: Callable[[], Any]) -> Route:
        try:
            return self._trace(function, trusting=True)
        except UserError:
            raise
        except Exception:
            pass  # Maybe a remembered shape was wrong. If not, the error comes again.
        return self._trace(function, trusting=False)

    def _trace(self, function: Callable[[], Any], trusting: bool, learns: bool = True) -> Route:
        buffers = {
            (m, name): b for m in self._buffered for name, b in m._buffers.items() if b is not None
        }
        run = _Trace(self, Tracker(self.records, buffers.values()), trusting)
        for place in self._late_buffers & buffers.keys():
            run.tracker.spoil(buffers[place], [_LATE_BUFFER])
        for (unit, name), origin in self.updated.items():
            run.keep_to_block(unit, name, origin)
        switches, numbers = Switches(self.anatomy.modules), numbers_of(self._counting)
        # Autocast keeps its casts of weights: a real one would hide a use, an absent one spoil it.
        torch.clear_autocast_cache()
        with attributes_restored(self._loose), run.cleanup:
            try:
                run.run(function)
                if learns:
                    self._note_buffers(run, buffers)
                run.route.writes = run.tracker.has_spoiled or bool(self._late_buffers)
            finally:
                torch.clear_autocast_cache()
                switches.restore_modes()
                run.route.keeps_hooks = switches.remove_new_hooks()
            run.cleanup.close()  # What placed units leave behind crosses stages with their results.
            now = numbers_of(self._counting)
            run.route.numbers = {
                key: now[key] for key in numbers if now.get(key, numbers[key]) != numbers[key]
            }
        return run.route

    def _note_buffers(self, run: "_Trace", buffers: dict[tuple[nn.Module, str], Tensor]) -> None:
        """Only the last chunk runs all the glue. Others may not read what it alone updates."""
        late = set()
        for number, (buffer, sources) in enumerate(run.tracker.buffer_writes):
            run.route.ending |= sources
            if sources or self._folded or number >= run.writes_before_calls:
                late.add(memory(buffer))
        for (module, name), buffer in buffers.items():
            now = module._buffers.get(name)
            assigned = set() if now is buffer else run.tracker.origins_in(now)
            run.route.ending |= assigned
            if assigned or (late and memory(buffer) in late):
                self._late_buffers.add((module, name))


class _Trace(Run):
    """Unless `trusting`, it enters every unit, and checks what is remembered of it."""

    def __init__(self, known: Tracer, tracker: Tracker, trusting: bool) -> None:
        super().__init__(known.device)
        self.known, self.tracker, self.trusting = known, tracker, trusting
        self.route = Route()
        self.cleanup = ExitStack()
        self.writes_before_calls = 0

    def run(self, function: Callable[[], Any]) -> None:
        with self.tracker, self.active():
            try:
                self.need(function())
            except AbsentRead as read:
                calls = [origin.call for origin in read.origins if isinstance(origin, Result)]
                source = self.route.calls[max(calls)].unit.name if calls else "a weight"
                self._give_up(source, read.origins)
            except UserError:
                raise
            except Exception as error:
                guessed = [call.unit for call in self.route.calls if call.outline.guessed]
                if not guessed:
                    raise
                self._give_up(
                    f"{guessed[-1]}, or at shapes that follow from them: {error!r}", set()
                )

    def need(self, tree: Any) -> None:
        self.route.ending |= self._origins(tree)

    def log(self, name: str, value: Any, reduce: str) -> None:
        if self.inside is None or not self.inside.placed:
            self.need(value)

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_fwd_grad_enabled() is False and not torch.is_inference_mode_enabled():
            raise UserError(
                f"{unit} is called inside a custom autograd function or a reentrant checkpoint, "
                "which hides its gradient from the pipeline. Turn the model's own checkpointing "
                "off, and set topology.activation_checkpointing_type to every_layer."
            )
        index = len(self.route.calls)
        if index == 0:
            self.writes_before_calls = len(self.tracker.buffer_writes)
        self.tracker.block = unit.block
        try:
            return self._call(unit, index, args, kwargs)
        finally:
            self.tracker.block = None

    def keep_to_block(self, unit: Unit, name: str, origin: Unsendable) -> None:
        if (buffer := dict(unit.module.named_buffers()).get(name)) is not None:
            self.tracker.owned[memory(buffer)] = origin

    def _call(self, unit: Unit, index: int, args: Any, kwargs: Any) -> Any:
        known = self.known
        origins = [self.tracker.origins(known.whole(t)) for t in trees.tensors((args, kwargs))]
        needs = known.weights[unit].union(*filter(None, origins))
        described = trees.describe((args, kwargs), other=lambda value: type(value).__name__)
        collecting = tuple(name for name, _ in collectors())
        arguments = (described, tuple(each is None for each in origins), collecting)
        # Blocks that are built alike, and have given the same shapes before, share their answers.
        outline = known.outlines.get((known.kinds.get((unit, unit.module.training)), arguments))
        if outline is None or not self.trusting:
            inner = Unsendable(index, HIDDEN_PATH.format(unit))
            remembered = outline
            outline = outline_of(unit, args, kwargs, self.tracker, inner, known.whole, self.device)
            if remembered not in (None, outline):
                known.changeable.add(unit)
            hidden = self.tracker.touched - needs - {inner}
            needs |= hidden
            self._remember(unit, arguments, outline, bool(hidden) or inner in self.tracker.alive())
        for name in outline.updates if unit.block is not None else ():
            if (unit, name) not in known.updated:
                origin = Unsendable(None, _BLOCKS_BUFFER.format(f"{unit}.{name}"), unit.block)
                known.updated[unit, name] = origin
                self.keep_to_block(unit, name, origin)
                known.kinds.clear()  # A unit that was entered before may read this buffer.
        self.route.calls.append(Call(unit, needs, outline))
        return self._stand_in(index, args, kwargs)

    def _stand_in(self, index: int, args: Any, kwargs: Any) -> Any:
        call, leaves = self.route.calls[index], itertools.count()
        passed = call.outline.passed_on(args, kwargs)

        def value(form: trees.Form) -> Tensor:
            if (leaf := next(leaves)) in passed:
                return passed[leaf]
            device = torch.device("cpu") if form.is_cpu else self.device
            origins = {Result(index, leaf)}
            return self.tracker.follow(
                Absent(form.shape, form.dtype, device, origins, form.strides)
            )

        result, left = trees.rebuild(call.outline.description, value)
        if left:
            self.cleanup.enter_context(attributes_restored(call.unit.module.modules(), False))
            Effects(call.unit.module, args, kwargs).write(left)
        return result

    def _give_up(self, source: str, origins: set[Any]) -> None:
        """The rest cannot be foreseen, so the last chunk gets all that it could use."""
        # Another stage's weight need not be refused until it is used: it is absent there.
        alive = {each for each in self.tracker.alive() if not isinstance(each, ParameterRecord)}
        self.route.ending |= alive | origins
        self.route.unread = source

    def _origins(self, tree: Any) -> set[Any]:
        return self.tracker.origins_in([self.known.whole(t) for t in trees.tensors(tree)])

    def _remember(self, unit: Unit, arguments: Any, outline: Outline, hidden_path: bool) -> None:
        """A unit with a hidden path, or whose shapes follow values, is entered every time."""
        known, identity = self.known, (unit, unit.module.training)
        if hidden_path or unit in known.changeable:
            known.kinds.pop(identity, None)
            return
        if identity not in known.kinds:
            built = (repr(unit.module), type(unit.module), identity[1], arguments, outline)
            known.kinds[identity] = hash(built)
        known.outlines[known.kinds[identity], arguments] = outline
        if len(known.outlines) > _REMEMBERED_SHAPES:
            known.outlines.popitem(last=False)
