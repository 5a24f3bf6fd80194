"""The launcher's terminal: the ranks' text and its own, without cutting into each other."""

import os
import select
import signal
from contextlib import suppress
from types import FrameType
from typing import Any

STDOUT, STDERR = 1, 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Console:
    def __init__(self) -> None:
        self.merged = os.path.sameopenfile(STDOUT, STDERR)
        self._unfinished: dict[int, tuple[object, bool]] = {}  # who left a line open; is it a bar

    def terminal_size(self) -> tuple[int, int] | None:
        """Rows and columns of the terminal on standard error, if that is one."""
        if not os.isatty(STDERR):
            return None
        size = os.get_terminal_size(STDERR)
        return size.lines or 24, size.columns or 80

    def say(self, text: str) -> None:
        self.write("launcher", STDERR, f"megatrain: {text}\n".encode(errors="backslashreplace"))

    def write(self, author: object, stream: int, data: bytes) -> None:
        stream = STDERR if self.merged else stream
        owner, is_bar = self._unfinished.pop(stream, (author, False))
        if owner != author:
            # A progress bar is wiped, and draws itself again below.
            data = (b"\r\x1b[K" if is_bar and os.isatty(stream) else b"\n") + data
        if last_line := data.rpartition(b"\n")[2]:
            self._unfinished[stream] = (author, b"\r" in last_line)
        with suppress(OSError):  # a closed pipe or terminal is no reason to lose the run
            while data:
                select.select([], [stream], [])
                data = data[os.write(stream, data) :]


class Signals:
    """Collects requests to stop, for the launcher's loops to act on."""

    def __init__(self, *, suspendable: bool) -> None:
        self.received: list[int] = []
        self._suspendable = suspendable
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._before[number] = signal.signal(number, self._note)
        if not self._suspendable:  # to other hosts, Ctrl-Z would look like the launcher's death
            self._before[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, lambda *_: None)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.append(signal.SIGTERM if number == signal.SIGHUP else number)
