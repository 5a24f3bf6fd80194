"""The check before the start."""

import pytest

from megatrain import __version__
from tests.launch.sites import on


def refusal(job):
    assert (job.status, job.stdout) == (2, ""), job.stderr
    assert "Traceback" not in job.stderr
    return job.last_words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hostsfile", "nowhere"], "hostsfile nowhere does not exist"),
        (["--hostsfile", "hosts"], "hostsfile hosts, line 2"),
        (["--set", "runner.script=missing.py"], "runner.script missing.py does not exist"),
        (["--set", "runner.script=null"], "Set workload, or runner.script"),
    ],
)
def test_d1_nothing_starts_after_a_mistake(site, words, message):
    (site.folder / "hosts").write_text("localhost slots=2\nlocalhost slost=1\n")
    assert message in refusal(site.run("report()", *words))


@on("pdsh", "ssh")
def test_one_table_says_what_is_wrong_where(site):
    local = site.cluster.folder / "local"
    site.cluster.do("run", "ssh", "node1", f"touch {local}/train.txt")
    job = site.run(
        "",
        runner={"hosts": ["node1:1", "node2:1", "node2:1 port=2200"], "script": None},
        topology={"data_parallel_size": 3},
        workload="bert-mlm",
        data={"train": f"{local}/train.txt"},
        trainer={"save_dir": f"{local}/new/run", "train_iterations": 1},
    )
    header, *rows = refusal(job).splitlines()[1:]
    assert header.split() == ["host", "problem"] and len(rows) == 3
    assert rows[0].startswith("node2 ") and "train.txt does not exist" in rows[0]
    assert rows[1].startswith("node2 ") and "Checkpoints need shared storage" in rows[1]
    assert rows[2].startswith("node2 (port 2200) ") and "Connection refused" in rows[2]
    assert site.cluster.do("run", "ssh", "node1", f"ls -A {local}").split() == ["train.txt"]


@on("ssh")
def test_other_versions_and_a_missing_directory_are_found(site):
    local = site.cluster.folder / "local"
    other = f"""
        mkdir -p {local}/site/torch-0.1.dist-info && cd {local}/site
        printf 'Name: torch\\nVersion: 0.1\\n' >torch-0.1.dist-info/METADATA
        echo 'import megatrain; megatrain.__version__ = "0.0.1"' >sitecustomize.py
    """
    site.cluster.do("run", "ssh", "node2", other)
    site.folder = local / "only-here"
    site.folder.mkdir()
    text = refusal(site.run("", env={"PYTHONPATH": f"{local}/site"}))
    assert "node1, node2  cannot enter the working directory" in text
    assert f"has megatrain 0.0.1. Install the launcher's {__version__}" in text
    assert "has torch 0.1, but others have 2." in text


@on("pdsh_docker")
def test_dockers_own_complaint_is_passed_on(site):
    job = site.run("", runner={"docker_config": {"docker_mounts": ["/no/such/folder"]}})
    assert "bind source path does not exist: /no/such/folder" in refusal(job)


@on("pdsh")
def test_d8_an_explicit_master_address_wins_even_when_it_is_wrong(site):
    script = "report(address=os.environ['MASTER_ADDR'])"
    job = site.run(script, runner={"master_addr": "10.77.0.1"})
    assert [report["address"] for report in job.reports] == ["10.77.0.1"] * 2
    assert "meeting at 10.77.0.1" in job.stderr
    job = site.run(script, runner={"master_addr": "172.17.0.1"})
    assert "cannot reach node1 at 172.17.0.1" in refusal(job)


@on("pdsh")
def test_d8_a_name_that_only_ssh_knows_gives_way_to_an_address_that_works(site, tmp_path):
    config = tmp_path / "ssh_config"
    config.write_text("Include /etc/ssh/ssh_config\nHost first\nHostName node1\n")
    job = site.run(
        "report(address=os.environ['MASTER_ADDR'])",
        runner={"hosts": ["first:1", "node2:1"]},
        env={"PDSH_SSH_ARGS_APPEND": f"-F {config}"},
    )
    assert [report["address"] for report in job.reports] == ["10.77.0.1"] * 2
