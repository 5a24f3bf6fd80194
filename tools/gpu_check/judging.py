"""How far a run is from another, and how far it may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpu_check.check import Figures, Mismatch

# Autocast keeps the residual stream and the norms in float32, where the engine rounds them too.
MARGIN = 4
# What the order of a float32 sum of 4,096 terms may change.
FLOAT32_NOISE = math.sqrt(4096) * torch.finfo(torch.float32).eps
_WHOLE = "the whole update"


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    weights: Mapping[str, Tensor] = field(default_factory=dict)


def errors_of(run: Run, exact: Run, start: Mapping[str, Tensor]) -> dict[str, float]:
    """Relative errors. A weight's is a share of how far it has moved from `start`."""
    moved = {name: _distance(exact.weights[name], start[name]) for name in start}
    wrong = {name: _distance(run.weights[name], exact.weights[name]) for name in start}
    whole = math.hypot(*moved.values())
    errors = {_WHOLE: math.hypot(*wrong.values()) / whole}
    usual = whole / math.sqrt(sum(each.numel() for each in start.values()))
    for name, weight in start.items():  # One that barely moves has nothing but rounding to show.
        errors[name] = wrong[name] / max(moved[name], 0.01 * usual * math.sqrt(weight.numel()))
    for kind, found, expected in (
        ("loss", run.losses, exact.losses),
        ("gradient norm", run.norms, exact.norms),
    ):
        for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
            errors[f"the {kind} of step {step}"] = abs(ours / theirs - 1)
    return errors


def limits_from(plain: Mapping[str, float]) -> dict[str, float]:
    """From plain PyTorch's own errors. One of them may be small by luck, but not the whole."""
    if not (all(map(math.isfinite, plain.values())) and MARGIN * plain[_WHOLE] < 1):
        raise RuntimeError(f"Plain PyTorch is itself off by {plain[_WHOLE]:.1e}: it sets no limit.")
    return {name: MARGIN * max(each, plain[_WHOLE], FLOAT32_NOISE) for name, each in plain.items()}


def judge(errors: Mapping[str, float], limits: Mapping[str, float]) -> Figures:
    def line(name: str) -> str:
        return f"{name} is off by {errors[name]:.1e} (limit {limits[name]:.1e})"

    def share(name: str) -> float:
        if not math.isfinite(errors[name]):
            return math.inf
        return errors[name] / (limits[name] or math.ulp(0))

    ranked = sorted(errors, key=share, reverse=True)
    if above := [name for name in ranked if not errors[name] <= limits[name]]:
        raise Mismatch(
            "\n".join(map(line, above[:12])) + f"\n{len(above)} of {len(errors)} differ."
        )
    worst = ranked[0]
    note = f"error {errors[worst]:.1e} of {limits[worst]:.1e} allowed"
    return {"note": note, "worst": worst, "error": errors[worst], "limit": limits[worst]}


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.double() - second.double()).norm())
