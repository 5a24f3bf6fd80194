"""`megatrain check`."""

import json
from typing import Any

import click

from megatrain.cli.options import config_options, load_config


@click.command()
@config_options
def check(**source: Any) -> None:
    """Check CONFIG and print it, resolved, as JSON.

    Sizes are derived for the hosts that the config lists. No data is read and no host is contacted.
    """
    from megatrain.launch.plan import make_plan

    config = load_config(**source)
    if config.runner.hostsfile is not None or config.runner.hosts:
        config = make_plan(config).config
    click.echo(json.dumps(config.to_dict(), indent=2))
