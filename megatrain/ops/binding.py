"""Gives modules another `forward` for the length of one call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
LinearOperation = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Forwards:
    """None stands for the `forward` of a module's class."""

    def __init__(self, forwards: Mapping[nn.Module, Forward | None]) -> None:
        self.by_module = dict(forwards)
        self._attributes = [vars(module) for module in forwards]
        self._forwards = list(forwards.values())

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        before = [attributes.get("forward") for attributes in self._attributes]
        self._set(self._forwards)
        try:
            return function(*args)
        finally:
            self._set(before)

    def _set(self, forwards: list[Any]) -> None:
        for attributes, forward in zip(self._attributes, forwards, strict=True):
            if forward is None:
                attributes.pop("forward", None)
            else:
                attributes["forward"] = forward


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its `forward` is `F.linear` of its own two parameters, and nothing else."""
    has_own = {"weight", "bias"} <= module._parameters.keys()
    return type(module).forward is nn.Linear.forward and has_own


def linear_forward(module: nn.Module, linear: LinearOperation) -> Forward:
    parameters: dict[str, Any] = module._parameters

    def forward(input: Tensor) -> Tensor:
        return linear(input, parameters["weight"], parameters["bias"])

    return forward
