"""`manifest.json`: where each box of each tensor lies, and all state that is not a tensor."""

import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    NonNegativeInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from megatrain.checkpoint.errors import CheckpointError, DamagedError
from megatrain.checkpoint.tensorfile import DTYPES, DtypeCode, Shape

FORMAT = "megatrain-checkpoint"
FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
SHARD_PATTERN = r"shard-[0-9]+\.safetensors"
_MAX_MANIFEST_BYTES = 2**30

# The pattern is what keeps a manifest from naming a file outside its folder.
ShardName = Annotated[str, StringConstraints(pattern=f"^{SHARD_PATTERN}$")]


class Shard(BaseModel):
    size: NonNegativeInt
    header_size: NonNegativeInt
    header_crc32: int


class BoxEntry(BaseModel):
    file: ShardName
    start: NonNegativeInt
    offset: Shape
    size: Shape
    crc32: int


class TensorEntry(BaseModel):
    dtype: DtypeCode
    shape: Shape
    boxes: list[BoxEntry]


class Index(BaseModel):
    """What one rank wrote, or all of them."""

    shards: dict[ShardName, Shard] = {}
    tensors: dict[str, TensorEntry] = {}


class _State(BaseModel):
    """The parts that every reader relies on."""

    aliases: dict[str, dict[str, str]] = {}
    registered: dict[str, Any] = {}


class Manifest(Index):
    step: NonNegativeInt
    state: dict[str, Any]

    @field_validator("state")
    @classmethod
    def _state_has_its_parts(cls, state: dict[str, Any]) -> dict[str, Any]:
        _State.model_validate(state)
        return state

    @model_validator(mode="after")
    def _boxes_fit(self) -> "Manifest":
        for name, tensor in self.tensors.items():
            if sum(math.prod(box.size) for box in tensor.boxes) != math.prod(tensor.shape):
                raise ValueError(f"the boxes of {name} do not add up to its shape")
            if not all(self._fits(box, tensor) for box in tensor.boxes):
                raise ValueError(f"a box of {name} lies outside its tensor or its file")
        return self

    def _fits(self, box: BoxEntry, tensor: TensorEntry) -> bool:
        end = box.start + math.prod(box.size) * DTYPES[tensor.dtype].itemsize
        sides = zip(box.offset, box.size, tensor.shape, strict=True)
        in_file = box.file in self.shards and end <= self.shards[box.file].size
        return in_file and all(at + size <= whole for at, size, whole in sides)


def merge(step: int, state: dict[str, Any], parts: Iterable[Index]) -> Manifest:
    """Join the ranks' indexes, and make sure that together they hold every tensor whole."""
    shards: dict[str, Shard] = {}
    tensors: dict[str, TensorEntry] = {}
    for part in parts:
        shards.update(part.shards)
        for name, tensor in part.tensors.items():
            known = tensors.setdefault(name, tensor)
            if (known.dtype, known.shape) != (tensor.dtype, tensor.shape):
                raise CheckpointError(f"the ranks differ on the dtype or shape of {name}")
            if known is not tensor:
                known.boxes += tensor.boxes
    try:
        return Manifest(step=step, state=state, shards=shards, tensors=tensors)
    except ValidationError as error:
        raise CheckpointError(_first_fault(error)) from error


def manifest_text(manifest: Manifest) -> str:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, "step": manifest.step}
    content |= {"state": manifest.state} | manifest.model_dump(include={"shards", "tensors"})
    content["crc32"] = checksum(content)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def checksum(content: dict[str, Any]) -> int:
    """Covers the values and not the spacing, so that a reformatted manifest is still whole."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    content = _read_json(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DamagedError(f"{path} is damaged, or is not a megatrain manifest.")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this megatrain reads up to version "
            f"{FORMAT_VERSION}. Upgrade megatrain."
        )
    if content.pop("crc32", None) != checksum(content):
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise DamagedError(f"{path} is damaged: {_first_fault(error)}.") from error


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_MANIFEST_BYTES >> 20} MiB")
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is cut short or damaged: {error}.") from error


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    return f"{place}: " * bool(place) + fault["msg"].removeprefix("Value error, ")
