import itertools
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megatrain as mt
from megatrain.ops import linear
from megatrain.optim import Optimizer
from megatrain.verification.command import run_verified
from tests.oracle import PLAN, Block, Case, Language, config, labelled, language_loss

ROOT = Path(__file__).parents[2]
BATCHES = Case().batches[:2]


def verify(layout, model=Language, loss=language_loss, **options):
    torch.manual_seed(0)
    options = {"count": labelled, "shard": PLAN} | options
    return mt.verify(model(), loss, layout, BATCHES, **options)


def with_third_block(kind):
    def build():
        model = Language()
        model.blocks[2] = kind()
        return model

    return {"model": build, "blocks": "blocks"}


@pytest.mark.parametrize(
    "overrides",
    [
        "training.precision=float64",
        "training.precision=float32 optimizer.method=lamb optimizer.momentum=0",
        "training.precision=bfloat16 optimizer.method=adamw optimizer.momentum=0",
        "training.precision=float16 optimizer.loss_scaler.initial_scale=64",
    ],
)
def test_a_right_run_is_verified_with_its_dropout_off(overrides):
    recompute = {"activation_checkpointing_type": "every_layer"}
    layout = config(2, 2, 2, zero=3, overrides=overrides.split(), **recompute)
    report = verify(layout, lambda: Language(dropout=0.5))
    assert len(re.findall(r"^ +\d ", report, re.M)) == 2 and report.endswith("Verified.")
    assert "Dropout is off" in report and "Tolerance" in report and "not checked" not in report


class Restless(nn.Module):
    """Has batch norm, torch's own attention and recurrent layers, and layer drop."""

    def __init__(self):
        super().__init__()
        self.norm, self.recurrent = (
            nn.BatchNorm1d(5),
            nn.GRU(8, 8, 2, batch_first=True, dropout=0.5),
        )
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.5, batch_first=True)

    def forward(self, hidden):
        hidden = self.layer(self.recurrent(self.norm(hidden))[0])
        return hidden + torch.rand(()) if self.training else hidden


def test_other_draws_and_buffers_agree_and_the_model_is_left_alone():
    model = with_third_block(Restless)["model"]()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    verify(config(1, 2, 2), lambda: model, blocks="blocks", shard=None)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "layer"),
    [({"*.qkv": "column"}, "blocks.0.qkv"), ({"*.down": "column"}, "blocks.0.up")],
)
def test_a_wrong_tensor_plan_is_pointed_at(change, layer):
    with pytest.raises(AssertionError, match=f"MISMATCH: the tensor plan splits .* of {layer},"):
        verify(config(tensor=2), shard=PLAN | change)


@pytest.mark.parametrize("micro", [2, 8])
def test_a_count_that_does_not_match_the_loss_is_pointed_at(micro):
    layout = config(pipe=2, micro=micro)
    with pytest.raises(AssertionError, match="MISMATCH: `count` does not match the loss"):
        verify(layout, count=None)
    verify(layout, count=None, check_count=False)


def test_a_random_loss_is_not_held_against_its_count():
    def noisy(model, batch):
        return language_loss(model, batch) * (1 + torch.rand(()))

    assert "`count` was not checked" in verify(config(), loss=noisy)


class PythonsDraws(Block):
    def forward(self, hidden):
        return super().forward(hidden) * random.uniform(0.5, 1.5)


class OwnDraws(Block):
    scales = itertools.cycle([1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6])

    def forward(self, hidden):
        return super().forward(hidden) * next(self.scales)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (PythonsDraws, "MISMATCH: blocks.2 draws from Python's `random`"),
        (OwnDraws, "does not repeat, first at blocks.2"),
    ],
)
def test_a_block_that_does_not_repeat_is_pointed_at(kind, message):
    with pytest.raises(AssertionError, match=message):
        verify(config(pipe=2), **with_third_block(kind))


def test_a_wrong_gradient_names_the_first_parameter(monkeypatch):
    real = linear.weight_and_bias_gradients

    def faulty(layer, gradient, *rest):
        return real(layer, gradient * (1.001 if gradient.shape[-1] == 16 else 1), *rest)

    monkeypatch.setattr(linear, "weight_and_bias_gradients", faulty)
    with pytest.raises(AssertionError, match="first parameter that differs is blocks.0.up.weight"):
        verify(config(pipe=2))


