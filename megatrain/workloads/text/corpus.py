"""Reads documents from text files, JSON lines and folders of them."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from megatrain import heartbeat
from megatrain.errors import UserError
from megatrain.textfiles import read_lines, read_text
from megatrain.workloads.cache import digest

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *_JSON_SUFFIXES)
_NOT_TEXT = (".gz", ".bz2", ".xz", ".zst", ".zip", ".parquet", ".pdf", ".docx")

log = logging.getLogger("megatrain")


@dataclass(frozen=True)
class Corpus:
    """A text file is one document, and so is each record of JSON. No files: Python's reference."""

    name: str
    files: tuple[Path, ...]
    text_key: str
    fingerprint: str

    @classmethod
    def at(cls, path: Path, text_key: str = "text") -> "Corpus":
        files = tuple(_files_in(path)) if path.is_dir() else (path,)
        if path.suffix.lower() in _NOT_TEXT and not path.is_dir():
            raise UserError(f"{path} is not plain text. Unpack it, or convert it to text.")
        parts = [part for file in files for part in (file, _is_json(file))]
        return cls(str(path), files, text_key, digest([text_key, *parts]))

    @classmethod
    def default(cls) -> "Corpus":
        return cls("the Python language reference", (), "", digest(sorted(topics.items())))

    def documents(self) -> Iterator[Iterator[str]]:
        """Each document's lines that are not blank, with their white space made plain."""
        if not self.files:
            yield from (_tidy(topics[name].split("\n")) for name in sorted(topics))
        for path in self.files:
            if _is_json(path):
                yield from (_tidy(text.splitlines()) for text in _json_texts(path, self.text_key))
            else:
                yield _tidy(read_lines(path, what="corpus"))

    def lines(self) -> Iterator[str]:
        return (line for document in self.documents() for line in document)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _tidy(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        heartbeat.beat()
        if words := line.split():
            yield " ".join(words)


def _files_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    texts = sorted(path for path in found if path.suffix.lower() in ("", *_SUFFIXES))
    if not texts:
        raise UserError(
            f"The folder {folder} holds no text. Its files must end in {', '.join(_SUFFIXES)} or "
            "have no suffix; name any other file by its own path."
        )
    if others := sorted(set(found) - set(texts)):
        log.warning(
            "Passing over %d file(s) that are not text, such as %s.", len(others), others[0]
        )
    return texts


def _json_texts(path: Path, key: str) -> Iterator[str]:
    for place, record in _json_records(path):
        text = record.get(key) if isinstance(record, dict) else record
        if text is None and isinstance(record, dict) and key in record:
            continue
        if not isinstance(text, str):
            has = f" Its fields are {', '.join(record)}." if isinstance(record, dict) else ""
            raise UserError(
                f"corpus {path}, {place}: there is no text in a field {key!r}.{has} "
                "Set data.text_key to the field that holds the text."
            )
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield text.encode(errors="replace").decode()


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    lines = ((n, line) for n, line in enumerate(read_lines(path, what="corpus"), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            whole = _parsed(read_text(path, what="corpus"), path, 1)
            records = whole if isinstance(whole, list) else [whole]
            yield from ((f"record {n}", record) for n, record in enumerate(records, 1))
            return
        yield f"line {number}", _parsed(line, path, number)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"corpus {path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). "
            "Write one JSON object a line, or name the file .txt if it is plain text."
        ) from None
