"""Add sends and receives to the stages' compute orders, so that no stage can block another.

The orders are played against one clock, and all that is finished in a tick is exchanged at its end.
Every stage thus meets its peers in one global order, which cannot deadlock. A value is sent right
after it is made, and received when it would arrive, which is mostly right before it is used.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from megatrain.schedule.instructions import (
    Backward,
    Compute,
    Exchange,
    Instruction,
    Transfer,
    Value,
    makes,
    needs,
)
from megatrain.schedule.simulator import ScheduleError


def add_exchanges(
    orders: Sequence[Sequence[Compute]], chunk_stages: Sequence[int]
) -> list[list[Instruction]]:
    chunks = len(chunk_stages)
    todo = {stage: _ticks(order) for stage, order in enumerate(orders) if order}
    programs: list[list[Instruction]] = [[] for _ in orders]
    made: set[Value | None] = {None}
    while todo:
        ready = [stage for stage, ticks in todo.items() if needs(ticks[0][0], chunks) in made]
        if not ready:
            raise ScheduleError(f"stages wait for each other at {[t[0][0] for t in todo.values()]}")
        sends: dict[int, tuple[Transfer, ...]] = defaultdict(tuple)
        receives: dict[int, tuple[Transfer, ...]] = defaultdict(tuple)
        for stage in ready:
            step, starts, ends = todo[stage].popleft()
            if starts:
                programs[stage].append(step)
            value = makes(step, chunks) if ends else None
            made.add(value)
            if value and (peer := chunk_stages[value.chunk]) != stage:
                sends[stage] += (Transfer(*value, peer),)
                receives[peer] += (Transfer(*value, stage),)
        for stage in {*sends, *receives}:
            programs[stage].append(Exchange(sends[stage], receives[stage]))
        todo = {stage: ticks for stage, ticks in todo.items() if ticks}
    return programs


def _ticks(order: Sequence[Compute]) -> deque[tuple[Compute, bool, bool]]:
    """Each tick's step, whether it starts, and whether it ends. A whole backward takes two."""
    ticks: deque[tuple[Compute, bool, bool]] = deque()
    for step in order:
        whole = isinstance(step, Backward) and not step.defer
        ticks += [(step, True, False), (step, False, True)] if whole else [(step, True, True)]
    return ticks


def postpone_receives(program: Sequence[Instruction], chunks: int) -> list[Instruction]:
    """Move each receive to right before its use. Safe only where a send does not block.

    Real steps never take whole ticks, so a stage that waits for a value early is often idle.
    """
    postponed: list[Instruction] = []
    owed: dict[int, deque[Transfer]] = defaultdict(deque)
    source: dict[Value | None, int] = {}
    for step in program:
        if isinstance(step, Exchange):
            if step.sends:
                postponed.append(Exchange(step.sends))
            for transfer in step.receives:
                owed[transfer.peer].append(transfer)
                source[transfer.value] = transfer.peer
            continue
        needed = needs(step, chunks)
        while needed in source:  # Messages have no tags: what its peer sent earlier comes first.
            transfer = owed[source[needed]].popleft()
            del source[transfer.value]
            postponed.append(Exchange(receives=(transfer,)))
        postponed.append(step)
    return postponed