def test_a_wrong_update_names_the_first_weight(monkeypatch):
    def rate(self, group, rate):
        return rate * (1.01 if self._topology.rank else 1)

    monkeypatch.setattr(Optimizer, "_rate", rate)
    with pytest.raises(AssertionError, match="first weight that differs is blocks.3.norm.weight"):
        verify(config(pipe=2, layers_per_stage=[3, 1]))


def test_a_few_blocks_of_a_model_that_is_never_whole_are_enough():
    def loss(model, batch):
        assert len(model.blocks) == 2
        return language_loss(model, batch)

    layout, plan = config(2, 2, layers_per_stage=[20, 20]), PLAN | {"blocks.39.up": "column"}
    report = verify(layout, lambda: lambda: Language(40), loss, keep_blocks=2, shard=plan)
    assert "first 2 blocks" in report


def test_keeping_a_few_blocks_leaves_the_callers_settings_alone():
    settings = SimpleNamespace(num_hidden_layers=4)

    def build():
        model = Language(settings.num_hidden_layers)
        model.config = settings
        return model

    def loss(model, batch):
        assert model.config.num_hidden_layers == len(model.blocks) == 2
        return language_loss(model, batch)

    verify(config(), lambda: build, loss, keep_blocks=2)
    assert settings.num_hidden_layers == 4


def test_the_ranks_errors_are_raised():
    with pytest.raises(mt.UserError, match="'nowhere' in shard matches no module"):
        verify(config(tensor=2), shard={"nowhere": "row"})
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        verify(config(pipe=2), loss=lambda model, batch: F.relu(1 / 0))
    with pytest.raises(mt.UserError, match="nothing was verified"):
        mt.verify(Language(), language_loss, config(), [])
    with pytest.raises(mt.UserError, match="keep_blocks is -1"):
        verify(config(), keep_blocks=-1)


def command(folder, *words):
    line = [sys.executable, "-m", "megatrain", "verify", *map(str, words)]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=200)


def test_the_command_verifies_a_workload_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    flags = ["--set=trainer.save_dir=saved", "--steps=2", "--keep-blocks=2"]
    done = command(tmp_path / "work", ROOT / "configs/gpt-tiny.yml", *flags)
    assert done.returncode == 0 and "Verified." in done.stdout, done.stdout + done.stderr
    assert "not checked" not in done.stdout and not list((tmp_path / "work").iterdir())


def test_every_engine_of_a_script_that_exits_by_itself_is_judged(monkeypatch, capsys):
    for module in (mt, mt.engine):
        monkeypatch.setattr(module, "Engine", mt.Engine)

    def job():
        for count in (None, labelled):
            mt.Engine(Language(), language_loss, config(), count=count).train_step(BATCHES[0])
        sys.exit(0)

    with pytest.raises(SystemExit, match="1"):
        run_verified(job, 3, None, True)
    assert re.findall("Failed|Verified", capsys.readouterr().out) == ["Failed", "Verified"]


def test_a_scripts_clean_up_changes_no_verdict(monkeypatch, capsys):
    for module in (mt, mt.engine):
        monkeypatch.setattr(module, "Engine", mt.Engine)

    def job():
        engine = mt.Engine(Language(), language_loss, config(overrides=["trainer.save_dir=saved"]))
        try:
            engine.train_step(BATCHES[0])
        finally:
            assert "Failed." in capsys.readouterr().out
            engine.save(engine.config.trainer.save_dir)
            sys.exit(0)

    with pytest.raises(SystemExit, match="1"):
        run_verified(job, 1, None, True)


SCRIPT = """
import torch, megatrain as mt
from torch.nn.utils.rnn import pad_sequence
rows = [torch.arange(1 + n % 7) for n in range(64)]
def loss(model, ids):
    return torch.nn.functional.cross_entropy(model(ids.abs()).mT, ids, ignore_index=-1)
model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))
engine = mt.Engine(model, loss, mt.Config.from_launcher())
for batch in engine.loader(rows, collate_fn=lambda rows: pad_sequence(rows, True, -1)):
    engine.train_step(batch)
    engine.save("saved")
"""


def test_the_command_fails_a_script_with_status_1(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "config.yml").write_text(
        "runner: {script: train.py, max_restarts: 2}\nscheduler: {learning_rate: 0.1}\n"
        "topology: {data_parallel_size: 2, global_batch_size: 8}\ntrainer: {train_epochs: 1}"
    )
    done = command(tmp_path, "config.yml")
    assert done.returncode == 1 and done.stdout.count("`count` does not match") == 1, done.stderr
    assert not (tmp_path / "saved").exists()
