"""Tokens on disk, in Megatron's indexed format.

PREFIX.bin holds the tokens end to end. PREFIX.idx holds a header, each sequence's length and first
byte, and the first sequence of each document, followed by the number of sequences.
"""

import bisect
import shutil
import struct
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megatrain.errors import UserError

SUFFIXES = (".bin", ".idx")
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of a token, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1


def prefix_of(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in SUFFIXES else path


def beside(prefix: Path, suffix: str) -> Path:
    """Not `with_suffix`, which would take a dot in the name for the start of one."""
    return Path(f"{prefix}{suffix}")


def are_at(path: Path) -> bool:
    return path.suffix in SUFFIXES or (not path.is_file() and beside(path, ".idx").is_file())


class TokenFile:
    """A pair of files, mapped into memory."""

    def __init__(self, path: Path) -> None:
        self.prefix = prefix_of(path)
        self._bin, self._idx = (beside(self.prefix, suffix) for suffix in SUFFIXES)
        try:
            with self._idx.open("rb") as file:
                header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
            sizes = self._bin.stat().st_size, self._idx.stat().st_size
        except OSError as error:
            raise UserError(
                f"{error.filename} cannot be read: {error.strerror}. Token files come in pairs, "
                "PREFIX.bin and PREFIX.idx."
            ) from None
        magic, version, code, self._sequences, self._entries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
            raise self._damaged("is not an index of tokens in Megatron's format")
        self._type = np.dtype(_TYPES[code])
        if sizes[1] < _HEADER.size + 12 * self._sequences + 8 * self._entries:
            raise self._damaged("is cut short")
        if not (self._sequences and self._entries and sizes[0]):
            raise self._damaged("lists no tokens")
        lengths, starts, _ = self._index
        end = int(starts[-1]) + int(lengths[-1]) * self._type.itemsize
        if starts[0] or end != sizes[0]:
            raise self._damaged(f"lists {end:,} bytes, but {self._bin} has {sizes[0]:,}")

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self._bin, self._type, "r")

    def document_starts(self, start: int, stop: int) -> list[int]:
        """The places between `start` and `stop`, both left out, at which a document begins."""
        _, starts, firsts = self._index

        def place(sequence: int) -> int:
            if not 0 <= sequence <= len(starts):
                raise self._damaged("lists a document that it does not have")
            inside = sequence < len(starts)
            return int(starts[sequence]) // self._type.itemsize if inside else len(self.tokens)

        # Not np.searchsorted, which would copy these arrays whole, as they are not aligned.
        low = bisect.bisect_right(firsts, start, key=place)
        high = bisect.bisect_left(firsts, stop, low, key=place)
        found = sorted(set(map(place, firsts[low:high])))
        if found and not start < found[0] <= found[-1] < stop:
            raise self._damaged("lists its documents out of order")
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files again."""
        return {key: value for key, value in vars(self).items() if key not in ("tokens", "_index")}

    @cached_property
    def _index(self) -> tuple[Any, Any, Any]:
        count = self._sequences
        parts = (("<i4", 0, count), ("<i8", 4 * count, count), ("<i8", 12 * count, self._entries))
        lengths, starts, firsts = (
            np.memmap(self._idx, kind, "r", _HEADER.size + at, (n,)) for kind, at, n in parts
        )
        return lengths, starts, firsts

    def _damaged(self, how: str) -> UserError:
        return UserError(f"{self._idx} {how}. Copy both files again, or run `megatrain prepare`.")


def write(
    prefix: Path, passages: Iterable[tuple[list[int], bool]], vocabulary: int
) -> tuple[int, int]:
    """Each passage is tokens, and whether they end a document. Gives the documents and tokens."""
    code = 8 if vocabulary < 65500 else 4  # Megatron's own rule
    kind = np.dtype(_TYPES[code])
    sequences = documents = written = start = 0
    with (
        beside(prefix, ".bin").open("wb") as tokens,
        beside(prefix, ".idx").open("wb") as index,
        tempfile.TemporaryFile(dir=prefix.parent) as starts,
        tempfile.TemporaryFile(dir=prefix.parent) as firsts,
    ):
        index.seek(_HEADER.size)
        firsts.write(struct.pack("<q", 0))
        for ids, ends in passages:
            tokens.write(np.array(ids, kind).tobytes())
            written += len(ids)
            if ends:
                for first in range(start, written, _LONGEST_SEQUENCE):
                    index.write(struct.pack("<i", min(written - first, _LONGEST_SEQUENCE)))
                    starts.write(struct.pack("<q", first * kind.itemsize))
                    sequences += 1
                firsts.write(struct.pack("<q", sequences))
                documents, start = documents + 1, written
        _append(index, starts, firsts)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + 1))
    return documents, written


def _append(target: BinaryIO, *parts: Any) -> None:
    for part in parts:
        part.seek(0)
        shutil.copyfileobj(part, target)
