"""Selective recompute: a block's second run gets its costly results from the first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from megatrain.ops import saving


class Results:
    """Those of one block on one micro-batch, in the order of their calls."""

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, int]] = []
        self.runs = 0
        self.receiver: Any = None

    def of(self, compute: Callable[..., Tensor], *args: Any) -> Tensor:
        """For the forward pass of an autograd function."""
        if self.runs == 1:
            result = compute(*args)
            self._kept.append((result.detach(), result._version))
            return result
        if self._kept:
            result, version = self._kept.pop(0)
            if result._version == version:  # Else the model has changed it in place.
                return result
        return compute(*args)

    def with_graph(self, compute: Callable[[], Tensor]) -> Tensor:
        """For an operation of torch's, which then keeps what its own backward pass needs."""
        if self.runs > 1 and self._kept:
            result, version = self._kept.pop(0)
            if result._version == version:
                return result
        with saving.unseen():
            result = compute()
        if self.runs == 1:
            # The second run must save what the first did, so the same tensors must need gradients.
            self._kept.append(
                (result.detach().requires_grad_(result.requires_grad), result._version)
            )
        return result


results: Results | None = None


def in_use() -> Results | None:
    """None within a checkpoint of the block's own, whose second run would not come through here."""
    return results if results is not None and results.receiver is saving.receiver() else None


def result(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    return compute(*args) if (these := in_use()) is None else these.of(compute, *args)


@contextmanager
def using(these: Results | None) -> Iterator[None]:
    """Around one run of a block."""
    global results
    before, results = results, these
    if these is not None:
        these.runs, these.receiver = these.runs + 1, saving.receiver()
    try:
        yield
    finally:
        results = before
