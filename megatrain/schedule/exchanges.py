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
