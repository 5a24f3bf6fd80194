import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import megatrain
from megatrain.cli import commands

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def run(*words):
    """The finished command, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "megatrain", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done, {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def check(*words):
    return json.loads(
        CliRunner().invoke(commands, ["check", *map(str, words)], catch_exceptions=False).stdout
    )


def test_help_and_version_import_nothing_heavy():
    done, imported = run("--help")
    assert "launch" in done.stdout and not imported & {"torch", "pydantic"}
    assert run("--version")[0].stdout == f"megatrain {megatrain.__version__}\n"


@pytest.mark.parametrize("words", [["check"], ["launch", "--dry-run"]])
def test_check_and_dry_run_import_no_torch(words):
    done, imported = run(*words, CONFIGS / "quickstart.yml")
    assert done.returncode == 0 and "pydantic" in imported and "torch" not in imported


def test_a_mistake_gives_status_2_and_no_traceback():
    done, _ = run("launch", CONFIGS / "quickstart.yml", "--set", "topology.global_batch_size=33")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "global_batch_size 33" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yml")), ids=lambda path: path.name)
def test_what_check_prints_is_a_config_for_the_same_run(path, tmp_path):
    resolved = check(path)
    (tmp_path / "again.json").write_text(json.dumps(resolved))
    assert check(tmp_path / "again.json") == resolved


def test_check_derives_sizes_for_the_listed_hosts():
    words = ["--set=runner.hosts=[a:4]", "--set=topology.data_parallel_size=null"]
    assert check(CONFIGS / "quickstart.yml", *words)["topology"]["data_parallel_size"] == 2


def test_the_public_names():
    assert all(getattr(megatrain, name) for name in megatrain.__all__)
    assert not hasattr(megatrain, "Engin")
