"""A workload's own defaults for the sections that all workloads share."""

from collections.abc import Mapping
from typing import Any

from megatrain.config import Config
from megatrain.config.overrides import merged

Settings = Mapping[str, Mapping[str, Any]]


def with_settings(config: Config, defaults: Settings, sections: Settings | None = None) -> Config:
    """`defaults` go under what the user gave; `sections` take its place."""
    given = {name: getattr(config, name).model_dump(exclude_unset=True) for name in defaults}
    values = merged(dict(defaults), given) | dict(sections or {})
    return config.model_copy(
        update={name: type(getattr(config, name)).model_validate(v) for name, v in values.items()}
    )
