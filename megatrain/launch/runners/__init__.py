"""Ways to start the agents. A runner is a function from a plan to its links."""

import secrets
from collections.abc import Callable
from pathlib import Path

from megatrain.launch.plan import Plan
from megatrain.launch.runners import docker, pdsh, slurm, ssh
from megatrain.launch.runners.link import Link, agent_command

Runner = Callable[[Plan, list[str], Path], list[Link]]
"""Takes the plan, the agent's command on a host, and a private folder for named pipes."""

RUNNERS: dict[str, Runner] = {
    "pdsh": pdsh.links,
    "pdsh_docker": pdsh.links,
    "slurm": slurm.links,
    "ssh": ssh.links,
}


def make_links(plan: Plan, folder: Path, *, have_pdsh: bool = True) -> list[Link]:
    settings = plan.config.runner
    agent = agent_command()
    if settings.runner_type == "pdsh_docker":
        agent = docker.agent_command(settings.docker_config, job=secrets.token_hex(6))
    if plan.is_here:
        return [Link(agent, {"": 0})]
    runner = RUNNERS[settings.runner_type]
    return (ssh.links if runner is pdsh.links and not have_pdsh else runner)(plan, agent, folder)


def uses_pdsh(plan: Plan) -> bool:
    return not plan.is_here and RUNNERS[plan.config.runner.runner_type] is pdsh.links
