"""What the config knows about a built-in workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatrain.config.section import Section


@dataclass(frozen=True)
class WorkloadSchema:
    """The types of a workload's two sections, and its say on the rest of the config."""

    architecture: type[Section]
    data: type[Section]
    check: Callable[[Any], None]
    """Given the whole `Config`, raises `UserError` for a layout that the model cannot take."""

    starter: dict[str, dict[str, Any]]
    """The sections of the small run that `megatrain init` writes."""

    defaults: Callable[[Any], dict[str, Any]] | None = None
    """Given the whole `Config`, the workload's own defaults for the sections that all share."""

    fills_micro_batches: bool = False
    """Each of its samples is a ready micro-batch, so that a planner may not change their size."""
