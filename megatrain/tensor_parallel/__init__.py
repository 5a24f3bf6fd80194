"""Tensor parallelism as a plan applied from outside, to a model whose code does not change."""

# Importing these two registers their rules.
from megatrain.tensor_parallel import layers, rules  # noqa: F401
from megatrain.tensor_parallel.plan import apply_plan, check_replicas, gathered_outputs
from megatrain.tensor_parallel.sharded import Sharded, local, whole

__all__ = ["Sharded", "apply_plan", "check_replicas", "gathered_outputs", "local", "whole"]
