"""LARS: SGD whose step for each tensor is in proportion to the norm of its weights."""

from collections.abc import Sequence

import torch

from megatrain.optim.parts import Part, columns, scale_gradients
from megatrain.optim.rules.base import Rule


class Lars(Rule):
    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        # Unlike SGD's buffer, the original's has the rate in it.
        return {"velocity" if self.config.lars_form == "original" else "direction": dtype}

    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        original, records = self.config.lars_form == "original", [p.segment.record for p in parts]
        if not original:
            _add_decay(parts)
        norms = self.wholes.norms(records, *columns(parts))
        if original:
            _add_decay(parts)
        for part, weight_norm, gradient_norm in zip(parts, *norms, strict=True):
            change, (buffer,) = part.gradients, part.state.values()
            if not part.settings.exempt:
                ratio = weight_norm / (gradient_norm + original * part.settings.decay * weight_norm)
                defined = (weight_norm > 0) & (gradient_norm > 0)
                change.mul_(torch.where(defined, self.config.trust_coefficient * ratio, 1.0))
            before, after = (part.rate, 1.0) if original else (1.0, part.rate)
            buffer.mul_(self.config.momentum).add_(change, alpha=before)
            part.weights.sub_(buffer, alpha=after)


def _add_decay(parts: Sequence[Part]) -> None:
    for part in (each for each in parts if each.settings.decay):
        part.gradients.add_(part.weights, alpha=part.settings.decay)
