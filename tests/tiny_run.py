"""A tiny language model and its runs, for the tests of checkpoints and the Trainer."""

import json
import logging
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import megatrain as mt
from megatrain.config.overrides import merged

VOCABULARY = 13
PLAN = {
    "embed": "vocabulary",
    "head": "vocabulary",
    "blocks.*.up": "column",
    "blocks.*.down": "row",
}
SETTINGS = {
    "topology": {"global_batch_size": 4, "micro_batch_size": 2},
    "learning_rate_scheduler": {"learning_rate": 0.02, "learning_rate_decay_iters": 20},
    "training": {"precision": "float64", "weight_decay": 0.1},
    "trainer": {"train_iterations": 6},
}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self, width=8, depth=2, dropout=0.0, tied=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("scale", torch.rand(()) + 0.5)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale)


def loss(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(VOCABULARY, (count, 5), generator=generator))


def settings(*layers, tensor=1, pipe=1, data=1, **sections):
    sizes = {"model_parallel_size": tensor, "pipe_parallel_size": pipe, "data_parallel_size": data}
    result = merged(SETTINGS, {"topology": sizes})
    for layer in (*layers, sections):
        result = merged(result, layer)
    return result


def make_engine(values, loss=loss, **model):
    config = mt.Config.from_dict(values)
    shard = PLAN if config.topology.model_parallel_size > 1 else None
    return mt.Engine(Model(**model).double(), loss, config, blocks="blocks", shard=shard)


class Recorder(logging.Handler):
    """Both a callback and a log handler."""

    def __init__(self):
        super().__init__()
        self.records, self.lines, self.ended = [], [], False

    def on_step(self, trainer, record):
        self.records.append(dict(record))

    def on_end(self, trainer):
        self.ended = True

    def emit(self, record):
        self.lines.append(record.getMessage())


@dataclass
class Run:
    status: int
    ended: bool
    last: dict | None
    records: list
    log: str
    weights: dict

    def column(self, name="loss"):
        return [record[name] for record in self.records]


def run_here(values, model=None, callbacks=(), train=None, **options):
    recorder, logger = Recorder(), logging.getLogger("megatrain")
    engine = make_engine(values, **model or {})
    train = samples(24) if train is None else train(engine) if callable(train) else train
    logger.addHandler(recorder)
    status, last = 0, None
    try:
        last = mt.Trainer(engine, train, callbacks=[*callbacks, recorder], **options).run()
    except SystemExit as stop:
        status = stop.code
    finally:
        logger.removeHandler(recorder)
    log = "\n".join(recorder.lines)
    return Run(status, recorder.ended, last, recorder.records, log, engine.full_state_dict())


def ranks_of(values):
    return mt.Config.from_dict(values).topology.world_size


def run_ranks(pool, values, **options):
    """Each rank's `Run`, from new processes."""
    return pool.run(ranks_of(values), _run_with, values, options)


def run(pool, values, **options):
    return run_ranks(pool, values, **options)[0]


def _run_with(values, options):
    return run_here(values, **options)


def logged(log_dir):
    return [json.loads(line) for line in (log_dir / "metrics.jsonl").read_text().splitlines()]


def close(expected, tolerance=1e-10):
    return pytest.approx(expected, rel=0, abs=tolerance)


def assert_same_weights(got, expected, tolerance=1e-10):
    assert got.keys() == expected.keys()
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=tolerance)
