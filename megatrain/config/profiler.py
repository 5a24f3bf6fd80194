"""Profiling over a range of steps."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from megatrain.config.section import Section


class ProfilerConfig(Section):
    """Profiling over a range of steps."""

    profile_steps: NonNegativeInt = 0
    """How many steps to record; 0 for none."""

    profile_start_at_step: PositiveInt = 10
    """The first of them, counted from 1."""

    profiler_output: Path | None = None
    """The folder for the trace, the picture and the table. Default: `profile` in `log_dir`."""
