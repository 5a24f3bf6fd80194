"""Runs the loss on absent values, to learn which modules it calls and what each of them needs.

Each micro-batch is rehearsed, so control flow and shapes may change freely. That is cheap: a unit
is only entered when the shapes of its arguments are new.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from megatrain import trees
from megatrain.absent import Absent, AbsentRead
from megatrain.errors import UserError
from megatrain.pipeline.anatomy import Anatomy, Run, Unit
from megatrain.pipeline.effects import BufferCopies, Effects, Key, attributes_restored
from megatrain.pipeline.route import Call, Result, Route, Unsendable
from megatrain.pipeline.tracker import Tracker
from megatrain.topology import ParameterRecord

_REMEMBERED_SHAPES = 4096
_HIDDEN_PATH = (
    "{} passes a tensor on by a hook, a closure, a cache or by changing its input in place. Return "
    "it from the module or keep it in an attribute, or set topology.pipe_parallel_size to 1."
)
_Shapes = tuple[trees.Description, tuple[Key, ...]]


def describe_result(unit: Unit, result: Any, effects: list[Any]) -> trees.Description:
    try:
        return trees.describe((result, effects))
    except trees.Indescribable as error:
        where = f"its result{error.path[3:]}" if error.path[1] == "0" else "an attribute"
        raise UserError(
            f"{unit} gives a {error} in {where}, which cannot pass between pipeline stages. Use "
            "tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses."
        ) from None


class Rehearser:
    """Keeps what rehearsals have learnt about a model. `records` is keyed by parameters' ids."""

    def __init__(
        self,
        anatomy: Anatomy,
        records: Mapping[int, ParameterRecord],
        device: torch.device,
        whole: Callable[[Any], Any],
    ) -> None:
        self.anatomy, self.records, self.device, self.whole = anatomy, records, device, whole
        placed = [unit for unit in anatomy.units if unit.placed]
        self.weights = {unit: {records[id(p)] for p in unit.module.parameters()} for unit in placed}
        self.loose = anatomy.glue + [u.module for u in anatomy.units if u.block is None]
        self.buffered = [module for module in anatomy.model.modules() if module._buffers]
        self.shapes: OrderedDict[Any, _Shapes] = OrderedDict()
        self.kinds: dict[tuple[Unit, bool], Any] = {}
        self.late_buffers: dict[int, tuple[Tensor, Unsendable]] = {}

    def rehearse(self, function: Callable[[], Any]) -> Route:
        buffers = [b for m in self.buffered for b in m._buffers.values() if b is not None]
        run = _Rehearsal(self, Tracker(self.records, buffers))
        for buffer, origin in self.late_buffers.values():
            run.tracker.spoil(buffer, [origin])
        with run.cleanup, attributes_restored(self.loose), run.tracker, run.active():
            try:
                run.need(function())
            except AbsentRead as read:
                run.give_up(read)
        for buffer, sources in run.tracker.buffer_writes:
            run.route.ending |= sources
            if sources and id(buffer) not in self.late_buffers:
                why = "It reads a buffer that only the last stage updates. Keep that in a block."
                self.late_buffers[id(buffer)] = buffer, Unsendable(None, why)
        return run.route


