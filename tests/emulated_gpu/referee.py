"""Holds the operations of all ranks against NCCL's rules of order.

Every rank appends what it starts and waits for to one file, and replays the others' lines. So the
second rank to start an operation sees at once if it does not match, and a deadlock is worked out,
not guessed from a time-out.
"""

import fcntl
import json
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass


class NcclRuleBroken(RuntimeError):
    pass


@dataclass
class _Started:
    """`parts` pairs each peer with a key, which that peer's side of the same traffic has too."""

    description: str
    parts: list


class Referee:
    def __init__(self, path, rank, world_size):
        self._path, self._rank, self._world_size = path, rank, world_size
        self._read_bytes = 0
        self._queues = defaultdict(list)  # by (rank, group), in the order of their start
        self._counts = Counter()
        self._first_sides = {}
        self._awaited = {}  # by rank: (group, place in the queue), or None once it has ended

    def start(self, group, description, parts):
        """`parts` lists (peer, channel, form). Both ends of a channel must give the same forms."""
        self._add("start", group, description, parts)

    def wait(self, group, place):
        self._add("wait", group, place)

    def end(self):
        self._add("end")

    def is_deadlocked(self):
        with self._caught_up():
            heads = self._heads()
        free = [
            rank
            for rank, awaited in self._awaited.items()
            if awaited and awaited[1] < heads[rank, awaited[0]]
        ]
        return len(self._awaited) == self._world_size and not free

    def state(self):
        """What each rank waits for, and the operation at which each of its groups is stuck."""
        heads, lines = self._heads(), []
        for rank in range(self._world_size):
            awaited = self._awaited.get(rank, ())
            if awaited and awaited[1] >= heads[rank, awaited[0]]:
                operation = self._queues[rank, awaited[0]][awaited[1]]
                lines.append(f"Rank {rank} waits for {operation.description}.")
            else:
                doing = "has ended" if awaited is None else "is busy on the host"
                lines.append(f"Rank {rank} {doing}.")
            for (owner, group), queue in self._queues.items():
                head = heads[owner, group]
                if owner == rank and head < len(queue) and (group, head) != awaited:
                    lines.append(f"  It is stuck behind {queue[head].description}.")
        return "\n".join(lines)

    def _add(self, *entry):
        with self._caught_up() as file:
            line = json.dumps([self._rank, *entry]).encode() + b"\n"
            self._apply(*json.loads(line))
            self._read_bytes += file.write(line)

    @contextmanager
    def _caught_up(self):
        with open(self._path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._read_bytes)
            for line in file.readlines():
                self._apply(*json.loads(line))
                self._read_bytes += len(line)
            yield file

    def _apply(self, rank, kind, *details):
        if kind != "start":
            self._awaited[rank] = details if kind == "wait" else None
            return
        group, description, parts = details
        started = _Started(description, [])
        for peer, channel, form in parts:
            key = (channel, min(rank, peer), max(rank, peer), self._counts[rank, peer, channel])
            self._counts[rank, peer, channel] += 1
            other_form, other = self._first_sides.setdefault(key, (form, description))
            if other_form != form:
                raise NcclRuleBroken(
                    f"The ranks are out of order: rank {rank} starts {description}, where rank "
                    f"{peer} started {other}."
                )
            started.parts.append((peer, key))
        self._queues[rank, group].append(started)

    def _heads(self):
        """How many operations of each queue can finish, if no rank starts another."""
        heads, running, moved = Counter(), set(), True
        while moved:
            before = len(running), heads.total()
            for (rank, group), queue in self._queues.items():
                for operation in queue[heads[rank, group] :]:
                    running.update((rank, key) for _, key in operation.parts)
                    if not running.issuperset(operation.parts):
                        break
                    heads[rank, group] += 1
            moved = before != (len(running), heads.total())
        return heads
