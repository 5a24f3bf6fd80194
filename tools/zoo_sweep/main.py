"""The command: runs each model that has no result yet, in a process of its own."""

import argparse
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import resource
import signal
import warnings
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import megatrain as mt

from . import models, trial

ROOT = Path(__file__).resolve().parents[2]
_MEMORY = 4 << 30  # A size that the rules did not shrink must not take the machine's memory.


def main() -> int:
    parser = argparse.ArgumentParser(description="Hold transformers' models against plain PyTorch.")
    parser.add_argument("models", nargs="*", default=["*"], help="class names, or patterns of them")
    parser.add_argument("--results", type=Path, default=ROOT / "runs/zoo.jsonl")
    parser.add_argument("--again", choices=["failed", "all"], help="also run these once more")
    parser.add_argument("--deadline", type=float, default=120, help="seconds for each model")
    parser.add_argument("--table", action="store_true", help="only write docs/architectures.md")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if options.table:
        from . import table

        table.write(ROOT / "docs/architectures.md", models.listed(), _read(options.results))
        return 0
    _warm_up()
    chosen = [m for each in options.models for m in models.listed() if fnmatchcase(m[1], each)]
    chosen = list(dict.fromkeys(chosen))
    for kind, name in chosen:
        known = {} if options.again == "all" else _read(options.results).get((kind, name), {})
        layouts = [each for each in trial.LAYOUTS if _is_due(known, each, options.again)]
        if layouts:
            found = _in_own_process(kind, name, layouts, options.deadline)
            with options.results.open("a") as file:
                file.write(json.dumps({"kind": kind, "model": name, "outcomes": found}) + "\n")
            said = (f"{k}: {v['status']} {v.get('cause', '')[:150]}" for k, v in found.items())
            print(name, *said, sep=" | ", flush=True)
    results = _read(options.results)
    statuses = {each["status"] for model in chosen for each in results[model].values()}
    return int(not statuses.isdisjoint({"wrong", "error"}))


def _read(path: Path) -> dict[tuple[str, str], dict[str, trial.Outcome]]:
    results: dict[tuple[str, str], dict[str, trial.Outcome]] = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # The line on which a sweep was stopped.
            entry = json.loads(line)
            results.setdefault((entry["kind"], entry["model"]), {}).update(entry["outcomes"])
    return results


def _is_due(known: dict[str, trial.Outcome], layout: str, again: str | None) -> bool:
    if "plain" in known and known["plain"]["status"] != "trains":
        return again is not None
    if layout not in known:
        return True
    return again is not None and known[layout]["status"] not in ("matches", "no plan")


def _warm_up() -> None:
    """Pays once for all that torch and transformers import on first use."""
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    plain = trial.reference("causal", "LlamaForCausalLM")
    torch.empty(2, 2, device="meta").add(1).softmax(0)
    engine = mt.Engine(plain.model, models.loss, mt.Config.from_dict(trial.settings(plain, {})))
    engine.train_step(plain.steps[0])
    gc.freeze()


def _in_own_process(kind: str, name: str, layouts: list[str], deadline: float) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_try, args=(kind, name, layouts, deadline, writer))
    process.start()
    writer.close()
    found: dict[str, Any] = {}
    try:
        with contextlib.suppress(EOFError):
            while not found.keys() >= set(layouts) and reader.poll(deadline):
                found |= reader.recv()
    finally:
        assert process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With its ranks.
        process.kill()
        process.join()
    lost = {"status": "error", "cause": f"it died, or took over {deadline:g} s"}
    if found.setdefault("plain", lost | {"status": "fails"})["status"] == "trains":
        found |= {layout: lost for layout in layouts if layout not in found}
    return found


def _try(kind: str, name: str, layouts: list[str], deadline: float, writer: Connection) -> None:
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    try:
        plain = trial.reference(kind, name)
    except Exception as error:
        writer.send({"plain": trial.failure("fails", error)})
        return
    writer.send({"plain": {"status": "trains", "dtype": str(plain.dtype).removeprefix("torch.")}})
    writer.send(trial.outcomes(plain, layouts, deadline))
