"""Which ranks work together, and which part of each parameter a rank holds."""

from megatrain.topology.devices import default_device
from megatrain.topology.group import Group, Pending
from megatrain.topology.mesh import Topology, world_size
from megatrain.topology.records import BucketShard, ParameterRecord, Piece, Segment, Split

__all__ = [
    "BucketShard",
    "Group",
    "ParameterRecord",
    "Pending",
    "Piece",
    "Segment",
    "Split",
    "Topology",
    "default_device",
    "world_size",
]
