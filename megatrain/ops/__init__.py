"""The tuned path: faster ways to do what a model asks of torch, with the same result."""

from megatrain.ops.allocator import keep_freed_memory, return_freed_memory
from megatrain.ops.path import TunedPath

__all__ = ["TunedPath", "keep_freed_memory", "return_freed_memory"]
