"""The update rule, and how its state is kept."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from megatrain.config.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]


class LossScalerConfig(Section):
    """Dynamic loss scaling, for float16."""

    enable: bool = False
    """Scale the loss, and skip an update whose gradients overflow."""

    initial_scale: PositiveFloat = 2.0**32
    """The scale of the first step."""

    min_scale: PositiveFloat = 1.0
    """The scale never falls below this."""

    factor: Annotated[float, Field(ge=1)] = 2.0
    """What the scale is multiplied or divided by."""

    window: PositiveInt = 1000
    """Clean steps after which the scale grows."""

    hysteresis: PositiveInt = 2
    """Overflows after which the scale shrinks."""

    consecutive_hysteresis: bool = False
    """Count only overflows that follow each other."""


class GroupConfig(Section):
    """Parameters with settings of their own."""

    params: tuple[str, ...] = Field(min_length=1)
    """Patterns of parameter names, such as `*.bias`."""

    learning_rate: NonNegativeFloat | None = None
    """The group's peak rate. Default: the run's."""

    weight_decay: NonNegativeFloat | None = None
    """The group's weight decay. Default: the run's."""


class OptimizerConfig(Section):
    """The update rule, and how its state is kept."""

    method: Literal["adamw", "sgd", "lamb", "lars", "muon"] = "adamw"
    """The update rule."""

    beta1: Fraction = 0.9
    """The decay of Adam's first moment."""

    beta2: Fraction = 0.95
    """The decay of Adam's second moment."""

    eps: NonNegativeFloat = 1e-8
    """Added to Adam's denominator."""

    momentum: Fraction = 0.0
    """The momentum of SGD."""

    gradient_clipping: NonNegativeFloat = 1.0
    """The largest L2 norm of the whole model's gradient; 0 turns clipping off."""

    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """Split over the replicas: 1 optimizer state, 2 also gradients, 3 also weights."""

    allreduce_bucket_size: PositiveInt | None = None
    """Elements in one gradient reduction. Default: sized so that reductions overlap backward."""

    groups: tuple[GroupConfig, ...] = ()
    """Parameters with settings of their own. The first group that matches a name wins."""

    loss_scaler: LossScalerConfig = LossScalerConfig()

    @classmethod
    def respell(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """`zero: true` stands for `zero_stage: 1`."""
        values = super().respell(given)
        zero = values.pop("zero", None)
        if zero is None:
            return values
        if not isinstance(zero, bool):
            raise ValueError(f"zero is {zero!r}, but it takes true or false. Use zero_stage.")
        if bool(values.setdefault("zero_stage", int(zero))) != zero:
            raise ValueError("zero and zero_stage disagree. Keep only zero_stage.")
        return values
