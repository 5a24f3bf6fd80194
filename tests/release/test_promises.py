"""Programs that were written against a release keep working, and its files keep opening.

Each folder here was recorded from a release by `tools/record-release`. Never edit one to pass.
"""

import contextlib
import io
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import megatrain as mt
from tests.release import runs, surface
from tests.workloads.tiny import WORDS, byte_pairs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/figures.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_there_is_a_release_to_compare_with():
    assert RELEASES


def test_commands_flags_and_config_keys_are_still_there(release):
    assert set((release / "names.txt").read_text().splitlines()) - set(surface.names()) == set()


def test_every_call_that_was_valid_still_is(release):
    today = surface.signatures()
    for name, before in recorded(release, "signatures").items():
        now = today[name]
        assert [each for each in before if each not in now] == [], name
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        added = [each for each in now if each not in before and not each[1].startswith("VAR")]
        assert all(default is not None for *_, default in added), name


def test_the_attributes_of_an_engine_are_still_there(pool):
    assert pool.run(1, _attributes) == [(0, True, "cpu", 0, runs.BATCH)]


def _attributes():
    engine = mt.Engine(torch.nn.Linear(2, 2), None, mt.Config.from_dict(runs.SETTINGS))
    place = engine.is_main, engine.device.type, engine.topology.rank
    return engine.global_step, *place, engine.config.topology.global_batch_size


def test_configs_mean_what_they_meant(release):
    for name, before in recorded(release, "settings").items():
        now = surface.settings(release / "configs" / name)
        assert {key: now.get(key) for key in before} == before, name


@pytest.mark.parametrize(("job", "layout"), runs.CASES)
def test_a_stopped_run_goes_on_with_the_same_losses(pool, release, tmp_path, job, layout):
    # Hugging Face models compute their rotary waves and their loss in float32 at any precision.
    # One other random draw moves a loss by more than 1e-3.
    in_float32 = layout == "float32" or job.startswith("hugging-face")
    expected = recorded(release, "figures")[f"{job} on {layout}"]
    found = runs.go_on(pool, release, job, layout, tmp_path)
    assert len(found["loss"]) == runs.STEPS - 1
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=1e-5 if in_float32 else 1e-10), name


def _run_example(folder, script, config, *overrides):
    os.chdir(folder)
    sys.path.insert(0, str(script.parent))
    sys.modules["matplotlib"] = None
    sys.dont_write_bytecode = True
    sys.argv = [script.name, str(config), *(f"--set={change}" for change in overrides)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def _losses(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def test_the_plain_loop_example_learns(pool, release, tmp_path):
    folder = release / "examples/plain_loop"
    job = tmp_path, folder / "after.py", folder / "config.yml", "trainer.train_iterations=12"
    losses = [float(line) for line in pool.run(4, _run_example, *job)[0].split()]
    assert len(losses) == 12 and losses[-1] < 0.7 * losses[0]


def test_the_digits_example_learns(pool, release, tmp_path):
    pytest.importorskip("sklearn.datasets")
    job = tmp_path, release / "examples/mlp_example/train.py", release / "configs/mlp.yml"
    pool.run(1, _run_example, *job, "trainer.train_iterations=12", "logger.log_dir=.")
    losses = _losses(tmp_path)
    assert len(losses) == 12 and losses[-1] < 0.7 * losses[0]


def test_the_hugging_face_example_learns(pool, release, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=300, num_hidden_layers=2, **sizes))
    model.save_pretrained(byte_pairs(tmp_path / "model"))
    (tmp_path / "text").write_text(" ".join(WORDS * 40))
    job = release / "examples/hugging_face/fine_tune.py", release / "configs/hugging-face.yml"
    overrides = ["architecture.pretrained=model", "data={train: text, sequence_length: 8}"]
    pool.run(2, _run_example, tmp_path, *job, *overrides, "scheduler.learning_rate=0.05")
    losses = _losses(tmp_path / "runs/hugging-face")
    assert losses[-1] < 0.9 * losses[0]
