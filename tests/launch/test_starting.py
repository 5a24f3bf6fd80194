"""What the ranks are given, by every runner."""

import os
import pty
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import pytest

from tests.launch.sites import everywhere, on

ARGUMENTS = [
    "--note=two words",
    '{"a": [1, "b"]}',
    "",
    "it's",
    "$HOME;*",
    "%h %n %%",
    "--set",
    "é\n\udcff",
]
VALUE = "a (b) 'c' \"d\" e=f $HOME `id` %h\nnext é"


@everywhere
def test_d2_d3_d9_arguments_variables_and_places(site):
    (site.folder / ".deepspeed_env").write_text("# shared\nFROM_FILE='a b'\n")
    script = "report(argv=sys.argv[1:], env=dict(os.environ), cwd=os.getcwd())"
    job = site.run(
        script,
        "--",
        *ARGUMENTS,
        slots=(1, 3),
        env={"NCCL_NOTE": VALUE, "ASKED_FOR": VALUE},
        runner={"env": {"GIVEN": VALUE, "ASKED_FOR": None}},
    )
    assert job.status == 0, job.stderr
    assert [report["rank"] for report in job.reports] == [0, 1, 2, 3]
    for report in job.reports:
        env = report["env"]
        assert (report["argv"], report["cwd"]) == (ARGUMENTS, str(site.folder))
        assert env["NCCL_NOTE"] == env["GIVEN"] == env["ASKED_FOR"] == VALUE
        assert (env["FROM_FILE"], env["WORLD_SIZE"]) == ("a b", "4")
        # The hosts' first interface is a container bridge, which leads nowhere.
        meeting = ("127.0.0.1", "lo") if site.runner == "local" else ("node1", "eth0")
        assert (env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"]) == meeting
    places = [r["env"]["LOCAL_RANK"] + r["env"]["LOCAL_WORLD_SIZE"] for r in job.reports]
    assert " ".join(places) == ("04 14 24 34" if site.runner == "local" else "01 03 13 23")


@on("local", "pdsh_docker")
def test_secrets_reach_the_ranks_but_no_command_line_and_no_port_is_open(site):
    script = """
        report(key=os.environ["WANDB_API_KEY"], config=open(os.environ["MEGATRAIN_CONFIG"]).read())
        ready()
        while not os.path.exists("done"):
            time.sleep(0.02)
    """
    job = site.start(script, logger={"wandb_api_key": "hush-1"}, runner={"env": {"T": "hush-2"}})
    site.pid(0), site.pid(1)
    for process in site.processes():
        assert "hush" not in " ".join(process.cmdline())
        with (
            open(f"/proc/{process.pid}/net/tcp") as v4,
            open(f"/proc/{process.pid}/net/tcp6") as v6,
        ):
            listening = {
                f"socket:[{row[9]}]" for row in map(str.split, [*v4, *v6]) if row[3] == "0A"
            }
        for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
            with suppress(FileNotFoundError):
                assert os.readlink(descriptor) not in listening
    (site.folder / "done").touch()
    job.finish()
    assert [report["key"] for report in job.reports] == ["hush-1"] * 2
    assert "hush" not in job.reports[0]["config"] + job.stderr


def test_a_script_gets_its_typed_config_with_the_sizes_that_were_given(site):
    script = """
        import megatrain as mt
        class Width(mt.Section):
            width: int
        class Mine(mt.Config):
            architecture: Width
        config = Mine.from_launcher()
        sizes = config.topology
        report(width=config.architecture.width, place=sizes.global_rank,
               batch=sizes.global_batch_size, given=sizes.was_given("global_batch_size"))
    """
    job = site.run(script, "--set", "architecture.width=7", topology={"micro_batch_size": 5})
    assert job.reports[1] == {"rank": 1, "width": 7, "place": 1, "batch": 10, "given": False}


def test_files_in_the_working_directory_hide_no_module_of_the_launchers(site):
    (site.folder / "megatrain").mkdir()
    (site.folder / "tokenize.py").write_text("raise ImportError('the wrong tokenize')")
    (site.folder / "helper.py").write_text("VALUE = 3")
    job = site.run("import helper; report(value=helper.VALUE)", slots=(1,))
    assert job.reports == [{"rank": 0, "value": 3}], job.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@on("local", "ssh")  # the cluster's hosts are one machine
def test_each_rank_has_its_own_cores(site, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = "report(cpus=list(os.sched_getaffinity(0)), threads=os.environ['OMP_NUM_THREADS'])"
    first, second = site.run(script).reports
    assert not set(first["cpus"]) & set(second["cpus"])
    assert 1 <= int(first["threads"]) <= len(first["cpus"])


def test_ranks_on_gpus_keep_all_cores(site, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = "report(cpus=sorted(os.sched_getaffinity(0)), threads=os.environ['OMP_NUM_THREADS'])"
    first, second = site.run(script, env={"CUDA_VISIBLE_DEVICES": "0,1"}).reports
    assert first["cpus"] == second["cpus"] == sorted(os.sched_getaffinity(0))
    assert int(first["threads"]) <= max(1, len(first["cpus"]) // 2)


def test_d10_ranks_use_only_the_visible_devices(site):
    script = """
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        report(device=visible[int(os.environ["LOCAL_RANK"])])
    """
    env = {"CUDA_VISIBLE_DEVICES": "4,6"}
    assert [report["device"] for report in site.run(script, env=env).reports] == ["4", "6"]
    job = site.run(script, env=env, slots=(3,))
    assert (job.status, job.stdout) == (2, "")
    assert "only 2 GPU(s) are visible (CUDA_VISIBLE_DEVICES=4,6)" in job.last_words


def test_more_ranks_than_gpus_start_if_they_may_share(site):
    script = 'report(local_rank=os.environ["LOCAL_RANK"])'
    env = {"CUDA_VISIBLE_DEVICES": "4"}
    job = site.run(script, "--set=runner.share_gpus=true", env=env, slots=(2,))
    assert [report["local_rank"] for report in job.reports] == ["0", "1"]


def test_d6_two_jobs_at_once_and_a_port_that_is_taken(site):
    script = """
        import socket
        port = int(os.environ["MASTER_PORT"])
        with socket.create_server(("127.0.0.1", port)):
            open(sys.argv[1], "w").close()
            while not os.path.exists(sys.argv[2]):
                time.sleep(0.02)
        report(port=port)
    """
    jobs = [site.start(script, "--", *names, slots=(1,)) for names in ("ab", "ba")]
    assert [job.finish().status for job in jobs] == [0, 0]
    assert jobs[0].reports != jobs[1].reports
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = site.run("report()", runner={"master_port": port})
    assert (job.status, job.stdout) == (2, "")
    assert f"port {port} cannot be used" in job.last_words


def test_two_jobs_cannot_name_one_port_even_before_either_listens(site):
    first = site.start(
        "report(port=os.environ['MASTER_PORT']); ready(); time.sleep(99)", slots=(1,)
    )
    site.pid(0)
    while not first.reports:
        time.sleep(0.05)
    second = site.run("", runner={"master_port": int(first.reports[0]["port"])})
    assert second.status == 2 and first.process.poll() is None


@on("local", "pdsh", "slurm")
def test_output_arrives_whole_and_in_order(site):
    script = """
        for i in range(300):
            print(RANK, i, "é@megatrain." * i)
        sys.stderr.write(f"end {RANK}")
    """
    job = site.run(script)
    for rank in "01":
        lines = [line for line in job.stdout.splitlines() if line.startswith(rank)]
        assert lines == [f"{rank} {i} {'é@megatrain.' * i}" for i in range(300)]
        assert f"end {rank}" in job.stderr.splitlines()


@on("local", "pdsh")
def test_rank_0_draws_its_bar_when_the_launcher_is_on_a_terminal(site):
    script = """
        from tqdm import tqdm
        for _ in tqdm(range(3), disable=None, mininterval=0, desc=f"bar{RANK}"):
            time.sleep(0.05)
    """
    ours, theirs = pty.openpty()
    job = site.run(script, streams={"stdout": theirs, "stderr": theirs})
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert job.status == 0
    assert "\rbar0:  33%" in screen and "\rbar0: 100%" in screen and "bar1" not in screen


@on("ssh")
def test_a_reader_that_pauses_does_not_end_the_job(site):
    script = "ready(); print(('x' * 99 + '\\n') * 30000, end='')"
    job = site.start(
        script, runner={"host_timeout_seconds": 2}, streams={"stdout": subprocess.PIPE}
    )
    site.pid(0)
    time.sleep(3.5)
    assert len(job.process.stdout.read()) == 6_000_000
    assert job.finish().status == 0


@on("pdsh", "ssh")
def test_d7_every_remote_call_uses_the_ssh_port(site, tmp_path):
    recorder = tmp_path / "ssh"
    recorder.write_text(f'#!/bin/sh\necho "$*" >>"$0.log"\nexec {shutil.which("ssh")} "$@"\n')
    recorder.chmod(0o755)
    script = "report(port=os.environ['SSH_CONNECTION'].split()[3])"
    job = site.run(
        script, runner={"ssh_port": 2222}, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert [report["port"] for report in job.reports] == ["2222"] * 2
    assert [call[:8] for call in (tmp_path / "ssh.log").read_text().splitlines()] == [
        "-p 2222 "
    ] * 2


@on("pdsh")
def test_without_pdsh_ssh_is_used(site, tmp_path):
    (tmp_path / "ssh").symlink_to(shutil.which("ssh"))
    for program in ("sh", "id", "realpath", "cat", "ip", "mount"):  # for runner/test-cluster
        (tmp_path / program).symlink_to(shutil.which(program, path=os.defpath + ":/usr/sbin:/sbin"))
    job = site.run("report()", env={"PATH": str(tmp_path)})
    assert (job.status, len(job.reports)) == (0, 2)
    assert "pdsh is not installed" in job.stderr


@on("pdsh_docker")
def test_each_host_has_a_container_of_its_own_that_is_removed(site, tmp_path):
    before = len(site.cluster.docker_calls())
    mounts = [[str(tmp_path), "/data"], str(site.cluster.folder)]
    job = site.start("ready(); time.sleep(99)", runner={"docker_config": {"docker_mounts": mounts}})
    site.pid(0), site.pid(1)
    runs = site.cluster.docker_calls()[before:]
    assert len({call["name"] for call in runs}) == 2
    for call in runs:
        assert call["sudo"] and call["network"] == call["ipc"] == "host"
        assert call["workdir"] == str(site.folder)
        assert call["mount"] == [mounts[0], [mounts[1]] * 2, [str(site.folder)] * 2]
    # With its client gone, --rm is not seen through, and the host's script must remove it.
    clients = [p for p in site.processes() if "docker.py run" in " ".join(p.cmdline())]
    clients[0].kill()
    assert job.finish().status == 1
    assert not list((site.cluster.folder / "home" / "containers").iterdir())
