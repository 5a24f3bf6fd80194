"""What a verification found."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Tolerance(NamedTuple):
    """Relative. A gradient's is of its own norm, plus `floor` times the model's usual size."""

    loss: float
    gradient: float
    floor: float


# Some models take their norms and softmax in float32 whatever their weights are.
TOLERANCES = {
    "float64": Tolerance(1e-6, 1e-5, 0.1),
    "float32": Tolerance(2e-5, 1e-3, 0.1),
    "float16": Tolerance(2e-3, 3e-2, 1.0),
    "bfloat16": Tolerance(1e-2, 1e-1, 1.0),
}


class Row(NamedTuple):
    """One step. `gradient` and `weight` are the worst differences: relative, and absolute."""

    step: int
    loss: float
    plain_loss: float
    grad_norm: float
    plain_grad_norm: float
    gradient: float
    weight: float


@dataclass
class Report:
    layout: str
    precision: str
    rows: list[Row] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        tolerance = TOLERANCES[self.precision]
        titles = ("loss", "plain", "grad norm", "plain", "worst gradient", "worst weight")
        lines = [
            f"{self.layout} in {self.precision}, against one plain process.",
            f"Dropout is off on both sides. Tolerance: {tolerance.loss:g} of the loss, "
            f"{tolerance.gradient:g} of each gradient and update.",
            "step" + "".join(f"{title:>16}" for title in titles),
        ]
        for step, *figures, gradient, weight in self.rows:
            shown = "".join(f"{figure:16.8g}" for figure in figures)
            lines.append(f"{step:4}{shown}{gradient:16.1e}{weight:16.1e}")
        lines += self.notes.values()
        lines += [f"MISMATCH: {problem}" for problem in self.problems.values()]
        return "\n".join([*lines, "Failed." if self.problems else "Verified."])
