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

    defaults: Callable[[Any], dict[str, Any]] | None = None
    """Given the whole `Config`, the workload's own defaults for the sections that all share."""
