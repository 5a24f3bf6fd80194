"""The report, as text and as JSON. It is written anew after each check."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from gpu_check.check import Figures, Outcome

_COLUMNS = ("run", "tokens/s", "step, s", "TFLOP/s", "MFU", "of matmul", "peak GiB", "idle", "loss")


class Report:
    """Checks that are named in `optional` may run out of time."""

    def __init__(self, folder: Path, start: float, optional: Collection[str]) -> None:
        self.machine: Figures = {}
        self.outcomes: list[Outcome] = []
        self._folder, self._start, self._optional = folder, start, optional
        self._is_finished = False
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, outcome: Outcome) -> None:
        if outcome.verdict == "no time" and outcome.name in self._optional:
            outcome.verdict, outcome.note = "skipped", "no time was left"
        self.outcomes.append(outcome)
        line = f"{outcome.verdict:9} {outcome.seconds:4.0f} s  {outcome.name}: {outcome.note}"
        print(line[:200], flush=True)
        self._write()

    def finish(self) -> int:
        """Gives the exit status."""
        self._is_finished = True
        self._write()
        bad = [f"{each.verdict}: {each.name}" for each in self.outcomes if each.is_bad]
        place = f"The report is {self._folder / 'report.md'}."
        print("\n".join(["", *self._speeds(), *bad, self._summary(), place]), flush=True)
        return int(bool(bad))

    def _write(self) -> None:
        outcomes = [dataclasses.asdict(outcome) for outcome in self.outcomes]
        whole = {"finished": self._is_finished, "machine": self.machine, "checks": outcomes}
        for name, text in ("report.md", self._text()), ("report.json", json.dumps(whole, indent=1)):
            aside = self._folder / f"{name}.part"
            aside.write_text(text + "\n", encoding="utf-8")
            aside.replace(self._folder / name)

    def _summary(self) -> str:
        counts = Counter(outcome.verdict for outcome in self.outcomes)
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        state = "Finished" if self._is_finished else "Unfinished"
        return f"{state} after {time.monotonic() - self._start:.0f} s: {verdicts or 'nothing yet'}."

    def _text(self) -> str:
        lines = ["# GPU check", "", self._summary(), "", "## Machine", ""]
        lines += _table(("of", "found"), self.machine.items())
        rows = [(o.name, o.verdict, f"{o.seconds:.1f}", o.note) for o in self.outcomes]
        lines += ["## Checks", "", *_table(("check", "verdict", "seconds", "note"), rows)]
        if speeds := self._speeds():
            lines += ["## Benchmark", "", *speeds]
        for outcome in self.outcomes:
            if kernels := outcome.figures.get("kernels"):
                rows = [(f"{k['ms']:.2f}", f"{k['calls']:g}", k["name"][:160]) for k in kernels]
                lines += [
                    f"### {outcome.name}",
                    "",
                    *_table(("ms a step", "calls", "kernel"), rows),
                ]
        for outcome in (each for each in self.outcomes if each.detail):
            lines += [f"## {outcome.name}: {outcome.verdict}", "", "```", outcome.detail, "```", ""]
        return "\n".join(lines)

    def _speeds(self) -> list[str]:
        timed = [each for each in self.outcomes if "tokens_per_second" in each.figures]
        return _table(_COLUMNS, map(self._speed, timed)) if timed else []

    def _speed(self, outcome: Outcome) -> Sequence[str]:
        found, peak = outcome.figures, self.machine.get("peak TFLOP/s")
        return (
            outcome.name.removeprefix("benchmark/"),
            f"{found['tokens_per_second']:,.0f}",
            f"{min(found['step_seconds']):.3f} to {max(found['step_seconds']):.3f}",
            f"{found['tflops']:.3g}",
            f"{found['tflops'] / peak:.1%}" if peak else "",
            f"{found['tflops'] / self.machine['matmul TFLOP/s']:.1%}",
            f"{found['peak_gib']:.1f}",
            f"{found['idle']:.1%}" if "idle" in found else "",
            f"{found['losses'][-1]:.3f}",
        )


def _table(titles: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"

    return [line(titles), "|---" * len(titles) + "|", *map(line, rows), ""]
