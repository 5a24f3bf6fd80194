import json
import runpy
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from megatrain import Config, UserError
from megatrain.cli import commands
from megatrain.config.documents import parse_yaml, read_document
from megatrain.config.json_schema import json_schema
from megatrain.config.workloads import WORKLOADS
from tests.tiny_run import logged

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yml"))
EDITOR = Draft202012Validator(json_schema())


def run(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False).stdout


@pytest.mark.parametrize("name", [*WORKLOADS, "script"])
def test_a_starter_is_a_valid_config_with_a_comment_on_each_key(tmp_path, name):
    path = tmp_path / "a new folder" / "né.yml"
    assert f"megatrain launch '{path}'" in run("init", name, "-o", path)
    assert (Config.from_file(path).for_world(8).workload or "script") == name
    lines = path.read_text().splitlines()
    for before, line in zip(lines, lines[1:], strict=False):
        assert ": " not in line or "# " in line or before.strip().startswith("# ")
    schema = json.loads(path.with_name(lines[0].partition("$schema=")[2]).read_text())
    assert schema == json.loads(run("schema"))
    EDITOR.validate(read_document(path))


def test_the_script_that_it_names_is_written_and_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("init", "script", "-o", "my job/config.yml")
    script = Config.from_file("my job/config.yml").runner.script
    words = [str(script), "my job/config.yml", "--set", "trainer.train_iterations=60"]
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(str(script), run_name="__main__")
    first, *_, last = logged(tmp_path / "runs" / "script")
    assert last["step"] == 60 and last["loss"] < 0.7 * first["loss"]
    script.write_text("mine")
    run("init", "script", "-o", "my job/other.yml")
    assert script.read_text() == "mine"


def test_it_writes_over_nothing_and_suggests_the_near_name(tmp_path):
    (path := tmp_path / "mine.yml").write_text("mine")
    with pytest.raises(UserError, match="stays as it is"):
        run("init", "-o", path)
    with pytest.raises(UserError, match="cannot be written"):
        run("init", "-o", path / "inside.yml")
    with pytest.raises(UserError, match="Did you mean bert-mlm"):
        run("init", "BERT_MLM", "-o", tmp_path / "new.yml")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def test_the_schema_takes_every_ready_config_as_written_and_as_resolved():
    Draft202012Validator.check_schema(EDITOR.schema)
    for path in CONFIGS:
        EDITOR.validate(read_document(path))
        EDITOR.validate(Config.from_file(path).to_dict())


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("topology: {tensor_parallel_size: 2, data_parallel_size: null}", True),
        ("optimizer: {zero: true, groups: [{params: '*.bias'}]}", True),
        ("runner: {env: {A: 1}, docker_config: {docker_mounts: [/a, [/b, /c]]}}", True),
        ("trainer: {skip_steps: null, ignore_keys_in_checkpoint: [head]}", True),
        ("{workload: gpt, data: {train: [a, b]}, architecture: {n_layer: 2}}", True),
        ("{runner: {script: a.py}, data: {anything: 1}, logger: null}", True),
        ("presets: {short: {trainer: {train_iterations: 1}}}", True),
        ("presets: {short: {trainer: {iterations: 1}}}", False),
        ("topology: {pipe_schedule: fastest}", False),
        ("optimizer: {zero_stage: 4}", False),
        ("{workload: gpt, data: {mask_probability: 0.1}}", False),
        ("workload: bert", False),
    ],
)
def test_the_schema_and_the_config_agree(text, valid):
    document = parse_yaml(text, "it") | {"scheduler": {"learning_rate": 1}}
    assert EDITOR.is_valid(document) == valid
    try:
        Config.from_dict(document, preset=next(iter(document.get("presets", [None]))))
    except UserError:
        assert not valid
    else:
        assert valid


def test_odd_names_give_no_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("init", "-o", "~nobody-here.yml")
    assert Path("~nobody-here.yml").is_file()
    for name, message in ("x" * 300 + ".yml", "too long"), ("new/", "End it in .yml"):
        with pytest.raises(UserError, match=message):
            run("init", "-o", name)
