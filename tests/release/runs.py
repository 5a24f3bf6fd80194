"""Runs that a release stops after one step. The release and today's code both go on with them."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import megatrain as mt
from megatrain import workloads
from tests.release import models

STEPS, BATCH = 6, 8
SETTINGS = {
    "topology": {"global_batch_size": BATCH, "micro_batch_size": 2},
    "learning_rate_scheduler": {"learning_rate": 0.01, "learning_rate_decay_style": "linear"},
    "optimizer": {"eps": 1e-4},  # A small one would magnify the rounding of gradients that are 0.
    "training": {"precision": "float64"},
    "trainer": {"train_iterations": STEPS, "save_dir": "checkpoints"},
}
_RECOMPUTE = "topology.activation_checkpointing_type="
LAYOUTS = {
    "one": (1, []),
    "float32": (1, ["training.precision=float32"]),
    "recompute": (1, [_RECOMPUTE + "every_layer"]),
    "recompute-attention": (1, [_RECOMPUTE + "attention"]),
    "stages": (2, ["topology.pipe_parallel_size=2"]),
    "stages-recompute": (2, ["topology.pipe_parallel_size=2", _RECOMPUTE + "every_pipe_stage"]),
    "tensor": (2, ["topology.model_parallel_size=2"]),
    "tensor-recompute": (2, ["topology.model_parallel_size=2", _RECOMPUTE + "every_layer"]),
    "sequence": (2, ["topology.model_parallel_size=2", "topology.sequence_parallel=true"]),
    "zero3": (2, ["optimizer.zero_stage=3"]),
}


def _workload(name, architecture, data, overrides):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 12}
    shape |= {"dropout": 0.2, "initializer_range": 0.3}
    text = {"train": "tokens/text", "sequence_length": 12, "validation_fraction": 0.05}
    own = {"workload": name, "architecture": shape | architecture, "data": text | data}
    workloads.run(_config(overrides, **own))


def _hugging_face(attention, overrides):
    draws = np.random.RandomState(0)
    rows = torch.from_numpy(draws.randint(models.VOCABULARY, size=(40, 6)))
    engine = mt.Engine(models.hugging_face(attention), models.language_loss, _config(overrides))
    mt.Trainer(engine, rows[4:], rows[:4]).run()


def _noisy(overrides):
    rows = torch.from_numpy(np.random.RandomState(0).rand(40, models.WIDTH))
    engine = mt.Engine(models.Noisy, models.noisy_loss, _config(overrides), shard=models.PLAN)
    mt.Trainer(engine, rows[4:], rows[:4]).run()


def _quiet(overrides):
    """A loop of the user's own. Its first draws come after two steps without any."""
    config = _config(overrides)
    engine = mt.Engine(models.Quiet, models.quiet_loss, config, shard=models.PLAN)
    rows = torch.from_numpy(np.random.RandomState(0).rand(STEPS, BATCH, models.WIDTH))
    marks = torch.full((STEPS, BATCH), -1)
    marks[3:, 2::2] = torch.tensor([[2, 4, 6], [3, 8, 1], [7, 0, 5]])
    if config.trainer.max_seconds:
        engine.train_step((rows[0], marks[0]))
        engine.save("checkpoints")
        raise SystemExit(75)
    engine.load("checkpoints")
    steps = [engine.train_step((rows[n], marks[n])) for n in range(engine.global_step, STEPS)]
    if engine.is_main:
        lines = [json.dumps({"loss": step.loss, "grad_norm": step.grad_norm}) for step in steps]
        Path("metrics.jsonl").write_text("\n".join(lines))


_gpt = partial(_workload, "gpt")
_PACKED = {"attention_within_documents": True, "generated_tokens": 0}
_USUAL = ["one", "stages", "tensor"]

# Each job, the layout on which it is stopped, and those on which it goes on.
JOBS = {
    "llama": (partial(_gpt, {}, _PACKED), "tensor", list(LAYOUTS)),
    "gpt2": (partial(_gpt, {"model_type": "gpt2"}, _PACKED), "one", ["recompute", "tensor"]),
    "bert": (
        partial(_workload, "bert-mlm", {}, {}),
        "stages",
        [*_USUAL, "float32", "recompute", "sequence"],
    ),
    "hugging-face": (
        partial(_hugging_face, "sdpa"),
        "zero3",
        [*_USUAL, "recompute", "recompute-attention", "tensor-recompute"],
    ),
    "hugging-face-eager": (partial(_hugging_face, "eager"), "one", ["stages", "tensor"]),
    "noisy": (_noisy, "stages", [*_USUAL, "recompute", "stages-recompute", "zero3"]),
    "quiet": (_quiet, "one", [*_USUAL, "recompute", "stages-recompute"]),
}
CASES = [(job, layout) for job, (*_, layouts) in JOBS.items() for layout in layouts]


def _config(overrides, **sections):
    config = mt.Config.from_dict(SETTINGS | sections, overrides=overrides)
    return config.for_world(int(os.environ["WORLD_SIZE"]))


def _rank(job, folder, overrides):
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.manual_seed(0)
    JOBS[job][0](overrides)


def _stopped_rank(*arguments):
    with pytest.raises(SystemExit, match="75"):
        _rank(*arguments)


def stop(pool, release, job, folder):
    """Start `job` in `folder`, and keep what it saves when it is stopped."""
    shutil.copytree(release / "tokens", folder / "tokens")
    ranks, overrides = LAYOUTS[JOBS[job][1]]
    pool.run(ranks, _stopped_rank, job, folder, [*overrides, "trainer.max_seconds=1e-9"])
    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(folder / "checkpoints", release / "stopped" / job, ignore=hidden)


def go_on(pool, release, job, layout, folder):
    """The losses, gradient norms and evaluation loss of the steps after the stop."""
    shutil.copytree(release / "tokens", folder / "tokens")
    shutil.copytree(release / "stopped" / job, folder / "checkpoints")
    ranks, overrides = LAYOUTS[layout]
    pool.run(ranks, _quickly, job, folder, [*overrides, "logger.log_dir=."])
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    trained = records[1 - STEPS :]
    names = [name for name in ("loss", "grad_norm", "eval_loss") if name in trained[-1]]
    return {name: [record[name] for record in trained if name in record] for name in names}


def _quickly(*arguments):
    sys.modules["matplotlib"] = None  # Drawing the curves would take longer than the run.
    _rank(*arguments)
