import itertools
import random

import pytest

from megatrain.schedule import balance


def fullest(sizes, costs, placement, before, after):
    loads = [0.0] * (max(placement) + 1)
    blocks = iter(costs)
    for size, stage in zip(sizes, placement, strict=True):
        loads[stage] += sum(itertools.islice(blocks, size))
    loads[placement[0]] += before
    loads[placement[-1]] += after
    return max(loads)


@pytest.mark.parametrize(
    ("blocks", "placement", "before", "after", "expected"),
    [
        (5, (0, 1), 0, 0, (3, 2)),
        (7, (0, 1, 2), 0, 0, (3, 2, 2)),
        (7, (0, 1, 2, 3), 0, 0, (2, 2, 2, 1)),
        (2, (0, 1, 2), 0, 0, (1, 1, 0)),
        (0, (0, 1), 1, 1, (0, 0)),
        (3, (0,), 1, 1, (3,)),
        (12, (0, 1, 2, 3), 4, 0, (0, 4, 4, 4)),
        (8, (0, 1, 1, 0), 0.1, 0.1, (2, 2, 2, 2)),
    ],
)
def test_equal_blocks(blocks, placement, before, after, expected):
    assert balance([1.0] * blocks, placement, before, after) == expected


def test_a_stage_with_both_ends_of_the_model_gets_fewer_blocks():
    sizes = balance([1.0] * 8, (0, 1, 1, 0), before=1, after=3)
    assert (sizes[0] + sizes[3], sizes[1] + sizes[2]) == (2, 6)


def test_no_split_has_a_lighter_fullest_stage():
    draw = random.Random(0)
    for _ in range(100):
        costs = [draw.uniform(0, 5) for _ in range(draw.randint(1, 7))]
        case = costs, range(draw.randint(1, 4)), draw.uniform(0, 6), draw.uniform(0, 6)
        splits = itertools.product(range(len(costs) + 1), repeat=len(case[1]))
        best = min(fullest(sizes, *case) for sizes in splits if sum(sizes) == len(costs))
        assert sum(balance(*case)) == len(costs)
        assert fullest(balance(*case), *case) == pytest.approx(best)
