"""The optimizers of the plain run: torch's own, or the manual's formulas where it has none."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import megatrain as mt


def optimizers_for(model: nn.Module, config: mt.Config) -> list[torch.optim.Optimizer]:
    settings, method = config.optimizer, config.optimizer.method
    rate, decay = config.learning_rate_scheduler.learning_rate, config.training.weight_decay

    def groups(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": [p], "weight_decay": decay * (p.ndim > 1)} for p in parameters]

    def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        betas = settings.beta1, settings.beta2
        return torch.optim.AdamW(groups(parameters), rate, betas, settings.eps)

    every = list(model.parameters())
    if method == "sgd":
        return [torch.optim.SGD(groups(every), rate, settings.momentum)]
    if method == "adamw":
        return [adamw(every)]
    if method != "muon":
        return [Formula(groups(every), rate, settings)]
    matrices = {p for name, p in model.named_parameters() if p.ndim > 1 and "emb" not in name}
    return [
        Formula(groups([p for p in every if p in matrices]), rate, settings),
        adamw([p for p in every if p not in matrices]),
    ]


class Formula(torch.optim.Optimizer):
    """Each rule gives the direction that the rate multiplies."""

    def __init__(self, groups: list[dict[str, Any]], rate: float, settings: Any) -> None:
        super().__init__(groups, {})
        self._rate, self._settings, self._steps = rate, settings, 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        self._steps += 1
        rule = {"lamb": self._lamb, "lars": self._lars, "muon": self._muon}[self._settings.method]
        for group in self.param_groups:
            (weight,) = group["params"]
            weight -= self._rate * rule(weight, weight.grad, group["weight_decay"])

    def _running(self, weight: Tensor, name: str, kept: float, added: Tensor) -> Tensor:
        state = self.state[weight]
        state[name] = kept * state.get(name, 0.0) + added
        return state[name]

    def _lamb(self, weight: Tensor, gradient: Tensor, decay: float) -> Tensor:
        first, second = (
            self._running(weight, str(power), beta, (1 - beta) * gradient**power)
            / (1 - beta**self._steps)
            for power, beta in ((1, self._settings.beta1), (2, self._settings.beta2))
        )
        direction = first / (second.sqrt() + self._settings.eps) + decay * weight
        return direction * (float(weight.norm() / direction.norm()) or 1.0)

    def _lars(self, weight: Tensor, gradient: Tensor, decay: float) -> Tensor:
        trust = weight.norm() / (gradient.norm() + decay * weight.norm())
        ratio = self._settings.trust_coefficient * trust if weight.ndim > 1 else 1.0
        direction = ratio * (gradient + decay * weight)
        return self._running(weight, "momentum", self._settings.momentum, direction)

    def _muon(self, weight: Tensor, gradient: Tensor, decay: float) -> Tensor:
        momentum = self._settings.momentum
        matrix = gradient + momentum * self._running(weight, "momentum", momentum, gradient)
        matrix = matrix / matrix.norm()
        if matrix.is_cuda and matrix.dtype == torch.float32:
            matrix = matrix.bfloat16()
        for _ in range(5):
            gram = matrix @ matrix.T
            matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.7750 * gram) @ matrix
        return 0.2 * math.sqrt(max(weight.shape)) * matrix.to(weight.dtype) + decay * weight
