"""The names under which weights are exported, where another library spells them otherwise."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor

from megatrain.checkpoint.boxes import Box
from megatrain.checkpoint.errors import CheckpointError
from megatrain.checkpoint.tensorfile import TensorType
from megatrain.topology import Piece

NAMES_FILE = "export_names.json"


class Target(BaseModel, extra="forbid"):
    """A run of a weight's rows, whose length is in proportion to `share`."""

    name: str
    share: PositiveInt = 1
    transposed: bool = False


_NAMES = TypeAdapter(dict[str, list[str | Target]])


def read_targets(names_json: bytes) -> dict[str, list[Target]]:
    try:
        names = _NAMES.validate_json(names_json)
    except ValidationError:
        raise CheckpointError(f"{NAMES_FILE} must map each weight to a list of names.") from None
    return {
        source: [Target(name=each) if isinstance(each, str) else each for each in targets]
        for source, targets in names.items()
    }


class Part(NamedTuple):
    """An exported tensor of type `kind`: rows of the weight `source`, from `first_row` on."""

    source: str
    first_row: int
    transposed: bool
    kind: TensorType

    def piece(self, shape: tuple[int, ...], box: Box, values: Tensor) -> Piece:
        """`values`, a box of this tensor, as a piece of its source, which has `shape`."""
        offset = box.offset[::-1] if self.transposed else box.offset
        offset = tuple(at + self.first_row for at in offset[:1]) + offset[1:]
        return Piece(self.source, shape, offset, values.t() if self.transposed else values)


def exported_parts(types: Mapping[str, TensorType], names_json: bytes) -> dict[str, Part]:
    """A weight listed with several names is cut into runs of rows; with none it is left out."""
    names, parts = read_targets(names_json), {}
    for source, kind in types.items():
        targets, first = names.get(source, [Target(name=source)]), 0
        shares, rows = sum(target.share for target in targets), kind.shape[0] if kind.shape else 1
        if targets and rows % shares:
            raise CheckpointError(
                f"{NAMES_FILE} cuts {source}, of shape {list(kind.shape)}, into {shares} "
                "parts, which cannot be equal."
            )
        for target in targets:
            length = rows // shares * target.share
            shape = (length, *kind.shape[1:])[: len(kind.shape)]
            transposed = target.transposed and len(shape) == 2
            exported = TensorType(kind.dtype, shape[::-1] if transposed else shape)
            parts[_uncompiled(target.name)] = Part(source, first, transposed, exported)
            first += length
    return parts


def _uncompiled(name: str) -> str:
    """`torch.compile` adds this to the names of what it wraps, and no loader expects it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
