"""A rank's sign of life, which the launcher's watchdog reads from shared memory."""

import mmap
import os
import struct

FILE_VARIABLE = "MEGATRAIN_HEARTBEAT"
LAYOUT = struct.Struct("qq")  # beats so far; how many waits for other ranks are under way


def _counters() -> memoryview:
    # The variable is taken out, so that a program which the rank starts does not beat for it.
    path = os.environ.pop(FILE_VARIABLE, None)
    if path is None:
        return memoryview(bytearray(LAYOUT.size)).cast("q")
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), LAYOUT.size)).cast("q")


_COUNTERS = _counters()


def beat() -> None:
    """Report progress. It costs one addition, so call it in any loop that may run for long."""
    _COUNTERS[0] += 1


class _Waiting:
    def __enter__(self) -> None:
        _COUNTERS[1] += 1

    def __exit__(self, *exception: object) -> None:
        _COUNTERS[1] -= 1


waiting = _Waiting()
"""`with waiting:` marks a wait for other ranks, so that a stall is not blamed on this one."""
