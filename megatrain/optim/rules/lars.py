"""LARS: SGD whose step for each tensor is in proportion to the norm of its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.optim.parts import Part, alike, columns, scale_gradients
from megatrain.optim.rules.base import Rule


class Lars(Rule):
    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        # Unlike SGD's buffer, the original's has the rate in it.
        return {"velocity" if self.config.lars_form == "original" else "direction": dtype}

    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        original = self.config.lars_form == "original"
        if not original:
            _add_decay(parts)
        adapted = [part for part in parts if not part.settings.exempt]
        ratios = self._trust_ratios(adapted, original) if adapted else []
        if original:
            _add_decay(parts)
        for part, ratio in zip(adapted, ratios, strict=True):
            part.gradients.mul_(ratio)
        for rate, _, _, batch in alike(parts):
            weights, changes, buffers = columns(batch, *batch[0].state)
            torch._foreach_mul_(buffers, self.config.momentum)
            torch._foreach_add_(buffers, changes, alpha=rate if original else 1.0)
            torch._foreach_sub_(weights, buffers, alpha=1.0 if original else rate)

    def _trust_ratios(self, parts: Sequence[Part], with_decay: bool) -> list[Tensor]:
        weights, gradients = self.wholes.norms([p.segment.record for p in parts], *columns(parts))
        decays = [with_decay * part.settings.decay for part in parts]
        decayed = torch.stack(torch._foreach_mul(weights.unbind(), decays))
        ratios = self.config.trust_coefficient * weights / (gradients + decayed)
        return list(torch.where((weights > 0) & (gradients > 0), ratios, 1.0).unbind())


def _add_decay(parts: Sequence[Part]) -> None:
    for part in (each for each in parts if each.settings.decay):
        part.gradients.add_(part.weights, alpha=part.settings.decay)
