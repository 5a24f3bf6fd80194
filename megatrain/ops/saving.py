"""Who receives the tensors that autograd saves: nobody, a checkpoint, or ZeRO-3."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]


def receiver() -> Any:
    """The innermost hook that packs them, or None."""
    return hooks[0] if (hooks := _top_hooks(True)) else None


def unseen() -> AbstractContextManager[None]:
    """Within this they are simply kept, and a checkpoint around it knows nothing of them."""
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
