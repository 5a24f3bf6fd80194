"""What every compressor has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.config.compression import CompressionConfig


@dataclass(frozen=True)
class Compressor(ABC):
    """Turns a flat tensor of `dtype` into a payload of bytes, and back."""

    config: CompressionConfig
    dtype: torch.dtype

    @abstractmethod
    def size(self, elements: int) -> int | None:
        """The payload's bytes; None if they depend on the values."""

    @abstractmethod
    def encode(self, values: Tensor, seed: int) -> Tensor:
        """It must not fail on values that are not finite, whose payload nobody will use."""

    @abstractmethod
    def add(self, payload: Tensor, total: Tensor, sign: int = 1) -> None:
        """Add the decoded values to `total`, or with a `sign` of -1 take them away."""

    def decode(self, payload: Tensor, out: Tensor) -> None:
        self.add(payload, out.zero_())


def joined(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])


def read_as(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.clone().view(dtype)  # A part of a payload may start at any byte.


def generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
