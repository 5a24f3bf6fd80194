"""Randomness with an address: generators are seeded by where in the run a draw happens.

No generator state then needs saving, sending or resharding.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def derive(*keys: object) -> int:
    """A 63-bit seed that depends on nothing but `keys`, which are numbers and strings."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(device: torch.device) -> torch.Generator:
    """The generator that operations on `device` draw from."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


@dataclass
class _Stream:
    address: int = 0
    regions: int = 0
    outside_region: tuple[torch.Generator, Tensor] | None = None


_stream = _Stream()


def seed(device: torch.device, *keys: object) -> None:
    """Move torch's and NumPy's global generators to the address `keys`."""
    _stream.address, _stream.regions, _stream.outside_region = derive(*keys), 0, None
    # torch.manual_seed would also visit every kind of accelerator, which takes far longer.
    torch.default_generator.manual_seed(_stream.address)
    if device.type != "cpu":
        generator(device).manual_seed(_stream.address)
    np.random.seed(_stream.address >> 31)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, so that a script's own draws ignore the layout."""
    states = [(each, each.get_state()) for each in {torch.default_generator, generator(device)}]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for each, state in states:
            each.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def enter_split_region(rank: int, device: torch.device) -> None:
    """Give this rank of a tensor group fresh draws of its own, until `leave_split_region`."""
    if _stream.outside_region is None:
        shared = generator(device)
        _stream.outside_region = shared, shared.get_state()
        _stream.regions += 1
        shared.manual_seed(derive(_stream.address, _stream.regions, rank))


def leave_split_region() -> None:
    if _stream.outside_region is not None:
        shared, state = _stream.outside_region
        shared.set_state(state)
        _stream.outside_region = None
