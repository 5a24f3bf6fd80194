"""The instruction set, and the data that each instruction needs and makes."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Forward:
    chunk: int
    micro_batch: int


@dataclass(frozen=True, slots=True)
class Backward:
    """With `defer`, this leaves the linear layers' weight gradients to a later WeightGradient."""

    chunk: int
    micro_batch: int
    defer: bool = False


@dataclass(frozen=True, slots=True)
class WeightGradient:
    chunk: int
    micro_batch: int


class Value(NamedTuple):
    """What `chunk` takes in for one micro-batch: activations, or their gradient."""

    gradient: bool
    micro_batch: int
    chunk: int

    def __str__(self) -> str:
        return (
            f"{'gradient' if self.gradient else 'input'} {self.micro_batch} of chunk {self.chunk}"
        )


@dataclass(frozen=True, slots=True)
class Transfer:
    """A value on its way to or from the stage `peer`. `chunk` is the one that receives it."""

    gradient: bool
    micro_batch: int
    chunk: int
    peer: int

    @property
    def value(self) -> Value:
        return Value(self.gradient, self.micro_batch, self.chunk)


@dataclass(frozen=True, slots=True)
class Exchange:
    """Sends and receives that must be issued as one batched operation."""

    sends: tuple[Transfer, ...] = ()
    receives: tuple[Transfer, ...] = ()

    def __str__(self) -> str:
        sides = (", ".join(str(t.value) for t in side) for side in (self.sends, self.receives))
        return "sends {}; receives {}".format(*sides)


Compute = Forward | Backward | WeightGradient
Instruction = Compute | Exchange


def needs(step: Compute, chunks: int) -> Value | None:
    """What `step` takes from a neighbouring chunk, in a model of `chunks` chunks."""
    if isinstance(step, Forward) and step.chunk > 0:
        return Value(False, step.micro_batch, step.chunk)
    if isinstance(step, Backward) and step.chunk < chunks - 1:
        return Value(True, step.micro_batch, step.chunk)
    return None


def makes(step: Compute, chunks: int) -> Value | None:
    """What `step` hands to a neighbouring chunk."""
    if isinstance(step, Forward) and step.chunk < chunks - 1:
        return Value(False, step.micro_batch, step.chunk + 1)
    if isinstance(step, Backward) and step.chunk > 0:
        return Value(True, step.micro_batch, step.chunk - 1)
    return None
