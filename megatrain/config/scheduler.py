"""The learning rate over a run."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from megatrain.config.section import Section


class SchedulerConfig(Section):
    """The learning rate over a run, counted in applied updates."""

    learning_rate: NonNegativeFloat
    """The peak rate."""

    learning_rate_minimum: NonNegativeFloat = 0.0
    """The rate at the end of the decay, and after it."""

    learning_rate_decay_style: Literal["constant", "linear", "cosine"] = "cosine"
    """The curve from the peak to the minimum."""

    learning_rate_decay_iters: NonNegativeInt | None = None
    """The update at which the decay ends, warm-up included. Default: the run's length."""

    learning_rate_warmup_steps: NonNegativeInt = 0
    """Updates over which the rate rises from 0 to the peak."""

    learning_rate_warmup_delay_steps: NonNegativeInt = 0
    """Updates at rate 0 before the warm-up."""
