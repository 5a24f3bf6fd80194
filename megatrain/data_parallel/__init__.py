"""Flat buckets of weights and gradients, and their exchange between replicas (ZeRO 0 to 3)."""

from megatrain.data_parallel.bucket import Bucket, Slot
from megatrain.data_parallel.feedback import saved_replicas
from megatrain.data_parallel.packing import pack_buckets
from megatrain.data_parallel.reducer import StepFacts
from megatrain.data_parallel.replica import Replica

__all__ = ["Bucket", "Replica", "Slot", "StepFacts", "pack_buckets", "saved_replicas"]
