"""Cut a model's blocks into chunks of even cost."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

_Cost = Callable[[int, int, int], float]  # Of (chunk, first block, one past its last block).


def balance(
    block_costs: Sequence[float],
    chunk_stages: Sequence[int],
    before: float = 0.0,
    after: float = 0.0,
) -> tuple[int, ...]:
    """How many blocks each chunk gets, so that the fullest stage has the least to do.

    `before` and `after` cost the first and the last chunk extra. The answer is the best possible
    with one chunk a stage; with more, no move of one block between two chunks improves it.
    """
    chunks, stages = len(chunk_stages), max(chunk_stages) + 1
    # Whole numbers, so that rounding cannot tell equal splits apart.
    unit = (sum(block_costs) + before + after) / 2**40 or 1.0
    totals = [0, *accumulate(max(1, round(cost / unit)) for cost in block_costs)]
    extra = [0] * chunks
    extra[0] += round(before / unit)
    extra[-1] += round(after / unit)

    def cost(chunk: int, start: int, stop: int) -> float:
        return totals[stop] - totals[start] + extra[chunk]

    def unevenness(edges: list[int]) -> tuple[list[float], list[float]]:
        by_chunk = [cost(chunk, *span) for chunk, span in enumerate(pairwise(edges))]
        by_stage = [0.0] * stages
        for stage, load in zip(chunk_stages, by_chunk, strict=True):
            by_stage[stage] += load
        return sorted(by_stage, reverse=True), sorted(by_chunk, reverse=True)

    # With several chunks a stage, the early ones keep their activations longest: keep those small.
    edges = _even_chunks(len(block_costs), chunks, cost, spare_first=chunks == stages)
    while (best := min([edges, *_moves(edges)], key=unevenness)) is not edges:
        edges = best
    return tuple(stop - start for start, stop in pairwise(edges))


def deal(per_stage: Sequence[int], chunk_stages: Sequence[int]) -> tuple[int, ...]:
    """Share each stage's blocks evenly among its chunks."""
    sizes, chunks, seen = [], Counter(chunk_stages), Counter[int]()
    for stage in chunk_stages:
        share, extra = divmod(per_stage[stage], chunks[stage])
        sizes.append(share + (seen[stage] < extra))
        seen[stage] += 1
    return tuple(sizes)


def _even_chunks(blocks: int, chunks: int, cost: _Cost, spare_first: bool) -> list[int]:
    """The edges that make the fullest chunk smallest; of equals, those with the least spread."""
    best = [(cost(0, 0, stop), cost(0, 0, stop) ** 2, [0, stop]) for stop in range(blocks + 1)]
    for chunk in range(1, chunks):
        earlier, best = best, []
        for stop in range(blocks + 1):
            options = []
            for start, (most, squares, _) in enumerate(earlier[: stop + 1]):
                load = cost(chunk, start, stop)
                options.append(
                    (max(most, load), squares + load**2, -start if spare_first else start)
                )
            most, squares, start = min(options)
            best.append((most, squares, [*earlier[abs(start)][2], stop]))
    return best[-1][2]


def _moves(edges: list[int]) -> list[list[int]]:
    """Every split in which one chunk has a block more and another a block less."""
    moved = []
    for first in range(1, len(edges) - 1):
        for stop in range(first + 1, len(edges)):
            for shift in (-1, 1):
                new = edges[:first] + [edge + shift for edge in edges[first:stop]] + edges[stop:]
                if new[first - 1] <= new[first] and new[stop - 1] <= new[stop]:
                    moved.append(new)
    return moved
