"""One check in processes of its own, so that a crash or a hang spoils no other."""

import faulthandler
import gc
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gpu_check.check import Check, Figures, Outcome, Site, Skip

# A rank that fails drops its connections, and may not be the first to say why.
_SECONDS_FOR_OTHER_ERRORS = 1.0
_SECONDS_FOR_STACKS = 0.5
_LINES_AT_EACH_END = 80


class Job:
    def __init__(
        self, check: Check, site: Site, seconds: float, context: Any, variables: Mapping[str, str]
    ) -> None:
        self.check, self._folder, self._seconds = check, site.folder, seconds
        self._start = time.monotonic()
        self._failed_at: float | None = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), **variables}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(check.ranks))
        shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        self._processes = [
            context.Process(target=_rank, args=(check.run, site, rank, shared, seconds))
            for rank in range(check.ranks)
        ]
        for process in self._processes:
            process.start()

    def poll(self) -> Outcome | None:
        """None while it runs. Once there is an outcome, its processes are gone."""
        now = time.monotonic()
        ends = [self._end_of(rank) for rank in range(self.check.ranks)]
        errors = [end for end in ends if end and end["verdict"] == "failed"]
        if errors:
            self._failed_at = self._failed_at or now
            if not all(ends) and now < self._failed_at + _SECONDS_FOR_OTHER_ERRORS:
                return None
            end = min(errors, key=lambda each: ("gloo/transport" in each["note"], each["time"]))
        elif all(ends):
            end = ends[0]
        elif now > self._start + self._seconds:
            self._dump_stacks()
            end = {"verdict": "hung", "note": f"no end within {self._seconds:.0f} s"}
        else:
            return None
        self.kill()
        assert end is not None
        detail = self._logs() if end["verdict"] in ("failed", "hung") else ""
        seconds, figures = now - self._start, end.get("figures", {})
        return Outcome(self.check.name, end["verdict"], end["note"], seconds, figures, detail)

    def kill(self) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its loaders and compilers too.
            process.kill()
        for process in self._processes:
            process.join(5)

    def _end_of(self, rank: int) -> dict[str, Any] | None:
        code, path = self._processes[rank].exitcode, self._folder / f"rank{rank}.json"
        if path.exists():
            return json.loads(path.read_bytes())
        if code is None:
            return None
        return {"verdict": "failed", "note": f"rank {rank} died with status {code}", "time": 0}

    def _dump_stacks(self) -> None:
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        time.sleep(_SECONDS_FOR_STACKS)

    def _logs(self) -> str:
        parts = []
        for path in sorted(self._folder.glob("rank*.log")):
            parts += [
                f"--- {path.stem}",
                *_both_ends(path),
                *_both_ends(path.with_suffix(".stack")),
            ]
        return "\n".join(parts)


def _both_ends(path: Path) -> list[str]:
    lines, kept = path.read_text(errors="replace").splitlines(), _LINES_AT_EACH_END
    if len(lines) > 2 * kept:
        lines[kept:-kept] = [f"... {len(lines) - 2 * kept} lines left out ..."]
    return lines


def _rank(
    run: Callable[[Site], Figures], site: Site, rank: int, shared: dict[str, str], seconds: float
) -> None:
    os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(int(seconds) + 30)  # It ends even if its parent was killed.
    gc.freeze()  # A collection would copy every page that it shares with its parent.
    files = site.folder / f"rank{rank}"
    stack = files.with_suffix(".stack").open("a")
    log = os.open(files.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(2 if site.on_gpu else 1)
    try:
        figures = run(site)
        end = {"verdict": "passed", "note": figures.pop("note", ""), "figures": figures}
    except Skip as reason:
        end = {"verdict": "skipped", "note": str(reason)}
    except BaseException as error:
        traceback.print_exc(file=stack)
        first_line = str(error).strip().partition("\n")[0]
        end = {"verdict": "failed", "note": f"{type(error).__name__}: {first_line}"}
    for stream in (stack, sys.stdout, sys.stderr):
        stream.flush()
    files.with_suffix(".part").write_text(json.dumps(end | {"time": time.time()}))
    files.with_suffix(".part").rename(files.with_suffix(".json"))
    while True:  # Others may still be reading what this rank sent.
        signal.pause()
