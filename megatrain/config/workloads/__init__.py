"""The sections of the built-in workloads."""

from megatrain.config.workloads.schema import WorkloadSchema

WORKLOADS: dict[str, WorkloadSchema] = {}
