"""`megatrain verify`."""

import json
from typing import Any

import click

from megatrain.cli.launch import launch_options, start


@click.command()
@launch_options
@click.option(
    "--steps", type=click.IntRange(min=1), default=3, help="Updates to check. Default: 3."
)
@click.option(
    "--keep-blocks",
    metavar="N",
    type=click.IntRange(min=1),
    help="Keep only the first N blocks, of a model that is too large for one process.",
)
@click.option(
    "--check-count/--no-check-count",
    default=True,
    help="Whether to hold `count` against a whole batch's loss. Default: yes.",
)
def verify(steps: int, keep_blocks: int | None, check_count: bool, **job: Any) -> None:
    """Train a few steps on CONFIG's layout and in one plain process, and compare.

    Nothing is saved or logged. The exit status is 1 on a mismatch.
    """
    from megatrain.config.environment import VERIFY_VARIABLE

    request = json.dumps({"steps": steps, "blocks": keep_blocks, "count": check_count})
    own = [f"runner.env.{VERIFY_VARIABLE}={json.dumps(request)}", "runner.max_restarts=0"]
    job["overrides"] += tuple(own)
    start(**job)
