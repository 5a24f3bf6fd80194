"""Linear and embedding layers whose weight gradients go straight into their buffers."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunction

from megatrain.ops import kept, products
from megatrain.ops.exchange import Entry
from megatrain.ops.gradients import BackwardPass, GradientBuffer


class Linear(torch.autograd.Function):
    """`buffers` are the weight's and the bias's, or None. The input has 2 or more dimensions."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffers: tuple[GradientBuffer | None, GradientBuffer | None],
        backward: BackwardPass,
    ) -> Tensor:
        entry, part = getattr(input, "_entry", (None, None))
        saved = input if part is None else part
        ctx.save_for_backward(saved if ctx.needs_input_grad[1] else None, weight)
        ctx.state = buffers, backward, entry
        if kept.results is not None:
            return kept.results.of(products.linear, input, weight, bias)
        return products.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight = ctx.saved_tensors  # A recompute may start here, and needs the tuned path.
        (weight_buffer, bias_buffer), backward, entry = ctx.state
        wanted = ctx.needs_input_grad
        for_input = for_weight = for_bias = None
        with DisableTorchFunction() if type(gradient) is Tensor else nullcontext():
            if not backward.uses_buffers:
                weight_buffer = bias_buffer = None
            if entry is not None and wanted[1] and not backward.would_defer(weight_buffer):
                entry.start_gathering(input)
            if wanted[0]:
                for_input = products.input_gradient(gradient, weight)
            if wanted[1] and weight_buffer:
                add_weight_gradient(backward, weight_buffer, gradient, input, entry)
            elif wanted[1]:
                rows = input if entry is None else entry.whole(input)
                for_weight = products.linear(gradient.flatten(0, -2).t(), rows.flatten(0, -2).t())
            if wanted[2] and bias_buffer:
                total, empty = bias_buffer()
                summed = gradient.flatten(0, -2).sum(0, dtype=total.dtype)
                (total.copy_ if empty else total.add_)(summed)
            elif wanted[2]:
                for_bias = gradient.flatten(0, -2).sum(0)
        return for_input, for_weight, for_bias, None, None


# Function.apply's own checks cost as much as a small product. The caller has made them.
linear = super(torch.autograd.Function, Linear).apply


def add_weight_gradient(
    backward: BackwardPass,
    buffer: GradientBuffer,
    gradient: Tensor,
    input: Tensor,
    entry: Entry | None = None,
) -> None:
    """Now; or when the schedule has room; or beside the exchange of the input's gradient."""
    defers = backward.defers(buffer)
    if entry is None and not defers:
        return products.add_weight_gradient(*buffer(), gradient, input)

    def work() -> None:
        rows = input if entry is None else entry.whole(input)
        products.add_weight_gradient(*buffer(), gradient, rows)

    return backward.later(work) if defers or entry is None else entry.beside.append(work)


class Embedding(torch.autograd.Function):
    """Adds to the rows that were read, where torch fills a new table for each micro-batch."""

    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        weight: Tensor,
        padding: int | None,
        buffer: GradientBuffer,
        backward: BackwardPass,
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.state = weight.shape, padding, buffer, backward
        return F.embedding(ids, weight, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        shape, padding, buffer, backward = ctx.state
        ids, rows = ctx.saved_tensors[0].reshape(-1), gradient.reshape(-1, shape[1])
        if padding is not None:
            rows = rows.masked_fill((ids == padding % shape[0]).unsqueeze(1), 0)
        if not backward.uses_buffers:
            return None, rows.new_zeros(shape).index_add(0, ids, rows), None, None, None
        total, empty = buffer()
        if empty:
            total.zero_()
        # On a GPU this sums in no fixed order, unless the run is deterministic.
        total.index_add_(0, ids, rows.to(total.dtype))
        return None, None, None, None, None
