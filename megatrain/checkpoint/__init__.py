"""Checkpoints that have no layout, and plain safetensors weights."""

from megatrain.checkpoint.errors import CheckpointError
from megatrain.checkpoint.pretrained import fill_from_safetensors, open_safetensors
from megatrain.checkpoint.source import Source

__all__ = ["CheckpointError", "Source", "fill_from_safetensors", "open_safetensors"]
