"""The switches of torch that decide how a GPU rounds."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import backends

from megatrain.config.training import TrainingConfig

# torch has a switch for each kind of operation beside its older flags, and raises if they disagree.
_CUDNN: tuple[Any, ...] = (backends.cudnn.conv, backends.cudnn.rnn)  # type: ignore[attr-defined]
_OPERATIONS = (*_CUDNN, backends.cuda.matmul, backends.mkldnn.matmul)  # type: ignore[attr-defined]


def set_torch_flags(config: TrainingConfig) -> None:
    """They hold for the whole process. A key that is left out changes nothing."""
    if config.tf32 is not None:
        _set_tf32(config.tf32)
    if config.deterministic is not None:
        torch.use_deterministic_algorithms(config.deterministic)
    if config.deterministic:
        backends.cudnn.benchmark = False  # It picks kernels by a timing.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within this block float32 has all its bits. After it, torch's flags are as they were."""
    products = _older_flag(torch.get_float32_matmul_precision, "highest")
    convolutions = _older_flag(lambda: backends.cudnn.allow_tf32, True)
    switches = [operation.fp32_precision for operation in _OPERATIONS]
    _set_tf32(False)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for operation, precision in zip(_OPERATIONS, switches, strict=True):
            operation.fp32_precision = precision


def _set_tf32(allowed: bool) -> None:
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed
    for operation in _CUDNN:
        operation.fp32_precision = "tf32" if allowed else "ieee"


def _older_flag(read: Callable[[], Any], default: Any) -> Any:
    try:
        return read()
    except RuntimeError:  # The script has used the newer switches.
        return default
