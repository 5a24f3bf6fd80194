"""What a call leaves behind besides its result: attributes, buffers, items in its arguments."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from megatrain import trees
from megatrain.absent import Absent

Key = tuple[int, Any]
"""A container's number, and a key in it; for a list, None stands for the items appended."""


class Effects:
    """The containers that a unit can leave tensors in, such as `self.aux_loss = ...`.

    Those tensors count as results of the call, and cross stages as the others do.
    """

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        passed = [value for value in (*args, *kwargs.values()) if isinstance(value, list | dict)]
        self._containers: list[Any] = [*passed, *map(vars, module.modules())]
        self._before = [container.copy() for container in self._containers]
        self._passed = len(passed)

    def find(self, only_absent: bool) -> tuple[Key, ...]:
        changed: list[Key] = []
        for index, (now, before) in enumerate(zip(self._containers, self._before, strict=True)):
            if isinstance(now, list):
                changed.append((index, None))
            else:
                changed += [(index, key) for key in now if before.get(key) is not now[key]]
        return tuple(
            key
            for key, value in zip(changed, self.read(changed), strict=True)
            if any(isinstance(t, Absent) or not only_absent for t in trees.tensors(value))
        )

    def read(self, keys: Iterable[Key]) -> list[Any]:
        return [
            self._containers[index][len(self._before[index]) :]
            if key is None
            else self._containers[index].get(key)
            for index, key in keys
        ]

    def write(self, keys: Iterable[Key], values: Iterable[Any]) -> None:
        for (index, key), value in zip(keys, values, strict=True):
            if key is None:
                self._containers[index].extend(value)
            else:
                self._containers[index][key] = value

    def undo_arguments(self) -> None:
        for now, before in zip(self._containers[: self._passed], self._before, strict=False):
            now.clear()
            (now.extend if isinstance(now, list) else now.update)(before)


@contextmanager
def attributes_restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what is assigned to these modules, and what is appended to their lists."""
    held: list[Any] = []
    for module in modules:
        held += [vars(module), module._buffers, module._parameters]
        held += [value for value in vars(module).values() if type(value) is list]
    saved = [container.copy() for container in held]
    try:
        yield
    finally:
        for container, before in zip(held, saved, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


class BufferCopies:
    """For a repeated run, which must see the buffers as the first did, and not move them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._copies = [
            (module, {name: b.clone() for name, b in module._buffers.items() if b is not None})
            for module in modules
            if module._buffers
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        real = [(module, module._buffers.copy()) for module, _ in self._copies]
        for module, copies in self._copies:
            module._buffers.update(copies)
        try:
            yield
        finally:
            for module, buffers in real:
                module._buffers.update(buffers)
