"""`metrics.jsonl`: one JSON object a step."""

import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"
PREVIOUS_FILE = "metrics.previous.jsonl"

Record = dict[str, Any]

log = logging.getLogger("megatrain")


class MetricsFile:
    """Goes on after step `after`, dropping the steps that the run will repeat (None: drop none)."""

    def __init__(self, folder: Path, after: int | None) -> None:
        self.path = folder / METRICS_FILE
        self.last: Record = {"step": 0} if self.path.exists() else {}
        self._last_start = self._end = 0
        self._failing = False
        if after == 0 and self.path.exists() and self.path.stat().st_size:
            self.path.replace(folder / PREVIOUS_FILE)
        self._take_up(after)

    def write(self, record: Record) -> None:
        """Add a step's record, or add to it if it is the last in the file."""
        record = (self.last if self.last.get("step") == record["step"] else {}) | record
        # JSON has no NaN or infinity, and many readers refuse Python's spelling of them.
        finite = {key: None if _not_finite(value) else value for key, value in record.items()}
        line = json.dumps(finite).encode() + b"\n"
        try:
            if self._was_disturbed():
                self.last, self._last_start, self._end = {}, 0, 0
                self._take_up(record["step"])
            start = self._last_start if self.last.get("step") == record["step"] else self._end
            with self.path.open("ab") as file:
                file.truncate(start)
                file.write(line)
        except OSError as error:  # a full disk must not cost the work since the last checkpoint
            if not self._failing:
                log.error("Cannot write %s: %s. Training goes on.", self.path, error.strerror)
            self._failing = True
        else:
            self.last, self._last_start, self._end = record, start, start + len(line)
            self._failing = False

    def _take_up(self, after: int | None) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        for record, start, end in _scan(self.path):
            if after is not None and record["step"] > after:
                break
            self.last, self._last_start, self._end = record, start, end
        os.truncate(self.path, self._end)
        self._inode = self.path.stat().st_ino

    def _was_disturbed(self) -> bool:
        """Whether someone has moved, replaced or emptied the file since the last write."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return True
        return found.st_ino != self._inode or found.st_size < self._end


def evaluation_of(record: Record) -> dict[str, float]:
    return {name[len("eval_") :]: record[name] for name in record if name.startswith("eval_")}


def read_records(path: Path) -> Iterator[Record]:
    return (record for record, _, _ in _scan(path))


def _scan(path: Path) -> Iterator[tuple[Record, int, int]]:
    """Each record with the bytes that it spans. A line that a kill cut short is no record."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            start, end = end, end + len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            has_step = isinstance(record, dict) and isinstance(record.get("step"), int)
            if has_step and line.endswith(b"\n"):
                yield record, start, end


def _not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
