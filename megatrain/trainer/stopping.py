"""Requests to stop, which take effect when the step under way is done."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOPPED_STATUS = 75
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_TIME_LIMIT = signal.NSIG  # a number that no signal has
# One Ctrl-C can arrive twice, from the terminal and from a launcher.
_ECHO_SECONDS = 1.0


class Stopping:
    def __init__(self, max_seconds: float | None, speaks: bool) -> None:
        self._speaks = speaks
        self._deadline = time.monotonic() + (max_seconds or math.inf)
        self._signal = 0
        self._interrupted_at: float | None = None

    @property
    def request(self) -> int:
        """0 for none. Any other number says why this rank wants to stop, and is positive."""
        if not self._signal and time.monotonic() >= self._deadline:
            return _TIME_LIMIT
        return self._signal

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        allowed = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in _SIGNALS if allowed}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            if self._speaks:
                with suppress(OSError):  # not logged: the handler may have interrupted the logger
                    os.write(2, b"\nStopping after this step. Another Ctrl-C stops at once.\n")
        elif time.monotonic() > self._interrupted_at + _ECHO_SECONDS:
            raise KeyboardInterrupt


def describe(request: int) -> str:
    return "trainer.max_seconds" if request == _TIME_LIMIT else signal.Signals(request).name


def shield_worker(worker: int) -> None:
    """Let a loader's worker outlive a signal to the whole job: its rank has a step to finish."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_when_the_rank_says, daemon=True).start()


def _end_when_the_rank_says() -> None:
    parent = os.getppid()
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)
