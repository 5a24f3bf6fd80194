"""Linear and embedding layers whose weight gradients go straight into their bucket."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunction

from megatrain.ops import products
from megatrain.ops.precision import product_dtype

Sink = Callable[[], tuple[Tensor, bool]]
"""Gives the tensor in which a weight's gradient adds up, and whether it holds nothing yet."""


@dataclass
class BackwardPass:
    """Only the engine's own backward pass uses the sinks; `autograd.grad` in a loss must not."""

    running: bool = False
    deferred: list[Callable[[], None]] | None = None
    waiting: set[Sink] = field(default_factory=set)

    @property
    def uses_sinks(self) -> bool:
        return self.running and not torch.is_grad_enabled()

    def later(self, work: Callable[[], None]) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def add_later(self, sink: Sink, gradient: Tensor, rows: Tensor) -> None:
        """Only a weight's first use waits. A head that runs in slices would keep all its logits."""

        def work() -> None:
            products.add_weight_gradient(*sink(), gradient, rows.to(gradient.dtype))

        if sink in self.waiting:
            work()
        else:
            self.waiting.add(sink)
            self.later(work)


class Linear(torch.autograd.Function):
    """Takes and gives rows. `sinks` are the weight's and the bias's, or None."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sinks: Any,
        state: BackwardPass,
    ) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.sinks, ctx.state = sinks, state
        ctx.dtype = dtype = product_dtype(weight.dtype, weight.is_cpu)
        if dtype == weight.dtype:
            return products.linear(input, weight, bias)
        bias = None if bias is None else bias.to(dtype)
        return products.linear(input.to(dtype), weight.to(dtype), bias).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight = ctx.saved_tensors  # A recompute may start here, and needs the tuned path.
        with DisableTorchFunction() if type(gradient) is Tensor else nullcontext():
            return Linear._gradients(ctx, gradient, input, weight)

    @staticmethod
    def _gradients(ctx: Any, gradient: Tensor, input: Tensor, weight: Tensor) -> Any:
        (weight_sink, bias_sink), dtype = ctx.sinks, ctx.dtype
        if not ctx.state.uses_sinks:
            weight_sink = bias_sink = None
        wide = gradient.to(dtype)
        for_input = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            for_input = products.linear(wide, weight.to(dtype).t()).to(weight.dtype)
        if ctx.needs_input_grad[1] and weight_sink:
            ctx.state.add_later(weight_sink, wide, input)
        elif ctx.needs_input_grad[1]:
            for_weight = (wide.t() @ input.to(dtype)).to(weight.dtype)
        if ctx.needs_input_grad[2] and bias_sink:
            total, empty = bias_sink()
            (total.copy_ if empty else total.add_)(wide.sum(0, dtype=total.dtype))
        elif ctx.needs_input_grad[2]:
            for_bias = wide.sum(0).to(weight.dtype)
        return for_input, for_weight, for_bias, None, None


class Embedding(torch.autograd.Function):
    """Adds to the rows that were read, where torch fills a new table for each micro-batch."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, sink: Sink, state: BackwardPass
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.sink, ctx.state = weight.shape, padding, sink, state
        return F.embedding(ids, weight, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ids, rows = ctx.saved_tensors[0].reshape(-1), gradient.reshape(-1, ctx.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % ctx.shape[0]).unsqueeze(1), 0)
        if not ctx.state.uses_sinks:
            return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None, None
        total, empty = ctx.sink()
        if empty:
            total.zero_()
        if total.is_cpu:
            total.index_add_(0, ids, rows.to(total.dtype))
        else:  # On a GPU index_add_ sums in no fixed order, so that a run would not repeat.
            total.index_put_((ids,), rows.to(total.dtype), accumulate=True)
        return None, None, None, None, None
