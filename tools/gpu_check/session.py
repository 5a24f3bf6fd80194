"""Runs checks in their order, several at a time, until a deadline."""

import importlib.util
import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check import machine
from gpu_check.check import Check, Outcome, Site
from gpu_check.configs import accepts
from gpu_check.job import Job
from gpu_check.report import Report

COLLECTIVES, SENDS = "shared-gpu/collectives", "shared-gpu/sends"
_BACKEND_VARIABLE = "MEGATRAIN_SHARED_GPU_BACKEND"
_FEWEST_SECONDS = 5


class Session:
    """`patience` multiplies the deadline of each check."""

    def __init__(self, device: str, folder: Path, report: Report, patience: float) -> None:
        self._device, self._folder, self._report = device, folder, report
        self._patience = patience
        self._context = multiprocessing.get_context("fork")

    def survey(self, end: float) -> bool:
        """Learn what the machine has. False if its device does not work."""
        for method in ("fork", "spawn"):  # If an import has touched CUDA, a fork cannot use it.
            self._context = multiprocessing.get_context(method)
            job = self._start(Check("machine", machine.describe), end)
            try:
                while not (outcome := job.poll()):
                    time.sleep(0.02)
            finally:
                job.kill()
            if outcome.verdict == "passed":
                self._report.machine = outcome.figures | {"processes start by": method}
                return True
        self._report.add(outcome)
        return False

    def run(self, checks: Sequence[Check], end: float, slots: int) -> None:
        """At most `slots` ranks run at once, or one check that has more."""
        waiting, running = [], list[Job]()
        for check in checks:
            if reason := self._reason_to_skip(check):
                self._report.add(Outcome(check.name, "skipped", reason))
            else:
                waiting.append(check)
        try:
            while waiting or running:
                for job in list(running):
                    if outcome := job.poll():
                        running.remove(job)
                        self._record(outcome, is_late=time.monotonic() >= end)
                if time.monotonic() > end - _FEWEST_SECONDS:
                    while waiting:
                        self._report.add(Outcome(waiting.pop(0).name, "no time", "not started"))
                unknown = {each.name for each in (*waiting, *(job.check for job in running))}
                ready = [each for each in waiting if unknown.isdisjoint(self._probes_of(each))]
                busy = sum(job.check.ranks for job in running)
                if ready and (not running or busy + ready[0].ranks <= slots):
                    waiting.remove(ready[0])
                    running.append(self._start(ready[0], end))
                else:
                    time.sleep(0.02)
        finally:
            for job in running:
                job.kill()

    def shares_gpus(self, check: Check) -> bool:
        gpus = self._report.machine.get("gpus", 1)
        return self._device == "cuda" and check.gpus <= gpus < check.ranks

    def _probes_of(self, check: Check) -> list[str]:
        """The checks that must pass for this one to use NCCL."""
        if not self.shares_gpus(check) or check.name in (COLLECTIVES, SENDS):
            return []
        return [COLLECTIVES, SENDS] if check.sends else [COLLECTIVES]

    def _start(self, check: Check, end: float) -> Job:
        site = Site(self._device, self.shares_gpus(check), Path(tempfile.mkdtemp(dir=self._folder)))
        variables = {"XDG_CACHE_HOME": str(self._folder / "cache")}
        if site.shares_gpus:
            passed = {each.name for each in self._report.outcomes if each.verdict == "passed"}
            backend = "nccl" if passed.issuperset(self._probes_of(check)) else "gloo"
            variables[_BACKEND_VARIABLE] = backend
        seconds = min(check.seconds * self._patience, end - time.monotonic())
        return Job(check, site, max(seconds, 1), self._context, variables)

    def _record(self, outcome: Outcome, is_late: bool) -> None:
        if outcome.verdict == "hung" and is_late:
            outcome.verdict, outcome.note = "no time", "stopped at the run's deadline"
        # NVIDIA does not support NCCL on a shared GPU, so only a wrong result is a failure.
        is_wrong = outcome.note.startswith("Mismatch")
        if outcome.name in (COLLECTIVES, SENDS) and outcome.is_bad and not is_wrong:
            outcome.verdict, outcome.note = "fell back", f"gloo stands in for NCCL: {outcome.note}"
        self._report.add(outcome)

    def _reason_to_skip(self, check: Check) -> str | None:
        found = self._report.machine
        for package in check.packages:
            if importlib.util.find_spec(package) is None:
                return f"needs the package {package}"
        for feature in check.features:
            if not accepts(feature):
                return f"the config does not accept {feature}"
        if check.gpus > found["gpus"]:
            return f"needs {check.gpus} GPUs"
        if self._device == "cuda" and tuple(found["capability"]) < check.capability:
            return "needs compute capability {}.{}".format(*check.capability)
        return None
