"""One checkpoint on disk, open for reading."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatrain.checkpoint import values
from megatrain.checkpoint.boxes import Box
from megatrain.checkpoint.errors import DamagedError
from megatrain.checkpoint.manifest import Manifest, read_manifest
from megatrain.checkpoint.source import Source, StoredBox
from megatrain.checkpoint.tensorfile import DTYPES, TensorType

_TIED_AS = {"ema": "model"}


class Checkpoint:
    """Opening checks the manifest; the boxes are checked as they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest: Manifest = read_manifest(path)
        self.step = self.manifest.step

    def check_files(self, names: Iterable[str] | None = None) -> None:
        """Check the length and header of these shard files, or of all."""
        for name in self.manifest.shards if names is None else names:
            shard, path = self.manifest.shards[name], self.path / name
            if not path.is_file():
                raise DamagedError(f"{path} is missing.")
            size = path.stat().st_size
            if size != shard.size:
                raise DamagedError(f"{path} has {size} bytes, but {shard.size} were written.")
            with path.open("rb") as file:
                if zlib.crc32(file.read(min(shard.header_size, size))) != shard.header_crc32:
                    raise DamagedError(f"{path} is damaged: its header fails the checksum.")

    def source(self, part: str) -> Source:
        """The tensors stored as `part/NAME`, under every name that they go by."""
        prefix = f"{part}/"
        paths = {name: self.path / name for name in self.manifest.shards}
        types, boxes = {}, {}
        for key, tensor in self.manifest.tensors.items():
            if key.startswith(prefix):
                name = key.removeprefix(prefix)
                types[name] = TensorType(DTYPES[tensor.dtype], tensor.shape)
                boxes[name] = [
                    StoredBox(Box(box.offset, box.size), paths[box.file], box.start, box.crc32)
                    for box in tensor.boxes
                ]
        for alias, name in self.aliases(part).items():
            if name in types:
                types[alias], boxes[alias] = types[name], boxes[name]
        return Source(self.path, types, boxes)

    def aliases(self, part: str) -> dict[str, str]:
        """The further names of tied tensors, each with the name under which it is stored."""
        return dict(self.manifest.state.get("aliases", {}).get(_TIED_AS.get(part, part), {}))

    def value(self, *keys: str) -> Any:
        """The entry of the manifest's `state` at this path, with its tensors; None if absent."""
        encoded: Any = self.manifest.state
        for key in keys:
            encoded = encoded.get(key) if isinstance(encoded, dict) else None
        return values.decode(encoded, self.source(values.PART))

    def files(self) -> dict[str, bytes]:
        """What the registered `Files` objects held."""
        found: dict[str, bytes] = {}
        for name in self.manifest.state.get("registered", {}):
            files = self.value("registered", name, values.FILES_KEY) or {}
            if not isinstance(files, dict) or not all(type(f) is bytes for f in files.values()):
                raise DamagedError(f"The manifest in {self.path} holds bad files under {name!r}.")
            found |= files
        return values.Files(found).files
