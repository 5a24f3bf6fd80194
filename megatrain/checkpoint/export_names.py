"""The names under which weights are exported, where another library spells them otherwise."""

from collections.abc import Mapping

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from megatrain.checkpoint.errors import CheckpointError
from megatrain.checkpoint.rearranged import Patch
from megatrain.checkpoint.tensorfile import Shape, TensorType

NAMES_FILE = "export_names.json"
FORM_FILE = "export_form.json"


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


class Rearranged(BaseModel, extra="forbid"):
    """An exported tensor, made of boxes of the weights. Elements that no patch gives are zero.

    It is `optional` if the weights also load as they are.
    """

    shape: Shape
    patches: list[Patch] = Field(min_length=1)
    optional: bool = False


_FORM = TypeAdapter(dict[str, Rearranged])


def form_bytes(form: dict[str, Rearranged]) -> bytes:
    return _FORM.dump_json(form)


def exported_parts(
    types: Mapping[str, TensorType], names_json: bytes, form_json: bytes, optional: bool
) -> dict[str, Rearranged]:
    """A weight listed with several names is cut into runs of rows; with none it is left out.

    The tensors of `form_json` take the place of the weights that they are made of: all of
    them with `optional`, and otherwise those that a loader needs.
    """
    names, form, parts = read_targets(names_json), _read_form(types, form_json), {}
    form = {name: each for name, each in form.items() if optional or not each.optional}
    names |= {patch.source: [] for each in form.values() for patch in each.patches}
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
            patch = Patch.whole(source, (length, *kind.shape[1:])[: len(kind.shape)])
            patch = patch._replace(corner=(first, *patch.corner[1:])[: len(kind.shape)])
            if target.transposed and len(kind.shape) == 2:
                patch = patch._replace(axes=(1, 0), size=patch.size[::-1])
            parts[uncompiled(target.name)] = Rearranged(shape=patch.size, patches=[patch])
            first += length
    return parts | form


def _read_form(types: Mapping[str, TensorType], form_json: bytes) -> dict[str, Rearranged]:
    try:
        form = _FORM.validate_json(form_json)
    except ValidationError:
        raise CheckpointError(f"{FORM_FILE} must map each name to a shape and patches.") from None
    for name, each in form.items():
        for patch in each.patches:
            if patch.source not in types:
                raise CheckpointError(f"{FORM_FILE} makes {name} of {patch.source}, not a weight.")
    return form


def uncompiled(name: str) -> str:
    """`torch.compile` adds this to the names of what it wraps, and no loader expects it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
