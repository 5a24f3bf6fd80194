"""Real training: the same losses however the job is launched, stopped or restarted."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.launch.sites import OVER_WITHIN, ROOT, Site, on, wait_until

STEPS = 40
QUICKSTART = [
    str(ROOT / "configs" / "quickstart.yml"),
    *("--set", "topology={data_parallel_size: 2, global_batch_size: 16, micro_batch_size: 4}"),
    *("--set", "training.precision=float64"),
    *("--set", f"trainer.train_iterations={STEPS}"),
    *("--set", "logger.log_dir=logs"),
]


def losses(site):
    lines = (site.folder / "logs" / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


@pytest.fixture(scope="module")
def local_losses(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("local"))
    try:
        job = site.launch(*QUICKSTART).finish()
    finally:
        site.close()
    assert job.status == 0 and len(losses(site)) == STEPS, job.stderr
    return pytest.approx(losses(site), rel=1e-9)


def launch_quickstart(site, hosts, *settings):
    (site.folder / "hosts").write_text(hosts)
    flags = [f"--set={setting}" for setting in (f"runner.runner_type={site.runner}", *settings)]
    return site.launch("--hostsfile", "hosts", *QUICKSTART, *flags)


@on("ssh")
def test_d9_uneven_hosts_train_as_one_machine_does(site, local_losses):
    job = launch_quickstart(site, "node1 slots=1\nnode2 slots=3\n").finish()
    assert job.status == 0, job.stderr
    assert losses(site) == local_losses


@on("pdsh")
def test_a_run_that_loses_a_host_finishes_with_the_same_losses(site, local_losses):
    settings = ["trainer={save_dir: saved, save_interval: 4}", "runner.max_restarts=1"]
    job = launch_quickstart(site, "node[1-2] slots=2\n", *settings, "runner.host_timeout_seconds=4")
    wait_until(lambda: (site.folder / "saved" / "latest").exists() or job.process.poll())
    site.cluster.do("cut", "node1")
    try:
        job.finish()
    finally:
        site.cluster.do("mend", "node1")
    assert job.status == 0, job.stderr
    assert "lost host node1" in job.stderr and "2 rank(s) on 1 host(s)" in job.stderr
    assert "global_step" in job.stderr.partition("restart 1 of 1")[2]
    assert losses(site) == local_losses


@on("ssh")  # for the cluster's own network: torchrun listens on every interface
def test_a_job_stopped_by_a_signal_goes_on_under_torchrun(site, local_losses):
    words = [*QUICKSTART, "--set=topology.data_parallel_size=1", "--set=trainer.save_dir=saved"]
    job = site.launch(*words)
    wait_until(lambda: "step 1/" in job.stderr + job.stdout or job.process.poll())
    job.process.send_signal(signal.SIGTERM)
    assert job.finish().status == 75, job.stderr
    assert len(losses(site)) < STEPS
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = subprocess.run(
        site.cluster.command(
            "run",
            *torchrun,
            "--master-addr=127.0.0.1",
            "--master-port=29500",
            "-m",
            "megatrain",
            "launch",
            *words,
        ),
        cwd=site.folder,
        env=os.environ
        | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HOME": str(site.folder)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    assert losses(site) == local_losses


@on("pdsh")
def test_c3_the_rank_that_fails_in_forward_is_named_and_not_its_peers(site):
    """The first attempt raises; the second, a restart, is killed."""
    script = """
        import torch
        import megatrain as mt

        def loss(model, batch):
            if engine.global_step == 1 and RANK == 2:
                if os.environ["MEGATRAIN_RESTART"] == "0":
                    raise ArithmeticError("bad sample")
                ready()
                os.kill(os.getpid(), signal.SIGKILL)
            return model(batch).square().mean()

        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        engine = mt.Engine(model, loss, mt.Config.from_launcher())
        while True:
            engine.train_step(torch.ones(4, 2))
    """
    sizes = {"pipe_parallel_size": 2, "data_parallel_size": 2}
    job = site.start(
        script,
        slots=(2, 2),
        topology=sizes,
        runner={"max_restarts": 1},
        trainer={"train_iterations": 9},
    )
    site.pid(2)
    assert job.finish(OVER_WITHIN).status == 137
    first = job.stderr.partition("\nmegatrain: restart 1 of 1")[0]
    assert "rank 2 on node2 failed first" in first and first.endswith("ArithmeticError: bad sample")
    assert job.last_words.startswith("rank 2 on node2 was killed by SIGKILL")
