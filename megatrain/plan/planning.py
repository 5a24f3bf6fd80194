"""From a config and a number of devices to a plan."""

from collections.abc import Callable

import torch

from megatrain.config import Config
from megatrain.errors import UserError
from megatrain.plan import costs
from megatrain.plan.job import job_of
from megatrain.plan.machine import read_cluster
from megatrain.plan.measured import measure
from megatrain.plan.output import Plan
from megatrain.plan.search import USABLE, micro_batch_sizes, rank_layouts


def make_plan(
    config: Config, devices: int, cluster_name: str | None, run_script: Callable[[Config], None]
) -> Plan:
    cluster = read_cluster(cluster_name) if cluster_name else None
    torch.set_num_threads(1)  # The ranks that measure are forked, which a pool would not survive.
    job = job_of(config, run_script)
    if cluster is None:
        machine, found = measure(job, config, devices, micro_batch_sizes(config))
    else:
        machine = cluster.machine(str(cluster_name))
        sizes = list(costs.tensor_sizes(job, config, devices, cluster.devices_per_host))
        found = costs.described(job, config, cluster, sizes)
    ranking = rank_layouts(config, found, machine, devices)
    if ranking.smallest is None:
        raise UserError(
            f"No layout of {devices} devices divides this model and its global batch of "
            f"{config.topology.global_batch_size}. Choose a topology.global_batch_size that is a "
            "multiple of the devices."
        )
    if not ranking.fitting:
        raise UserError(
            f"No layout fits: the smallest needs {sum(ranking.smallest.memory) / 2**30:.1f} GiB, "
            f"and a device has room for {USABLE * machine.memory / 2**30:.1f}. Use more devices, "
            "or set optimizer.offload."
        )
    return Plan(config, machine, ranking, found.depends_on_batch)
