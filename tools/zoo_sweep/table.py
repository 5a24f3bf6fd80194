"""Writes the results into the manual, below the page's own text."""

from collections import defaultdict
from pathlib import Path

import torch
import transformers

from .trial import LAYOUTS, Outcome

_MARK = "<!-- tools/zoo --table writes the rest of this page. -->"
Model = tuple[str, str]
Results = dict[Model, dict[str, Outcome]]


def write(page: Path, models: list[Model], results: Results) -> None:
    run = {model: results[model] for model in models if model in results}
    trained = {model: found for model, found in run.items() if found["plain"]["status"] == "trains"}
    parts = [
        page.read_text().partition(_MARK)[0] + _MARK,
        "## Results",
        f"With transformers {transformers.__version__} and torch {torch.__version__}, on a CPU:",
        _counts(models, trained),
        *_faults(trained),
        "## Models that match",
        _matching(trained),
        *_unknown(models, run, trained),
    ]
    page.write_text("\n\n".join(parts) + "\n")


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _names(models: list[Model]) -> str:
    return ", ".join(
        name.removesuffix("ForCausalLM") if kind == "causal" else name for kind, name in models
    )


def _counts(models: list[Model], trained: Results) -> str:
    rows = []
    for kind in dict.fromkeys(kind for kind, _ in models):
        own = [found for model, found in trained.items() if model[0] == kind]
        rows.append([kind, str(sum(model[0] == kind for model in models)), str(len(own))])
        for layout in LAYOUTS:
            tried = [s for found in own if (s := found[layout]["status"]) != "no plan"]
            rows[-1].append(f"{tried.count('matches')} of {len(tried)}" if tried else "no plans")
    return _table(["kind", "models", "trained plainly", *(f"match on {k}" for k in LAYOUTS)], rows)


def _faults(trained: Results) -> list[str]:
    rows = [
        [_names([model]), layout, found[layout]["status"], found[layout]["cause"].split(". ")[0]]
        for model, found in trained.items()
        for layout in LAYOUTS
        if "cause" in found[layout]
    ]
    head = ["model", "layout", "outcome", "cause"]
    return ["## Models that do not match", _table(head, rows)] if rows else []


def _matching(trained: Results) -> str:
    groups: dict[tuple[str, str], list[Model]] = defaultdict(list)
    for model, found in trained.items():
        if not any("cause" in found[layout] for layout in LAYOUTS):
            has_plan = found["2 tensor ranks"]["status"] == "matches"
            groups[model[0], "its own" if has_plan else "none"].append(model)
    rows = [[kind, plan, _names(models)] for (kind, plan), models in groups.items()]
    return _table(["kind", "tensor plan", "models"], rows)


def _unknown(models: list[Model], run: Results, trained: Results) -> list[str]:
    groups = {
        "These do not build or train in plain PyTorch with the sweep's sizes and inputs": [
            model for model in run if model not in trained
        ],
        "These have not been run": [model for model in models if model not in run],
    }
    lines = [f"{why}: {_names(group)}." for why, group in groups.items() if group]
    return ["## Untested models", *lines] if lines else []
