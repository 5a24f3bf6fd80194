"""`torch.compile` for a block, with its linear layers still on the tuned path.

The compiler sees a linear layer as one operation of ours, whose backward pass adds the weight
gradient to its bucket, now or later. The bucket is found by where the weight lies in memory, so
that all blocks of a kind share one compilation.
"""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import _pop_mode_temporarily

from megatrain.errors import UserError
from megatrain.ops import products
from megatrain.ops.path import TunedPath
from megatrain.ops.precision import product_dtype

BACKEND = "inductor"
_path: TunedPath | None = None  # The one whose block was entered last.
_places: dict[tuple[int, int], nn.Parameter] = {}


class Compiler:
    """`opaque` is a kind of tensor whose operations must run outside the compiled code."""

    def __init__(self, path: TunedPath, opaque: type, device: torch.device) -> None:
        program = os.environ.get("CXX", "g++")
        if BACKEND == "inductor" and device.type == "cpu" and not shutil.which(program):
            raise UserError(
                f"training.compile needs a C++ compiler on a CPU, and {program} was not found. "
                "Install g++, name another in the variable CXX, or set training.compile to false."
            )
        self._path = path
        self._compile = functools.cache(self._compiled)
        torch._dynamo.config.nontraceable_tensor_subclasses.add(opaque)

    def __call__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        global _path
        if _path is not self._path:
            _path = self._path
            _places.clear()
        _places.update({_place(each): each for each in module.parameters()})
        with _pop_mode_temporarily():
            return self._compile(forward)(*args, **kwargs)

    def _compiled(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(forward, backend=self._backend)

    @functools.cached_property
    def _backend(self) -> Callable[..., Any]:
        def backend(graph: fx.GraphModule, inputs: list[Any]) -> Any:
            for node in graph.graph.nodes:
                if node.op == "call_function":
                    node.target = self._path.in_compiled_code(_tuned(node))
            graph.recompile()
            return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)

        return backend


def _tuned(node: fx.Node) -> Any:
    """Our operation, for a linear layer whose weight is a parameter and whose input learns."""
    if node.target is not F.linear or node.kwargs:
        return node.target
    rows, weight = (getattr(each, "meta", {}).get("example_value") for each in node.args[:2])
    if not (isinstance(weight, nn.Parameter) and isinstance(rows, Tensor) and rows.requires_grad):
        return node.target
    native = product_dtype(weight.dtype, weight.is_cpu) == weight.dtype == rows.dtype
    return linear if native and weight.dim() == 2 else node.target


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = _forward(input.reshape(-1, input.shape[-1]), weight, bias)
    return rows.view(*input.shape[:-1], weight.shape[0])


def _place(weight: Tensor) -> tuple[int, int]:
    return weight.untyped_storage()._cdata, int(weight.storage_offset())


@torch.library.custom_op("megatrain::linear", mutates_args=())
def _forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch._C.DisableTorchFunction(), torch.no_grad():
        return products.linear(rows, weight, bias)


@torch.library.custom_op("megatrain::linear_backward", mutates_args=())
def _backward(gradient: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    assert _path is not None
    with torch._C.DisableTorchFunction(), torch.no_grad():
        _path.add_weight_gradient(_places[_place(weight)], gradient, rows)
        return products.linear(gradient, weight.t())


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
    for_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
    return _backward(gradient, *ctx.saved_tensors), None, for_bias


_forward.register_fake(lambda rows, weight, bias: rows.new_empty(rows.shape[0], weight.shape[0]))
_backward.register_fake(lambda gradient, rows, weight: rows.new_empty(rows.shape))
_forward.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)
