"""The files in runner/, with stand-ins for the programs that they call."""

import os
import signal
import subprocess

import pytest

from megatrain.launch.hosts import read_hostsfile
from tests.launch.sites import MEGATRAIN, ROOT, wait_until

RUNNER = ROOT / "runner"


def test_the_example_hostsfile():
    hosts = read_hostsfile(RUNNER / "hosts.example", default_slots=1)
    assert [len(host.devices) for host in hosts] == [8, 4, 8, 8, 4]


@pytest.mark.parametrize(
    ("words", "output"),
    [([], "Commands:"), (["check", "--help"], "megatrain check"), (["echo", "a  b"], "a  b\n")],
)
def test_the_entry_point_runs_our_commands_and_other_programs(words, output):
    env = os.environ | {"PATH": f"{os.path.dirname(MEGATRAIN)}:{os.defpath}"}
    assert output in subprocess.check_output([RUNNER / "entrypoint", *words], env=env, text=True)


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_the_sbatch_template_requeues_at_the_time_limit_only(tmp_path, number, requeued):
    programs = {
        "megatrain": "trap 'sleep 0.2; exit 75' USR1 TERM; sleep 0.2; touch started\n"
        "for i in $(seq 200); do sleep 0.05; done",
        "scontrol": 'echo "$*"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "12"}
    command = ["bash", RUNNER / "train.sbatch", "run.yml"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as job:
        wait_until((tmp_path / "started").exists)
        job.send_signal(number)
        assert job.communicate(timeout=20)[0] == ("requeue 12\n" if requeued else "")
    assert job.returncode == 75
