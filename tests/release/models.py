"""Models that draw random numbers in every place where a user's model can."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Starcoder2Config, Starcoder2ForCausalLM

WIDTH, VOCABULARY = 6, 32
PLAN = {"blocks.*.up": "column", "blocks.*.down": "row"}
SOURCES = (
    lambda: torch.rand((), dtype=torch.float64).item(),
    lambda: np.random.random(),
    lambda: random.random(),
)


def hugging_face(attention):
    """Starcoder2 has dropout on its embeddings, attention and residuals, and a tensor plan."""
    shape = Starcoder2Config(
        vocab_size=VOCABULARY,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        attention_dropout=0.2,
        residual_dropout=0.2,
        embedding_dropout=0.2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation=attention,
    )
    return Starcoder2ForCausalLM(shape).train()


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


class Block(nn.Module):
    def __init__(self, sources=(), dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.drop, self.sources = nn.Dropout(dropout), sources

    def forward(self, x, asked=()):
        scale = 1 + sum(SOURCES[source]() for source in (*self.sources, *asked))
        return x + scale * self.drop(self.down(self.drop(self.up(x).tanh())))


class Noisy(nn.Module):
    """Each block draws from other generators, and one from none. So does the code around them."""

    def __init__(self):
        super().__init__()
        self.first, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)
        self.blocks = nn.ModuleList([Block([1]), Block(), Block([0, 1, 2], 0.2), Block([2])])
        self.last = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.drop(self.first(x + SOURCES[0]()))
        for index, block in enumerate(self.blocks):
            if not self.training or SOURCES[index % 3]() > 0.25:
                x = block(x)
            x = F.dropout(x, 0.1, self.training)
        return self.last(x)


def noisy_loss(model, x):
    before = sum(draw() for draw in SOURCES)
    output = model(x)
    return (output - before + sum(draw() for draw in SOURCES)).square().mean()


class Quiet(nn.Module):
    """Draws nothing, unless a batch's marks ask for a generator at a place."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block() for _ in range(4)])
        self.last = nn.Linear(WIDTH, 1)

    def forward(self, x, marks):
        for block in self.blocks:
            x = block(x, asked_at("block", marks))
            x = x + sum(SOURCES[source]() for source in asked_at("between", marks))
        return self.last(x)


def quiet_loss(model, batch):
    output = model(*batch)
    return (output - sum(SOURCES[each]() for each in asked_at("loss", batch[1]))).square().mean()


def asked_at(place, marks):
    """Marks 0 to 8 stand for the pairs of a place and a generator."""
    row = ("block", "between", "loss").index(place)
    return tuple(mark % 3 for mark in marks.tolist() if mark // 3 == row)
