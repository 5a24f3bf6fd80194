"""Ranks with a GPU each, started from a test process that sees none."""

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
    """`visible` is the user's CUDA_VISIBLE_DEVICES, or None. Too few GPUs skip the test."""

    def __init__(self, visible):
        super().__init__(gpus=True)
        self.context = multiprocessing.get_context("spawn")
        self.visible, self.count = visible, 0
        if torch.backends.cuda.is_built():
            with self._gpus_visible():
                probe = "import torch; print(torch.cuda.device_count())"
                self.count = int(subprocess.check_output([sys.executable, "-c", probe]))

    def require(self, gpus):
        if gpus > self.count:
            pytest.skip(f"needs {gpus} GPU(s)")

    def _collect(self, ranks, *args, **kwargs):
        self.require(ranks)
        with self._gpus_visible():
            return super()._collect(ranks, *args, **kwargs)

    @contextmanager
    def _gpus_visible(self):
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=self.visible or ""):
            if self.visible is None:
                del os.environ["CUDA_VISIBLE_DEVICES"]
            yield
