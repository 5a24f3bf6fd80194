"""A host's GPUs and cores, found without torch."""

import itertools
import os
import subprocess
from importlib import metadata
from pathlib import Path


def torch_version() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def visible_gpus() -> int:
    """How many GPUs a rank on this host could use."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:  # as in CUDA, the list ends at an entry that names no device
        entries = (entry.strip() for entry in listed.split(","))
        names_one = ("GPU-", "MIG-", *"0123456789")
        return len(list(itertools.takewhile(lambda entry: entry.startswith(names_one), entries)))
    if (torch_version() or "").endswith("+cpu"):
        return 0
    try:
        found = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in found.stdout.splitlines())


def physical_cores() -> list[list[int]]:
    """The CPUs that this process may use, grouped by core and ordered by socket."""
    if not hasattr(os, "sched_getaffinity"):
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            siblings = (topology / "thread_siblings_list").read_text()
        except (OSError, ValueError):
            socket, siblings = 0, str(cpu)
        cores.setdefault((socket, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def cores_name() -> str | None:
    """Equal on "hosts" that have the very same cores, as containers on one machine may."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(physical_cores())
    except OSError:
        return None


def share_cores(cores: list[list[int]], ranks: int) -> list[tuple[list[int], int]]:
    """For each rank its own CPUs and its number of threads. With too few, none is pinned."""
    if len(cores) < ranks:
        cores = [[cpu] for core in cores for cpu in core]
    each = len(cores) // ranks  # equal shares, since a step waits for the slowest rank
    shares = (cores[rank * each : (rank + 1) * each] for rank in range(ranks))
    return [([cpu for core in share for cpu in core], max(each, 1)) for share in shares]
