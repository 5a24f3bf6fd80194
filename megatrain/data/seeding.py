"""Gives each sample its own random numbers, wherever and whenever it is read."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*address: int | str) -> int:
    """32 bits, which is all that NumPy's global generator and torch's CPU generator take."""
    text = "/".join(map(str, address))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")


def reseed(*address: int | str) -> None:
    """Seed the global generators of Python, NumPy and torch; use inside `kept_generators`."""
    random.seed(seed_of("python", *address))
    np.random.seed(seed_of("numpy", *address))
    torch.default_generator.manual_seed(seed_of("torch", *address))


@contextmanager
def kept_generators() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def permutation(length: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, because its stream is the same in every release of NumPy.
    return np.random.RandomState(seed_of("order", seed, epoch)).permutation(length)
