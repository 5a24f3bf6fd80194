"""tools/gpu-check, on the CPU at its tiny size."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

TOOLS = Path(__file__).resolve().parents[1] / "tools"
sys.path.append(str(TOOLS))

from gpu_check import benchmark, checks, judging, kernel_times, models, session  # noqa: E402
from gpu_check.check import Mismatch, Outcome  # noqa: E402
from gpu_check.report import Report  # noqa: E402

PLANTED = """
import os, pathlib, subprocess, sys, time
sys.path[:0] = [{tools!r}, os.path.dirname({tools!r})]
import megatrain as mt
from gpu_check import main, training
from gpu_check.check import Check

def fault(site):
    make = mt.Engine.__init__
    def with_a_wrong_gradient(engine, model, *rest, **options):
        model.layers[2].key.register_full_backward_pre_hook(lambda _, sums: (sums[0] * 1.01,))
        make(engine, model, *rest, **options)
    mt.Engine.__init__ = with_a_wrong_gradient
    return training.matches_plain(site, [])

def hang(site):
    if os.environ["RANK"] == "1":
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path("processes").write_text(f"{{os.getpid()}} {{child.pid}}")
        time.sleep(600)
    return {{}}

def crash(site):
    os.abort()

def read_report(site):
    return {{"seen": pathlib.Path("out/report.md").read_text()}}

sys.exit(main.main([
    Check("planted/fault", fault),
    Check("planted/hang", hang, ranks=2, seconds=1),
    Check("planted/crash", crash),
    Check("planted/package", crash, packages=("not_a_package",)),
    Check("planted/reader", read_report),
]))
"""


def gpu_check(folder, *arguments, program=(TOOLS / "gpu-check",)):
    # Compiling for a CPU would take minutes, and the engine's tests cover it.
    variables = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    command = [sys.executable, *program, "--out=out", "--minutes=24", *arguments]
    ended = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    report = json.loads((folder / "out/report.json").read_text())
    found = {each["name"]: each for each in report["checks"]}
    return ended.returncode, found, (folder / "out/report.md").read_text()


@pytest.mark.timeout(900)
def test_every_check_passes_on_the_cpu(tmp_path):
    status, found, text = gpu_check(tmp_path, "--device=cpu")
    assert status == 0, text
    listed = [*checks.CHECKS, *checks.BENCHMARKS, *checks.OPTIONAL_BENCHMARKS]
    assert sorted(found) == sorted(check.name for check in listed)
    for check in listed:
        if not (check.features or check.gpus or check.name.startswith("waits/")):
            assert found[check.name]["verdict"] == "passed", text
    timed = [found[check.name]["figures"] for check in checks.BENCHMARKS]
    for figures in timed:
        assert figures["losses"] == pytest.approx(timed[0]["losses"], rel=1e-2)
        assert len(figures["kernels"]) == 10 and 0 <= figures["idle"] < 1
    assert "| plain-compiled |" in text and str(torch.__version__) in text


def test_a_fault_a_hang_and_a_crash_are_reported_and_later_checks_run(tmp_path):
    program = ("-c", PLANTED.format(tools=str(TOOLS)))
    arguments = "--device=cpu", "--jobs=1", "--only=planted|precision/float32"
    status, found, text = gpu_check(tmp_path, *arguments, program=program)
    assert status == 1
    assert {name: each["verdict"] for name, each in found.items()} == {
        "planted/fault": "failed",
        "planted/hang": "hung",
        "planted/crash": "failed",
        "planted/package": "skipped",
        "planted/reader": "passed",
        "precision/float32": "passed",
    }
    assert "Mismatch: layers.2.key.weight is off by 1.0e-02" in text and "Traceback" in text
    assert " in hang" in found["planted/hang"]["detail"]
    assert " in crash" in found["planted/crash"]["detail"]
    assert "| planted/hang | hung |" in found["planted/reader"]["figures"]["seen"]
    for number in map(int, (tmp_path / "processes").read_text().split()):
        assert not psutil.pid_exists(number) or psutil.Process(number).status() == "zombie"


def test_without_a_gpu_it_fails_and_says_what_to_do(tmp_path):
    status, found, _ = gpu_check(tmp_path)
    assert status == 1 and list(found) == ["machine"]
    assert "pass --device cpu" in found["machine"]["note"]


def transports(folder, monkeypatch, ends, gpus=1, seconds=600):
    """Each check's verdict and the transport that it was given, if the probes end like this."""
    given = {}

    class Job:
        def __init__(self, check, site, seconds, context, variables):
            self.check = check
            given[check.name] = variables.get("MEGATRAIN_SHARED_GPU_BACKEND")

        def poll(self):
            return Outcome(self.check.name, *ends.get(self.check.name, ["passed"]))

    monkeypatch.setattr(session, "Job", Job)
    report = Report(folder, 0, ())
    report.machine = {"gpus": gpus, "capability": [9, 0]}
    later = checks.check("one"), checks.check("data", data=2), checks.check("pipe", pipe=4)
    runner = session.Session("cuda", folder, report, 1)
    probes = checks.probes_for([check for check in later if runner.shares_gpus(check)])
    assert all(map(runner.shares_gpus, probes))
    runner.run([*probes, *later], time.monotonic() + seconds, 8)
    return report.finish(), [given.get(check.name) for check in later]


@pytest.mark.parametrize(
    ("ends", "status", "expected"),
    [
        ({}, 0, [None, "nccl", "nccl"]),
        ({session.SENDS: ["hung"]}, 0, [None, "nccl", "gloo"]),
        ({session.COLLECTIVES: ["failed", "DistBackendError: no"]}, 0, [None, "gloo", "gloo"]),
        ({session.COLLECTIVES: ["failed", "Mismatch: off"]}, 1, [None, "gloo", "gloo"]),
    ],
)
def test_gloo_stands_in_for_what_nccl_cannot_do(tmp_path, monkeypatch, ends, status, expected):
    assert transports(tmp_path, monkeypatch, ends) == (status, expected)


def test_ranks_with_gpus_of_their_own_share_nothing(tmp_path, monkeypatch):
    assert transports(tmp_path, monkeypatch, {}, gpus=2) == (0, [None, None, "nccl"])
    assert transports(tmp_path, monkeypatch, {}, gpus=4) == (0, [None] * 3)


def test_checks_that_get_no_time_fail_the_run(tmp_path, monkeypatch):
    assert transports(tmp_path, monkeypatch, {}, seconds=0) == (1, [None] * 3)
    assert "5 no time" in (tmp_path / "report.md").read_text()


def test_a_result_that_is_not_a_number_never_passes():
    with pytest.raises(Mismatch, match="^b is off by nan"):
        judging.judge({"a": 0.5, "b": float("nan")}, {"a": 1.0, "b": 1.0})


def test_kernels_that_overlap_count_once():
    assert kernel_times.idle_share([(18, 20), (10, 15), (11, 12), (14, 16)]) == 0.2


def test_the_benchmark_counts_the_flops_that_torch_does():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 50}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = models.build_llama(sizes)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        models.llama_loss(model, torch.zeros(1, 64, dtype=torch.long)).backward()
    expected = pytest.approx(counter.get_total_flops(), rel=1e-3)  # Rotary angles are a product.
    assert 64 * benchmark.flops_of_a_token(sizes, 64) == expected
