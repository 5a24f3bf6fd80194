"""The matrix products of linear layers, by the faster of torch's two libraries for a CPU.

MKL, torch's default, keeps to AVX2 on AMD's processors. Where they have AVX-512, oneDNN is 1.2 to 2
times as fast. The choice follows from the processor and not from a timing, so that a run repeats.
MEGATRAIN_ONEDNN=0 or 1 overrules it.
"""

import functools
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.ops.precision import HALF, widens_products

_FEWEST_ROWS, _FEWEST_WEIGHTS = 24, 2**15
_PLAIN = (Tensor, nn.Parameter)


@functools.cache
def has_faster_library() -> bool:
    describe = getattr(torch.cpu, "get_capabilities", None)
    name = describe().get("cpu_name", "") if describe else ""
    suits = "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not {"0": False, "1": True}.get(os.environ.get("MEGATRAIN_ONEDNN", ""), suits):
        return False
    # Both keep a kernel for each shape, and packed batches bring new shapes without end.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    return torch.backends.mkldnn.is_available()


def is_faster(rows: int, weight: Tensor, *others: Tensor | None) -> bool:
    """Whether a product of `rows` rows with `weight` goes to oneDNN."""
    return (
        has_faster_library()
        and rows >= _FEWEST_ROWS
        and weight.numel() >= _FEWEST_WEIGHTS
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and all(t is None or _is_plain(t) for t in (weight, *others))
        and torch._C._get_mkldnn_enabled()
        and not torch._C._len_torch_dispatch_stack()
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or not is_faster(len(rows), weight, rows, bias):
        return F.linear(rows, weight, bias)
    return _onednn(rows, weight, None if bias is None else bias.contiguous())


def add_weight_gradient(total: Tensor, empty: bool, gradient: Tensor, rows: Tensor) -> None:
    """`total += gradient.T @ rows`. What an `empty` total holds is ignored."""
    left, beta = gradient.t(), 0 if empty else 1
    if left.dtype in HALF and widens_products(total.device):
        # Not torch.addmm, whose operands the tuned path would cast to one dtype.
        torch.ops.aten.addmm.dtype_out(total, left, rows, total.dtype, beta=beta, out=total)
    elif left.dtype in HALF:
        (total.copy_ if empty else total.add_)(left @ rows)
    elif is_faster(len(rows), total, gradient, rows):
        (total.copy_ if empty else total.add_)(_onednn(left, rows.contiguous().t(), None))
    else:
        total.addmm_(left, rows, beta=beta)


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == torch.float32
