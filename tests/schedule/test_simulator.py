import pytest

from megatrain.schedule import (
    Backward,
    ChunkCost,
    Exchange,
    Forward,
    ScheduleError,
    Transfer,
    programs,
    simulate,
)

COSTS = [ChunkCost()] * 2


def test_a_crossing_send_and_receive_hang_unless_batched():
    def apart(step):
        if isinstance(step, Exchange):
            return [Exchange(sends=step.sends), Exchange(receives=step.receives)]
        return [step]

    unbatched = [[s for step in steps for s in apart(step)] for steps in programs("1f1b", 2, 4, 1)]
    assert simulate(unbatched, COSTS, blocking=False).time == 15
    with pytest.raises(ScheduleError, match=r"deadlock: stage 0 in sends .*stage 1 in sends"):
        simulate(unbatched, COSTS)


def test_messages_have_no_tags():
    sends = tuple(Transfer(False, index, 1, peer=1) for index in (0, 1))
    receives = tuple(Transfer(False, index, 1, peer=0) for index in (1, 0))
    first = [Forward(0, 0), Forward(0, 1), Exchange(sends=sends)]
    with pytest.raises(ScheduleError, match="is matched with"):
        simulate([first, [Exchange(receives=receives)]], COSTS)


@pytest.mark.parametrize("step", [Forward(1, 0), Backward(1, 0)])
def test_a_step_needs_its_input(step):
    with pytest.raises(ScheduleError, match="lacks"):
        simulate([[Forward(0, 0)], [step]], COSTS)


def test_time_and_memory_follow_the_costs():
    costs = [ChunkCost(1, 2, 3, memory=10), ChunkCost(4, 5, 6, memory=7)]
    result = simulate(programs("gpipe", 2, 1, 1), costs, latency=0.5)
    assert result.time == 21 + 2 * 0.5
    assert result.peak_memory == (10, 7)
