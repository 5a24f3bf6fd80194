"""What every update rule has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatrain.config.optimizer import OptimizerConfig
from megatrain.optim.backends import Backend
from megatrain.optim.parts import Part
from megatrain.optim.wholes import Wholes


@dataclass(eq=False)
class Rule(ABC):
    config: OptimizerConfig
    wholes: Wholes
    backend: Backend

    @abstractmethod
    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The values kept for each element of master weights of `dtype`. They start at 0."""

    @abstractmethod
    def update(self, parts: Sequence[Part], factor: float) -> None:
        """Update parts of one bucket, whose true gradients are `factor` times those given.

        All ranks of a stage get the same parameters in the same order, empty segments included.
        """
