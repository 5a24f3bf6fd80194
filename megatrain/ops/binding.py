"""Gives modules another `forward` for the length of one call."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
LinearOperation = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Forwards:
    """None stands for the `forward` of a module's class.

    With `skip_hooks` the modules, which must have none, are also spared `Module.__call__`'s search
    for them, by the attribute that `Module.compile` uses.
    """

    def __init__(
        self, forwards: Mapping[nn.Module, Forward | None], skip_hooks: bool = False
    ) -> None:
        self.by_module = dict(forwards)
        self._name = "_compiled_call_impl" if skip_hooks else "forward"
        self._attributes = [vars(module) for module in forwards]
        self._forwards = [
            class_forward(module) if skip_hooks and own is None else own
            for module, own in forwards.items()
        ]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        before = list(map(dict.get, self._attributes, itertools.repeat(self._name)))
        self._set(self._forwards)
        try:
            return function(*args)
        finally:
            self._set(before)

    def _set(self, forwards: list[Any]) -> None:
        name = self._name
        for attributes, forward in zip(self._attributes, forwards, strict=True):
            if forward is None:
                attributes.pop(name, None)
            else:
                attributes[name] = forward


def class_forward(module: nn.Module) -> Forward:
    return type(module).forward.__get__(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its `forward` is `F.linear` of its own two parameters, and nothing else."""
    has_own = {"weight", "bias"} <= module._parameters.keys()
    return type(module).forward is nn.Linear.forward and has_own


def linear_forward(module: nn.Module, linear: LinearOperation) -> Forward:
    parameters: dict[str, Any] = module._parameters

    def forward(input: Tensor) -> Tensor:
        return linear(input, parameters["weight"], parameters["bias"])

    return forward
