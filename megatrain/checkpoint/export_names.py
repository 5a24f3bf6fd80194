"""The names under which weights are exported, where another library spells them otherwise."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from megatrain.checkpoint.errors import CheckpointError
from megatrain.checkpoint.tensorfile import TensorType

NAMES_FILE = "export_names.json"
_NAMES = TypeAdapter(dict[str, list[str]])


class Part(NamedTuple):
    """An exported tensor: the box of the weight `source` that has its corner at `offset`."""

    source: str
    offset: tuple[int, ...]
    kind: TensorType


def exported_parts(types: Mapping[str, TensorType], names_json: bytes) -> dict[str, Part]:
    """A weight listed with n names is cut into n equal runs of rows; with none it is left out."""
    try:
        names = _NAMES.validate_json(names_json)
    except ValidationError:
        raise CheckpointError(f"{NAMES_FILE} must map each weight to a list of names.") from None
    parts = {}
    for source, kind in types.items():
        targets = names.get(source, [source])
        if len(targets) > 1 and (not kind.shape or kind.shape[0] % len(targets)):
            raise CheckpointError(
                f"{NAMES_FILE} cuts {source}, of shape {list(kind.shape)}, into {len(targets)} "
                "parts, which cannot be equal."
            )
        for number, target in enumerate(targets):
            shape = tuple(rows // len(targets) for rows in kind.shape[:1]) + kind.shape[1:]
            offset = tuple(number * side if dim == 0 else 0 for dim, side in enumerate(shape))
            parts[target] = Part(source, offset, TensorType(kind.dtype, shape))
    return parts
