"""The switches of torch that decide how a GPU rounds."""

import os

import torch

from megatrain.config.training import TrainingConfig


def set_torch_flags(config: TrainingConfig) -> None:
    """They hold for the whole process. A key that is left out changes nothing."""
    if config.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    if config.deterministic is not None:
        torch.use_deterministic_algorithms(config.deterministic)
    if config.deterministic:
        torch.backends.cudnn.benchmark = False  # It picks kernels by a timing.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
