"""Plain PyTorch in one process, and the means to hold the engine against it.

A `Case` is a model with its data and its loss. `plain` trains it with no code of megatrain's;
`trained` is the same run through the engine, for one rank.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import megatrain as mt

RATE, MOMENTUM, DECAY, CLIP = 0.1, 0.9, 0.01, 0.05
VOCABULARY, WIDTH = 23, 8


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, hidden):
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (3, -1, 2)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + F.dropout(self.down(F.gelu(self.up(hidden))), self.dropout, self.training)


class Language(nn.Module):
    """Has norms, biases, and a head that is tied to its embedding."""

    def __init__(self, blocks=4, dropout=0.0, block=Block):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block(dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


PLAN = {
    "*.qkv": "qkv",
    "*.out": "row",
    "*.up": "column",
    "*.down": "row",
    "embed": "vocabulary",
    "head": "vocabulary",
}


def entropy(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def language_loss(model, batch):
    return entropy(model(batch["tokens"]), batch)


def labelled(batch):
    return (batch["labels"] != -100).sum()


def token_batch(seed, samples=8, length=5):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCABULARY, (2, samples, length), generator=generator)
    labels[torch.rand(samples, length, generator=generator) < 0.4] = -100
    return {"tokens": tokens, "labels": labels}


@dataclass
class Case:
    """A batch that is a list holds ready micro-batches; the oracle runs any other whole."""

    model: Callable = Language
    loss: Callable = language_loss
    batches: list = field(default_factory=lambda: [token_batch(seed) for seed in range(3)])
    count: Callable | None = labelled
    blocks: str | list | None = "blocks"
    shard: dict | None = None

    def build(self):
        torch.manual_seed(0)
        return self.model().double()


@dataclass
class Run:
    losses: list
    norms: list
    weights: dict
    metrics: list = field(default_factory=list)


def plain(case, clip=CLIP, after_step=lambda: None):
    model = case.build()
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    decayed = [p for name, p in named if p.dim() > 1 and not name.endswith("bias")]
    others = [p for _, p in named if not any(p is each for each in decayed)]
    groups = [{"params": decayed, "weight_decay": DECAY}, {"params": others}]
    optimizer = torch.optim.SGD(groups, RATE, momentum=MOMENTUM)
    run = Run([], [], {})
    for batch in copy.deepcopy(case.batches):
        parts = batch if isinstance(batch, list) else [batch]
        counts = [float(case.count(part)) if case.count else _samples(part) for part in parts]
        loss = sum(_total(case.loss(model, p)) * n for p, n in zip(parts, counts, strict=True) if n)
        optimizer.zero_grad()
        (loss / sum(counts)).backward()
        gradients = [p.grad for _, p in named if p.grad is not None]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
        assert not clip or norm > clip, "clipping must fire, or the norm is not tested"
        for gradient in gradients if clip else ():
            gradient.mul_(clip / norm)
        optimizer.step()
        after_step()
        run.losses.append(loss.item() / sum(counts))
        run.norms.append(norm)
    run.weights = model.state_dict()
    return run


def _total(loss):
    return sum(loss.values()) if isinstance(loss, Mapping) else loss


def _samples(batch):
    first = next(iter(batch.values())) if isinstance(batch, Mapping) else batch
    return len(first[0] if isinstance(first, tuple) else first)


def config(tensor=1, pipe=1, data=1, *, zero=0, micro=2, overrides=(), **topology):
    """The oracle's settings on a layout. Further keywords are keys of `topology`."""
    sizes = {"model_parallel_size": tensor, "pipe_parallel_size": pipe, "data_parallel_size": data}
    batch = {"micro_batch_size": micro, "gradient_accumulation_steps": 4}
    if "global_batch_size" in topology:
        del batch["gradient_accumulation_steps"]
    settings = {
        "topology": sizes | batch | topology,
        "optimizer": {
            "method": "sgd",
            "momentum": MOMENTUM,
            "gradient_clipping": CLIP,
            "zero_stage": zero,
        },
        "scheduler": {"learning_rate": RATE, "learning_rate_decay_style": "constant"},
        "training": {"weight_decay": DECAY, "precision": "float64"},
    }
    return mt.Config.from_dict(settings, overrides=list(overrides))


def engine_for(case, settings):
    options = {"blocks": case.blocks, "count": case.count, "shard": case.shard}
    return mt.Engine(case.build(), case.loss, settings, **options)


def trained(case, settings):
    engine = engine_for(case, settings)
    steps = [engine.train_step(batch) for batch in case.batches]
    losses, norms = [step.loss for step in steps], [step.grad_norm for step in steps]
    return Run(losses, norms, engine.full_state_dict(), [step.metrics for step in steps])


def on_layout(pool, case, settings):
    """Rank 0's run, once it is clear that all ranks report the same."""
    first, *others = pool.run(settings.topology.world_size, trained, case, settings)
    for run in others:
        assert run == Run(first.losses, first.norms, {}, first.metrics)
    return first


def assert_same(run, expected, tolerance=1e-10):
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(
        torch.tensor(run.losses, dtype=torch.float64),
        torch.tensor(expected.losses, dtype=torch.float64),
        **close,
    )
    torch.testing.assert_close(
        torch.tensor(run.norms, dtype=torch.float64),
        torch.tensor(expected.norms, dtype=torch.float64),
        **close,
    )
    assert list(run.weights) == list(expected.weights)
    torch.testing.assert_close(run.weights, dict(expected.weights), **close)


def check(pool, case, settings):
    run = on_layout(pool, case, settings)
    assert_same(run, plain(case))
    return run


def draw_layout(random, blocks=4, most_ranks=8):
    """Keywords for `config`, drawn over everything that must not change the run."""
    sizes = [(t, p, d) for t in (1, 2, 4) for p in (1, 2, 3, 4) for d in (1, 2, 3, 4)]
    tensor, pipe, data = random.choice([s for s in sizes if s[0] * s[1] * s[2] <= most_ranks])
    kinds = ["disabled", "disabled", "every_layer", "every_pipe_stage", "attention", "selective"]
    layout = {
        "tensor": tensor,
        "pipe": pipe,
        "data": data,
        "zero": random.randrange(4),
        "pipe_schedule": random.choice(
            [None, "gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]
        ),
        "activation_checkpointing_type": random.choice(kinds),
        "sequence_parallel": tensor > 1 and random.random() < 0.5,
        "overrides": [
            f"optimizer.allreduce_bucket_size={random.choice([1, 150, 10**6])}",
            f"optimizer.offload.device={random.choice(['none', 'none', 'cpu'])}",
        ],
    }
    if layout["activation_checkpointing_type"] in ("every_layer", "attention", "selective"):
        layout["activation_checkpointing_interval"] = random.choice([1, 2])
    if random.random() < 0.5:
        owners = [random.randrange(pipe) for _ in range(blocks)]
        layout["layers_per_stage"] = [owners.count(stage) for stage in range(pipe)]
    return layout


def drawn_config(draw, folder, overrides):
    """A drawn layout with `overrides`, whose optimizer may be offloaded to `folder`."""
    layout = draw_layout(draw)
    if draw.random() < 0.25:
        layout["overrides"] += ["optimizer.offload.device=disk", f"optimizer.offload.path={folder}"]
    layout["overrides"] += overrides
    return config(**layout, global_batch_size=24)
