"""What the chunks of one rank share, and what they need from the other parts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megatrain.ops import TunedPath
from megatrain.parallel.pipeline.anatomy import Anatomy, Unit, run_compiled
from megatrain.parallel.pipeline.layout import Layout


class Residency(Protocol):
    """What data parallelism needs to hear: where a pass through a chunk's blocks has got to."""

    gathers: bool
    turn: int  # Which of the replica's micro-batches is being worked on.

    def forward(self, blocks: range) -> AbstractContextManager[None]: ...

    def backward(self, blocks: range, last: bool) -> AbstractContextManager[None]: ...

    def reach(self, block: int) -> None: ...


@dataclass(frozen=True)
class Stage:
    """`whole` and `local` undo and unwrap a tensor split."""

    anatomy: Anatomy
    layout: Layout
    device: torch.device
    residency: Residency
    tuned: TunedPath
    recompute: str
    recompute_interval: int
    whole: Callable[[Any], Any]
    local: Callable[[Tensor], Tensor]
    compiler: Callable[..., Any] | None = None

    def run_block(self, unit: Unit, args: Any, kwargs: Any) -> Any:
        if self.compiler is None:
            return unit.forward(*args, **kwargs)
        return run_compiled(unit, self.compiler, args, kwargs)
