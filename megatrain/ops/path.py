"""Sends a model's calls of torch functions to the tuned kernels."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from megatrain.ops import batch_norm, dropout, precision, products
from megatrain.ops.layers import BackwardPass, Embedding, Linear, Sink

_PLAIN = (Tensor, nn.Parameter)


class TunedPath(TorchFunctionMode):
    """`sinks` is keyed by parameters' ids. `may_defer` lets a schedule split backward in two."""

    def __init__(
        self, sinks: Mapping[int, Sink], dtype: torch.dtype, may_defer: bool, apex: bool = False
    ) -> None:
        super().__init__()
        self.may_defer = may_defer
        self._sinks, self._dtype = sinks, dtype
        self._backward = BackwardPass()
        self._recompute_attention = False
        self._kernels: dict[Any, Callable[..., Any]] = {
            F.linear: self._linear,
            F.embedding: self._embedding,
            F.dropout: self._dropout,
            F.scaled_dot_product_attention: self._attention,
            # cuDNN would move an RNN's weights out of their bucket, where no update reaches them.
            torch._cudnn_rnn_flatten_weight: lambda weights, *_: weights[0],
        }
        if apex:
            self._kernels[F.layer_norm] = _apex_layer_norm
        mixed = precision.PRODUCTS | precision.NORMS | precision.LOSSES
        self._mixed = mixed if dtype in precision.HALF else set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if kind not in _PLAIN and _overrides(kind):
                return NotImplemented  # The subclass goes first, and its own calls then come here.
        kwargs = kwargs or {}
        kernel = self._kernels.get(func)
        if kernel is not None and (result := kernel(*args, **kwargs)) is not None:
            return result
        if func in self._mixed:
            return precision.call(func, self._dtype, args, kwargs)
        return func(*args, **kwargs)

    def share_batch_statistics(self, total: Callable[[], batch_norm.Total | None]) -> None:
        """From now on batch norm asks `total` how to add up over ranks; None means not at all."""
        self._kernels[F.batch_norm] = functools.partial(_shared_batch_norm, total)

    def backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], defer: bool
    ) -> list[Callable[[], None]]:
        """With `defer`, give back the work on linear layers' weight gradients, undone."""
        roots = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        deferred: list[Callable[[], None]] = []
        self._backward.running, self._backward.deferred = True, deferred if defer else None
        try:
            if roots:
                # torch.autograd.backward would leave this mode, which recomputed code needs.
                # One thread keeps one order of nodes, and so of collectives, on a GPU too.
                with torch.autograd.set_multithreading_enabled(False):
                    _engine_run_backward(
                        *zip(*roots, strict=True), False, False, (),
                        allow_unreachable=True, accumulate_grad=True,
                    )  # fmt: skip
        finally:
            self._backward.running, self._backward.deferred = False, None
            self._backward.waiting.clear()
        return deferred

    def add_weight_gradient(self, weight: Tensor, gradient: Tensor, rows: Tensor) -> None:
        """For compiled code, which may use its buffers again before deferred work reads them."""
        if weight.requires_grad and self._backward.running:
            copy = Tensor.clone if self._backward.deferred is not None else Tensor.detach
            self._backward.add_later(self._sinks[id(weight)], copy(gradient), copy(rows))

    def in_compiled_code(self, func: Any) -> Any:
        """What a compiled graph, which runs outside this mode, calls in place of `func`."""

        def mixed(*args: Any, **kwargs: Any) -> Any:
            return precision.call(func, self._dtype, args, kwargs)

        return mixed if func in self._mixed else func

    def after_gradients(self, work: Callable[[], None]) -> None:
        """Do `work` once the weight gradients that backward has passed so far really exist."""
        self._backward.later(work)

    @torch.no_grad()
    def run_deferred(self, deferred: list[Callable[[], None]]) -> None:
        while deferred:
            deferred.pop(0)()

    @contextmanager
    def recomputing_attention(self, recompute: bool) -> Iterator[None]:
        self._recompute_attention = recompute
        try:
            yield
        finally:
            self._recompute_attention = False

    def _sink(self, weight: Tensor | None) -> Sink | None:
        # A user's hook on a weight must see its gradient.
        return None if weight is None or weight._backward_hooks else self._sinks.get(id(weight))

    # Each kernel gives None to leave a call to torch.

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        sinks = self._sink(weight), self._sink(bias)
        if not (weight.dim() == 2 and input.dim() and _is_ordinary(input)):
            return None
        count = input.shape[:-1].numel()
        if not ((sinks[0] and _learns(weight)) or products.is_faster(count, weight, input, bias)):
            return None
        if bias is not None and (bias.dim() != 1 or bias.dtype != weight.dtype):
            return None
        if input.dtype != weight.dtype:
            if not self._mixed or input.dtype != torch.float32:
                return None
            input = input.to(weight.dtype)
        if input.dim() == 2:
            return Linear.apply(input, weight, bias, sinks, self._backward)
        rows = input.reshape(count, input.shape[-1])
        output = Linear.apply(rows, weight, bias, sinks, self._backward)
        return output.view(*input.shape[:-1], len(weight))

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor | None:
        sink = self._sink(weight)
        if (
            not sink
            or max_norm is not None
            or scale_grad_by_freq
            or not (_learns(weight) and _is_ordinary(input))
        ):
            return None
        return Embedding.apply(input, weight, padding_idx, sink, self._backward)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        if not (training and dropout.resolves(p) and _is_dense_on_cpu(input)):
            return None
        return input.copy_(dropout.dropout(input, p)) if inplace else dropout.dropout(input, p)

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor | None:
        rate = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0.0)
        tuned = dropout.resolves(rate) and _is_dense_on_cpu(args[0] if args else kwargs["query"])
        kernel: Any = dropout.attention if tuned else F.scaled_dot_product_attention

        def attend(*args: Any) -> Tensor:
            with torch._C.DisableTorchFunction():
                if self._mixed:
                    return precision.call(kernel, self._dtype, args, kwargs)
                return kernel(*args, **kwargs)

        if self._recompute_attention:
            # It replays a GPU's random draws only if a positional argument lies on that GPU.
            query = args[0] if args else kwargs["query"]
            return checkpoint(lambda _, *rest: attend(*rest), query, *args, use_reentrant=False)
        return attend(*args) if tuned else None


