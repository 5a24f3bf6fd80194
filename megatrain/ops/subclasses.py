"""What the tensor subclasses share: torch's functions as `__torch_function__` sees them."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def functions(names: str) -> list[Any]:
    """Whatever has one of these names in torch, Tensor or F."""
    found: list[Any]
    found = [getattr(home, name, None) for name in names.split() for home in (torch, Tensor, F)]
    getters = [each.__get__ for each in found if hasattr(each, "__set__")]
    return [each for each in found if inspect.isroutine(each)] + getters


FACTS = set(
    functions(
        """shape dtype device ndim layout requires_grad is_cpu is_cuda is_meta is_nested is_sparse
        is_quantized is_mps is_xpu itemsize nbytes size dim numel nelement is_floating_point
        is_complex is_inference element_size get_device __len__"""
    )
)
"""These need no values."""
