"""The private files through which an agent and one of its ranks talk."""

import signal
from pathlib import Path

STACK_SIGNAL = signal.SIGUSR2


class RankFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.setup = folder / "setup.json"  # what to run, and on which cores
        self.heartbeat = folder / "heartbeat"
        self.stack = folder / "stack.txt"  # the rank's answer to STACK_SIGNAL
        self.error = folder / "error.txt"  # what it raised
