"""A script's own `torch.optim` optimizer, run on this rank's segments."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.errors import UserError
from megatrain.optim.parts import Part, scale_gradients

Factory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class Custom:
    """Each segment has an instance, whose state is put in before a step and taken out after it.

    So that state can be offloaded, saved and cut anew like any other. `scalars` is the part of it
    that has one value for a whole parameter, such as its step, by the parameter's name.
    """

    def __init__(self, factory: Factory, device: torch.device, peak_rate: float) -> None:
        self._factory = factory
        self._instances: dict[str, torch.optim.Optimizer] = {}
        self.scalars: dict[str, dict[str, Any]] = {}
        self._sample, rate = _try_out(factory, device)
        if rate != peak_rate:
            message = "The optimizer's own lr (%g) gives way to the config's learning_rate (%g)."
            logging.getLogger("megatrain").warning(message, rate, peak_rate)

    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {key: dtype for key, value in self._sample.items() if _is_elementwise(value)}

    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        for part in parts:
            if len(part.weights):
                self._update(part)
            else:  # After a resume, they would go stale here.
                self.scalars.pop(part.segment.record.name, None)

    def _update(self, part: Part) -> None:
        name, own = part.segment.record.name, part.settings.group
        if name not in self._instances or part.step == 1:
            self._instances[name] = self._factory([nn.Parameter(part.weights)])
        instance = self._instances[name]
        group = instance.param_groups[0]
        parameter = group["params"][0]
        parameter.data, parameter.grad, group["lr"] = part.weights, part.gradients, part.rate
        if own and own.weight_decay is not None:
            group["weight_decay"] = own.weight_decay
        if part.step > 1:  # At the first step, the optimizer sets its own starting values.
            saved = self.scalars.get(name, {})
            scalars = {key: self._restored(key, value) for key, value in saved.items()}
            instance.state[parameter] = {**scalars, **part.state}
        instance.step()
        after = instance.state.pop(parameter, {})
        for key, stored in part.state.items():
            stored.copy_(after.pop(key))
        self.scalars[name] = {k: v.item() if torch.is_tensor(v) else v for k, v in after.items()}
        parameter.data, parameter.grad = part.weights.new_empty(0), None

    def _restored(self, key: str, value: Any) -> Any:
        sample = self._sample.get(key)
        return sample.new_full(sample.shape, value) if isinstance(sample, Tensor) else value


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1


def _try_out(factory: Factory, device: torch.device) -> tuple[dict[str, Any], float]:
    """A sample of the optimizer's state, and its rate, if it updates each element on its own."""
    values = torch.arange(1.0, 25.0, device=device)

    def run(start: Tensor) -> tuple[Tensor, dict[str, Any], float]:
        parameter = nn.Parameter(start.sin())
        instance = factory([parameter])
        group = instance.param_groups[0]
        rate, group["lr"] = float(group["lr"]), 0.1
        for step in (1, 2):
            parameter.grad = (start * step).cos() * start
            instance.step()
        return parameter.detach().flatten(), instance.state[parameter], rate

    advice = (
        "optimizer= takes a function from a list of parameters to an element-wise torch.optim "
        "optimizer, such as `lambda params: torch.optim.RMSprop(params)`, because it sees only "
        "flat slices of them. For LAMB, LARS or Muon, set optimizer.method."
    )
    try:
        (whole, _, _), (head, sample, rate), (tail, _, _) = map(
            run, (values.view(4, 6), values[:7], values[7:])
        )
    except Exception as error:
        raise UserError(f"the optimizer failed a trial step ({error!r}). {advice}") from error
    storable = all(
        value.shape == head.shape
        if _is_elementwise(value)
        else value is None or isinstance(value, Tensor | int | float)
        for value in sample.values()
    )
    if not storable or not torch.allclose(whole, torch.cat([head, tail]), rtol=1e-4, atol=1e-6):
        raise UserError(f"the optimizer does not update each element on its own. {advice}")
    return sample, rate
