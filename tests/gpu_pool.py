"""Ranks on this machine's GPUs, started from a test process that sees none."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.pool import Pool


class GpuPool(Pool):
    """`visible` is the user's CUDA_VISIBLE_DEVICES, or None. With no GPU the test skips."""

    def __init__(self, visible):
        super().__init__()
        self.context = multiprocessing.get_context("spawn")
        self.visible = visible
        if torch.backends.cuda.is_built():
            with self._gpus_visible():
                probe = "import torch; print(torch.cuda.device_count())"
                self.gpus = int(subprocess.check_output([sys.executable, "-c", probe]))

    def require(self, gpus):
        if gpus > self.gpus:
            pytest.skip(f"needs {gpus} GPU(s)")

    def _collect(self, ranks, *args, **kwargs):
        self.require(1)
        with self._gpus_visible():
            return super()._collect(ranks, *args, **kwargs)

    @contextmanager
    def _gpus_visible(self):
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=self.visible or ""):
            if self.visible is None:
                del os.environ["CUDA_VISIBLE_DEVICES"]
            yield
