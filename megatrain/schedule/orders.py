"""Each schedule's order of compute on one stage. Communication is added later.

Every function takes the stage's chunks, its index, and the numbers of stages and micro-batches.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from megatrain.schedule.instructions import Backward, Compute, Forward, WeightGradient


def gpipe(chunks: Sequence[int], stage: int, stages: int, micro_batches: int) -> list[Compute]:
    """All forward passes, then all backward passes."""
    return _alternate(chunks, [range(micro_batches)], ahead=micro_batches)


def one_f_one_b(
    chunks: Sequence[int], stage: int, stages: int, micro_batches: int
) -> list[Compute]:
    """Fill the later stages, then take turns (PipeDream-Flush)."""
    return _alternate(chunks, [range(micro_batches)], ahead=stages - 1 - stage)


def interleaved(
    chunks: Sequence[int], stage: int, stages: int, micro_batches: int
) -> list[Compute]:
    """Megatron's schedule: micro-batches circle the stages in rounds, once for each chunk.

    A round smaller than the pipeline would leave it idle, so a remainder is spread over the rounds.
    """
    count = max(1, micro_batches // stages)
    edges = [-(-index * micro_batches // count) for index in range(count + 1)]
    rounds = [range(start, stop) for start, stop in pairwise(edges)]
    ahead = (len(chunks) - 1) * len(rounds[0]) + 2 * (stages - 1 - stage)
    return _alternate(chunks, rounds, ahead)


def zero_bubble(
    chunks: Sequence[int], stage: int, stages: int, micro_batches: int
) -> list[Compute]:
    """ZB-H1: as 1F1B, with weight gradients lagging by as much as the stage has memory to spare."""
    order: list[Compute] = []
    for step in one_f_one_b(chunks, stage, stages, micro_batches):
        if isinstance(step, Backward):
            order.append(Backward(step.chunk, step.micro_batch, defer=True))
            if step.micro_batch >= stage:
                order.append(WeightGradient(step.chunk, step.micro_batch - stage))
        else:
            order.append(step)
    left = range(max(0, micro_batches - stage), micro_batches)
    return order + [WeightGradient(chunks[0], index) for index in left]


def zero_bubble_v(
    chunks: Sequence[int], stage: int, stages: int, micro_batches: int
) -> list[Compute]:
    """ZB-V: the model runs down the stages and back up, so that each holds two chunks.

    Letters are forward, backward and weight gradient; capitals are the chunk on the way down. Each
    letter stands for its next micro-batch, and is dropped when there is none left.
    """
    below = stages - stage
    warm_up = "F" * (2 * below - 1) + "fF" * stage + "fbw" * below
    steady = "FBWfbw" * (max(micro_batches, 2 * stages - 1) - stages)
    cool_down = "Bb" * stage + "BW" * below + "wW" * stage
    order: list[Compute] = []
    taken: Counter[str] = Counter()
    for letter in warm_up + steady + cool_down:
        chunk, index = chunks[letter.islower()], taken[letter]
        taken[letter] += 1
        if index >= micro_batches:
            continue
        if letter in "Bb":
            order.append(Backward(chunk, index, defer=True))
        else:
            order.append((Forward if letter in "Ff" else WeightGradient)(chunk, index))
    return order


def _alternate(chunks: Sequence[int], rounds: Sequence[range], ahead: int) -> list[Compute]:
    """`ahead` forward passes, then one forward and one backward in turns, then the rest."""
    forwards = [Forward(chunk, i) for batch in rounds for chunk in chunks for i in batch]
    backwards = [Backward(chunk, i) for batch in rounds for chunk in chunks[::-1] for i in batch]
    order: list[Compute] = [*forwards[:ahead]]
    for index, backward in enumerate(backwards):
        order += [*forwards[ahead + index : ahead + index + 1], backward]
    return order
