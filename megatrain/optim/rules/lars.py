"""LARS: SGD whose step for each tensor is in proportion to the norm of its weights."""

from collections.abc import Sequence

import torch

from megatrain.optim.parts import Part, columns, scale_gradients
from megatrain.optim.rules.base import Rule


class Lars(Rule):
    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"velocity": dtype}  # Unlike SGD's buffer, it has the rate in it.

    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        norms = self.wholes.norms([part.segment.record for part in parts], *columns(parts))
        for part, weight_norm, gradient_norm in zip(parts, *norms, strict=True):
            decay = part.settings.decay
            change = part.gradients.add_(part.weights, alpha=decay) if decay else part.gradients
            if not part.settings.exempt:
                ratio = weight_norm / (gradient_norm + decay * weight_norm)
                defined = (weight_norm > 0) & (gradient_norm > 0)
                change.mul_(torch.where(defined, self.config.trust_coefficient * ratio, 1.0))
            velocity = part.state["velocity"].mul_(self.config.momentum)
            part.weights.sub_(velocity.add_(change, alpha=part.rate))
