"""The tuned path: faster ways to do what a model asks of torch, with the same result."""

from megatrain.kernels.allocator import keep_freed_memory, return_freed_memory
from megatrain.kernels.path import TunedPath

__all__ = ["TunedPath", "keep_freed_memory", "return_freed_memory"]
