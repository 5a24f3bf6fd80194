"""The command line, and the order of a run: the machine, the checks, the benchmark."""

import argparse
import importlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check.check import Check

_MINUTES = 8
_SECONDS_TO_END = 15
_BENCHMARK_SHARE = 0.4
_PRELOADED = (
    "megatrain.trainer",
    "megatrain.verification",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
)


def main(first: Sequence[Check] = ()) -> int:
    """The exit status. `first` are checks to run ahead of the usual ones."""
    start, options = time.monotonic(), _options()
    _prepare_environment(options.device)
    try:
        from gpu_check.checks import BENCHMARKS, CHECKS, OPTIONAL_BENCHMARKS, probes_for
        from gpu_check.report import Report
        from gpu_check.session import Session
    except ModuleNotFoundError as error:
        sys.exit(f"megatrain needs the package {error.name}. Install it, or put it on PYTHONPATH.")
    checks, benchmarks, optional = (
        [check for check in each if not options.only or options.only.search(check.name)]
        for each in ([*first, *CHECKS], BENCHMARKS, OPTIONAL_BENCHMARKS)
    )
    if not (chosen := [*checks, *benchmarks, *optional]):
        sys.exit(f"No check's name matches {options.only.pattern}. --list shows the names.")
    if options.list:
        print("\n".join(check.name for check in chosen))
        return 0
    try:
        report = Report(options.out, start, {check.name for check in optional})
    except OSError as error:
        sys.exit(f"The report cannot be written to {options.out}: {error.strerror}. Change --out.")
    for name in _PRELOADED:  # Once, and not in every rank. A check that needs it says what failed.
        with suppress(Exception):
            importlib.import_module(name)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    end = start + 60 * options.minutes - _SECONDS_TO_END
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        session = Session(options.device, Path(folder), report, max(1, options.minutes / _MINUTES))
        if session.survey(end):
            probes = probes_for([check for check in checks if session.shares_gpus(check)])
            reserved = 60 * options.minutes * _BENCHMARK_SHARE if benchmarks or optional else 0
            session.run([*probes, *checks], end - reserved, options.jobs or report.machine["slots"])
            session.run([*benchmarks, *optional], end, slots=1)
    return report.finish()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Check megatrain on this machine's GPUs against plain PyTorch, and time it."
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs at a tiny size")
    add("--only", type=_pattern, metavar="PATTERN", help="a regular expression to find in names")
    add("--list", action="store_true", help="print the names, and run nothing")
    add("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for the report")
    add("--minutes", type=float, default=_MINUTES, help="the deadline of the whole run")
    add("--jobs", type=int, default=0, help="ranks at once; default: by the cores and the memory")
    options = parser.parse_args()
    if not 1 <= options.minutes <= 24 * 60 or options.jobs < 0:
        parser.error("--minutes must be from 1 to 1440, and --jobs must not be negative")
    return options


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _prepare_environment(device: str) -> None:
    """Before torch is imported."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Otherwise a library that asks at import whether there is a GPU starts CUDA in this process.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    # NVIDIA's images set this, and it makes TF32 of every float32 product.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
