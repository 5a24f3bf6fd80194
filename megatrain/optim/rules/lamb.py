"""LAMB: Adam's update of each tensor, rescaled to the norm of its weights."""

import math
from collections.abc import Sequence

import torch

from megatrain.optim.backends import Apex
from megatrain.optim.parts import Part, alike, columns, scale_gradients, widened
from megatrain.optim.rules.adamw import AdamW


class Lamb(AdamW):
    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        if isinstance(self.backend, Apex) and self._suits_apex(parts):
            for rate, decay, step, batch in alike(parts):
                self.backend.lamb(batch, rate, decay, step)
            return
        for wide in widened(parts, "exp_avg"):
            for part in wide:
                self._turn_gradient_into_update(part)
        records = [part.segment.record for part in parts]
        weights, updates = self.wholes.norms(records, *columns(parts))
        limited = (weights / updates).clamp(
            self.config.trust_ratio_min, self.config.trust_ratio_max
        )
        ratios = torch.where((weights > 0) & (updates > 0), limited, 1.0)
        for part, ratio in zip(parts, ratios.to(parts[0].weights.dtype), strict=True):
            part.weights.addcmul_(part.gradients, ratio, value=-part.rate)

    def _turn_gradient_into_update(self, part: Part) -> None:
        config, scratch = self.config, part.gradients
        first = part.state["exp_avg"].lerp_(scratch, 1 - config.beta1)
        second = part.state["exp_avg_sq"].mul_(config.beta2)
        second.addcmul_(scratch, scratch, value=1 - config.beta2)
        step = part.step if config.bias_correction else math.inf
        root = math.sqrt(1 - config.beta2**step)
        torch.sqrt(second, out=scratch).add_(config.eps * root)
        torch.div(first, scratch, out=scratch).mul_(root / (1 - config.beta1**step))
        if part.settings.decay:
            scratch.add_(part.weights, alpha=part.settings.decay)

    def _suits_apex(self, parts: Sequence[Part]) -> bool:
        """Its kernel takes norms of what it is given, and knows no limits and no 16-bit moment."""
        config = self.config
        cut = self.wholes.sharded or any(part.segment.record.split for part in parts)
        return not (
            cut or config.trust_ratio_min or config.trust_ratio_max or config.half_first_moment
        )
