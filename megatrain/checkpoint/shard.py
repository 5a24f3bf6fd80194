"""One rank's file of a checkpoint."""

import threading
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from megatrain import heartbeat
from megatrain.checkpoint.boxes import cut_pieces
from megatrain.checkpoint.manifest import BoxEntry, Index, Shard, TensorEntry
from megatrain.checkpoint.tensorfile import TensorType, dtype_code, header_bytes, raw_bytes
from megatrain.topology import Piece

_ALIGNMENT = 64
_SPARE_BYTES = 2**20  # registered state may grow a little between saves


class Staging:
    """Host memory for a copy of this rank's pieces, kept between saves: fresh pages are slow."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._touching: threading.Thread | None = None

    def reserve(self, pieces: Sequence[Piece]) -> None:
        """Get the pages beside training, so that the first copy is as quick as the later ones."""
        if self._make_room(pieces):
            self._touching = threading.Thread(target=self._buffer.numpy().fill, args=(0,))
            self._touching.start()

    @torch.no_grad()
    def copy(self, pieces: Sequence[Piece]) -> list[Piece]:
        self._make_room(pieces)
        copies, at = [], 0
        for piece in pieces:
            live = piece.tensor
            room = self._buffer[at : at + live.nbytes].view(live.dtype).view(live.shape)
            copies.append(replace(piece, tensor=room.copy_(live, non_blocking=True)))
            at += _span(piece)
        for device in {piece.tensor.device for piece in pieces if piece.tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copies

    def _make_room(self, pieces: Sequence[Piece]) -> bool:
        """Returns whether the buffer is new."""
        if self._touching:
            self._touching.join()
        size = sum(map(_span, pieces))
        if size <= len(self._buffer):
            return False
        del self._buffer  # so that the old and the new never exist together
        pinned = any(piece.tensor.is_cuda for piece in pieces)
        self._buffer = _host_memory(size + _SPARE_BYTES, pinned)
        return True


def _span(piece: Piece) -> int:
    return -(-piece.tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _host_memory(size: int, pinned: bool) -> torch.Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    # NumPy asks for huge pages, which spares the first copy most of its page faults.
    return torch.from_numpy(np.empty(size, np.uint8))


def write_shard(path: Path, pieces: Iterable[Piece]) -> Index:
    """Write a safetensors file with one entry a box, not yet synced, and say where each lies."""
    # With the widest dtypes first, every entry is aligned.
    boxes = sorted(cut_pieces(pieces), key=lambda box: -box.tensor.element_size())
    if not boxes:
        return Index()
    header = header_bytes(
        {_key(box): TensorType(box.tensor.dtype, tuple(box.tensor.shape)) for box in boxes}
    )
    tensors: dict[str, TensorEntry] = {}
    with path.open("xb") as file:
        at = file.write(header)
        for box in boxes:
            if box.name not in tensors:
                code = dtype_code(box.name, box.tensor.dtype)
                tensors[box.name] = TensorEntry(dtype=code, shape=box.shape, boxes=[])
            data, size = raw_bytes(box.tensor), tuple(box.tensor.shape)
            tensors[box.name].boxes.append(
                BoxEntry(
                    file=path.name, start=at, offset=box.offset, size=size, crc32=zlib.crc32(data)
                )
            )
            at += file.write(data)
            heartbeat.beat()
    shard = Shard(size=at, header_size=len(header), header_crc32=zlib.crc32(header))
    return Index(shards={path.name: shard}, tensors=tensors)


def _key(box: Piece) -> str:
    if tuple(box.tensor.shape) == tuple(box.shape):
        return box.name
    return f"{box.name}[{','.join(f'{side.start}:{side.stop}' for side in box.box)}]"