class _Rehearsal(Run):
    def __init__(self, known: Rehearser, tracker: Tracker) -> None:
        super().__init__(known.device)
        self.known, self.tracker = known, tracker
        self.route = Route()
        self.cleanup = ExitStack()

    def need(self, tree: Any) -> None:
        self.route.ending |= self._origins(tree)

    def log(self, name: str, value: Any) -> None:
        if self.inside is None or not self.inside.placed:
            self.need(value)

    def give_up(self, read: AbsentRead) -> None:
        """The rest cannot be foreseen, so the last chunk gets all that it could use."""
        self.route.ending |= self.tracker.alive() | read.origins
        calls = [origin.call for origin in read.origins if isinstance(origin, Result)]
        self.route.unread = self.route.calls[max(calls)].unit.name if calls else "a weight"

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_fwd_grad_enabled() is False and not torch.is_inference_mode_enabled():
            raise UserError(
                f"{unit} is called inside a custom autograd function or a reentrant checkpoint, "
                "which hides its gradient from the pipeline. Turn the model's own checkpointing "
                "off, and set topology.activation_checkpointing_type to every_layer."
            )
        index = len(self.route.calls)
        call = Call(unit, self._origins((args, kwargs)) | self.known.weights[unit])
        arguments = trees.describe((args, kwargs), other=lambda value: type(value).__name__)
        # Blocks that are built alike, and have given the same shapes before, share their answers.
        identity = (unit, unit.module.training)
        shapes = self.known.shapes.get((self.known.kinds.get(identity), arguments))
        inner = None
        if shapes is None:
            inner = Unsendable(index, _HIDDEN_PATH.format(unit))
            shapes = self._enter(call, args, kwargs, inner)
        call.description, call.effects = shapes
        self.route.calls.append(call)
        leaves = itertools.count()

        def stand_in(shape: Any, dtype: torch.dtype, is_cpu: bool) -> Tensor:
            device = torch.device("cpu") if is_cpu else self.device
            return self.tracker.follow(Absent(shape, dtype, device, {Result(index, next(leaves))}))

        result, left = trees.rebuild(call.description, stand_in)
        if call.effects:
            self.cleanup.enter_context(attributes_restored(unit.module.modules()))
            Effects(unit.module, args, kwargs).write(call.effects, left)
        if inner is not None:
            self._remember(call, identity, arguments, inner)
        return result

    def _origins(self, tree: Any) -> set[Any]:
        return self.tracker.origins_in([self.known.whole(t) for t in trees.tensors(tree)])

    def _remember(self, call: Call, identity: Any, arguments: Any, inner: Unsendable) -> None:
        """A unit that takes or leaves values by a hidden path is entered every time."""
        hidden = self.tracker.touched - call.needs - {inner}
        call.needs |= hidden
        if hidden or inner in self.tracker.alive():
            self.known.kinds.pop(identity, None)
            return
        shapes = (call.description, call.effects)
        built = (repr(call.unit.module), type(call.unit.module), identity[1], arguments, shapes)
        kind = self.known.kinds.setdefault(identity, hash(built))
        self.known.shapes[kind, arguments] = shapes
        if len(self.known.shapes) > _REMEMBERED_SHAPES:
            self.known.shapes.popitem(last=False)

    def _enter(self, call: Call, args: Any, kwargs: Any, inner: Unsendable) -> _Shapes:
        self.tracker.marker, self.tracker.touched = inner, set()
        try:
            return self._shapes(call.unit, args, kwargs, only_absent=True)
        except AbsentRead:
            pass  # Outside this handler, so that the traceback keeps no value alive.
        finally:
            self.tracker.marker = None
        with _disable_current_modes():
            return self._shapes_from_zeros(call.unit, args, kwargs)

    def _shapes(self, unit: Unit, args: Any, kwargs: Any, only_absent: bool) -> _Shapes:
        effects = Effects(unit.module, args, kwargs)
        with attributes_restored(unit.module.modules()):
            try:
                result = unit.forward(*args, **kwargs)
                keys = effects.find(only_absent)
                return describe_result(unit, result, effects.read(keys)), keys
            finally:
                effects.undo_arguments()

    def _shapes_from_zeros(self, unit: Unit, args: Any, kwargs: Any) -> _Shapes:
        """For a unit that looks at its values, as a router of experts does: really run it."""
        seed = torch.zeros((), device=self.device, requires_grad=True)
        escaped = StorageWeakRef(seed.untyped_storage())

        def zeros(like: Tensor) -> Tensor:
            return seed.to(like.device, like.dtype).expand(like.shape)

        def argument(tensor: Tensor) -> Tensor:
            whole = self.known.whole(tensor)
            return (whole if self.tracker.origins(whole) is None else zeros(whole)).clone()

        modules = list(unit.module.modules())
        with attributes_restored(modules), BufferCopies(modules).in_use():
            for parameters in (module._parameters for module in modules):
                parameters.update({n: zeros(p) for n, p in parameters.items() if p is not None})  # type: ignore[misc]
            try:
                shapes = self._shapes(unit, *trees.map_tensors(argument, (args, kwargs)), False)
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"To learn the shapes that {unit} gives, it was run on zeros, and failed: "
                    f"{error!r}. Let it accept zeros, or set topology.pipe_parallel_size to 1."
                ) from error
        seed = seed.new_empty(())
        if not escaped.expired():
            raise UserError(_HIDDEN_PATH.format(unit))
        return shapes
