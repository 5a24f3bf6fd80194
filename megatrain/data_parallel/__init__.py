"""Flat buckets of weights and gradients, and their exchange between replicas (ZeRO 0 to 3)."""

from megatrain.data_parallel.bucket import Bucket, Slot
from megatrain.data_parallel.packing import pack_buckets
from megatrain.data_parallel.replica import Replica

__all__ = ["Bucket", "Replica", "Slot", "pack_buckets"]
