"""Where a workload's text comes from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PositiveFloat

from megatrain.config.section import Section


class TextSource(Section):
    """One entry of a weighted list of texts."""

    path: Path
    """A text file, a JSON-lines file or a folder of them."""

    weight: PositiveFloat | None = None
    """Its share of the samples, relative to the other weights. Default: by its size."""


def _as_sources(given: Any) -> Any:
    entries = given if isinstance(given, list | tuple) else [given]
    return [e if isinstance(e, Mapping | TextSource) else {"path": e} for e in entries]


def _weighted_alike(sources: tuple[TextSource, ...]) -> tuple[TextSource, ...]:
    if not sources:
        raise ValueError("the list is empty. Name a file or a folder.")
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("only some entries have a weight. Give each of them one, or none.")
    return sources


Texts = Annotated[
    tuple[TextSource, ...], BeforeValidator(_as_sources), AfterValidator(_weighted_alike)
]