def _shared_batch_norm(
    total: Callable[[], batch_norm.Total | None],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not training or (add_up := total()) is None:
        return None
    if getattr(input, "is_absent", False):
        return input.clone()  # In a trace. torch would refuse one sample, which may do here.
    state = running_mean, running_var, weight, bias
    return batch_norm.synchronised(add_up, input, *state, momentum, eps)


def _apex_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    # The kernel takes raw pointers, which a trace's absent values lack.
    if weight is None or bias is None or input.is_cpu or torch._C._len_torch_dispatch_stack():
        return None
    if input.dtype != weight.dtype or not {type(input), type(weight)} <= set(_PLAIN):
        return None
    fused = importlib.import_module("apex.normalization.fused_layer_norm")
    return fused.fused_layer_norm_affine(input, weight, bias, tuple(normalized_shape), eps)


def _overrides(kind: type) -> bool:
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl  # type: ignore[attr-defined]


def _learns(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _is_ordinary(input: Tensor) -> bool:
    return (
        type(input) in _PLAIN
        and input.layout == torch.strided
        and not input.is_nested
        and not torch.is_autocast_enabled(input.device.type)
        and not torch._C._are_functorch_transforms_active()
        and not torch.compiler.is_compiling()
    )


def _is_dense_on_cpu(input: Tensor) -> bool:
    return (
        input.is_cpu
        and input.is_floating_point()
        and not input.is_nested
        and not torch._C._are_functorch_transforms_active()
        and not torch.compiler.is_compiling()
    )
