"""Batch norm over the samples of several ranks, on any device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Total = Callable[[Tensor], Tensor]
"""Gives the sum of a tensor over the ranks that normalise together."""


def synchronised(
    total: Total,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)
    values = input.to(wide)
    with torch.no_grad():
        mean, variance = (s.double() for s in torch.batch_norm_update_stats(values, None, None, 0))
        # Squares are added in float64, so that taking the mean's away again loses nothing.
        own = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
        count, mean, square = total(own * (input.numel() // len(mean)))
        mean = mean / count
        variance = (square / count - mean * mean).clamp_min_(0)
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1)
            # Through `.data`, as torch's kernel does: autograd may have saved these buffers.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    weight, bias = (None if each is None else each.to(wide) for each in (weight, bias))
    statistics = mean.to(wide), variance.to(wide), count.to(wide)
    return _Normalise.apply(values, weight, bias, *statistics, eps, total).to(input.dtype)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        total: Total,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance, count)
        ctx.eps, ctx.total = eps, total
        return F.batch_norm(input, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight, mean, variance, count = ctx.saved_tensors
        weight = torch.ones_like(mean) if weight is None else weight
        inverse = (variance + ctx.eps).rsqrt()
        _, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, None, None, mean, inverse, True, ctx.eps, [False, True, True]
        )
        for_input = None
        if ctx.needs_input_grad[0]:
            along, level = ctx.total(torch.stack([for_weight, for_bias])) / count
            gain = weight * inverse
            slope = -gain * along * inverse
            terms = gain, slope, -gain * level - slope * mean
            gain, slope, shift = (each.view(-1, *[1] * (input.dim() - 2)) for each in terms)
            for_input = (input * slope).add_(shift).addcmul_(gradient, gain)
        wanted = zip((for_input, for_weight, for_bias), ctx.needs_input_grad, strict=False)
        return *(each if needed else None for each, needed in wanted), None, None, None, None, None
