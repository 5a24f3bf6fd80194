"""What the machine has, and how fast its device multiplies."""

import importlib.metadata
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch._dynamo

import megatrain as mt
from gpu_check.check import Figures, Site

# The makers' dense bfloat16 TFLOP/s. The first name that the card's contains counts.
_PEAKS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_GIB_FOR_A_RANK = 6


def describe(site: Site) -> Figures:
    found: Figures = {"python": platform.python_version(), "megatrain": mt.__version__}
    found["torch"] = str(torch.__version__)
    for package in ("transformers", "sentencepiece", "triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    cores = len(os.sched_getaffinity(0))
    found |= {"device": "cpu", "gpus": 0, "cores": cores, "slots": min(cores, 8)}
    if site.on_gpu:
        found |= _gpus(cores)
    if torch._dynamo.config.disable:
        found["torch.compile"] = "turned off by the environment"
    return found | {"matmul TFLOP/s": _matmul_rate(site)}


def seconds_of(site: Site, work: Callable[[], object]) -> float:
    """From an idle device to an idle device."""
    wait = torch.cuda.synchronize if site.on_gpu else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def _gpus(cores: int) -> Figures:
    if not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU. To try the check without one, pass --device cpu.")
    card = torch.cuda.get_device_properties(0)
    gib = card.total_memory / 2**30
    peaks = (peak for name, peak in _PEAKS.items() if re.search(rf"{name}\b", card.name))
    found = {
        "device": card.name,
        "gpus": torch.cuda.device_count(),
        "capability": [card.major, card.minor],
        "memory GiB": round(gib, 1),
        "peak TFLOP/s": None if "MIG" in card.name else next(peaks, None),
        "cuda": torch.version.cuda,
        "slots": max(1, min(cores * 3 // 4, int(gib / _GIB_FOR_A_RANK), 12)),
    }
    with suppress(Exception):  # A build may lack either.
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        found["cudnn"] = torch.backends.cudnn.version()
    return found


def _matmul_rate(site: Site) -> float:
    size, repeats = (8192, 20) if site.on_gpu else (128, 2)
    left, right = torch.randn(2, size, size, device=site.device, dtype=torch.bfloat16)

    def multiply() -> None:
        for _ in range(repeats):
            left @ right

    seconds = statistics.median([seconds_of(site, multiply) for _ in range(6)][1:])
    return float(f"{2 * size**3 * repeats / seconds / 1e12:.4g}")
