"""What a runner makes: commands that start agents."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from megatrain.launch.agent.programs import AGENT
from megatrain.launch.environment import python_path


@dataclass(frozen=True)
class Link:
    """A command on the launcher's machine that leads to the agents of one or more hosts."""

    command: list[str]

    hosts: dict[str, int]
    """Each host's index in the plan, under the label that its lines carry ("" for none)."""

    inputs: dict[int, Path] = field(default_factory=dict)
    """A named pipe to make for each host. Without them, all read the command's standard input."""


def agent_command() -> list[str]:
    """The agent under the launcher's own Python, which has the same path on every host."""
    # The rest of the environment follows in a message, but this may be needed to find the agent.
    if paths := python_path():
        return ["sh", "-c", 'PYTHONPATH=$0 exec "$@"', paths, sys.executable, *AGENT]
    return [sys.executable, *AGENT]
