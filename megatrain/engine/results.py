"""What a step reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatrain import heartbeat

_SPREAD_EPS = 1e-6


@dataclass(frozen=True)
class StepResult:
    """Equal on all ranks. `loss` is the mean over the `count` items of the batch; 0 for none.

    `grad_norm` is taken before clipping. `metrics` has the loss's named terms and logged values.
    `gradient_bytes_sent` is the mean over the ranks.
    """

    loss: float
    grad_norm: float = 0.0
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    learning_rate: float = 0.0
    samples: int = 0
    count: float = 0.0
    gradient_bytes_sent: int = 0


def add_up(entries: Iterable[tuple[str, Any, float]]) -> dict[str, float]:
    """Sum `value * weight` by name, with one trip to the device for all values.

    A tensor of several elements adds to `name/0`, `name/1` and so on.
    """
    entries = list(entries)
    on_device = [value for _, value, _ in entries if isinstance(value, Tensor) and not value.is_cpu]
    with heartbeat.waiting:  # NCCL calls return at once: here a GPU waits for the other ranks.
        flat = [value.double().flatten() for value in on_device]
        fetched = iter(torch.cat(flat).cpu().split(list(map(len, flat))) if flat else ())
    sums: dict[str, float] = defaultdict(float)
    for name, value, weight in entries:
        if isinstance(value, Tensor) and not value.is_cpu:
            value = next(fetched)
        if isinstance(value, Tensor) and value.numel() > 1:
            for index, each in enumerate(value.tolist()):
                sums[f"{name}/{index}"] += each * weight
        else:
            sums[name] += float(value) * weight
    return sums


def under(prefix: str, sums: Mapping[str, float]) -> dict[str, float]:
    start = f"{prefix}/"
    return {name[len(start) :]: total for name, total in sums.items() if name.startswith(start)}


def summary(sums: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The loss and the metrics, from the totals of `objective`'s entries."""

    def means(prefix: str) -> dict[str, float]:
        totals, weights = under(prefix, sums), under(f"{prefix} weight", sums)
        return {name: totals.get(name, 0.0) / weight for name, weight in weights.items()}

    terms = means("term")
    named = {name: value for name, value in terms.items() if name}
    totals = {name: sums.get(f"sum/{name}", 0.0) for name in under("sum weight", sums)}
    spreads = {name: _spread(sums, f"spread/{name}") for name in under("spread weight", sums)}
    return sum(terms.values(), 0.0), means("mean") | totals | spreads | named


def _spread(sums: Mapping[str, float], name: str) -> float:
    if (rows := sums.get(f"{name}/0", 0)) < 2:
        return 0.0
    width = round(sums[f"{name}/1"] / rows)
    found = np.array([sums.get(f"{name}/{2 + index}", 0.0) for index in range(2 * width)])
    variances = (found[width:] - found[:width] ** 2 / rows) / (rows - 1)
    return float(np.sqrt(variances.clip(0) + _SPREAD_EPS).mean())
