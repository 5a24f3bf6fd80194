"""Sentencepiece and Hugging Face tokenizers behind one interface."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from megatrain.errors import UserError
from megatrain.workloads.cache import digest
from megatrain.workloads.hub import find_file, needing_extra

SENTENCEPIECE_FILE = "tokenizer.model"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", SENTENCEPIECE_FILE)
_SETTINGS_FILE = "tokenizer_config.json"
_SPECIAL = ("[CLS]", "[SEP]", "[MASK]")


class Tokenizer(ABC):
    """`files` is all that is needed to make it again."""

    size: int
    cls: int
    sep: int
    mask: int

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        self.fingerprint = digest(part for item in sorted(files.items()) for part in item)

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, with no special ones added."""

    @abstractmethod
    def locate(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens of `text`, and the [start, stop) characters of each."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...


class SentencePieces(Tokenizer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__({SENTENCEPIECE_FILE: files[SENTENCEPIECE_FILE]})
        self._model = SentencePieceProcessor(model_proto=files[SENTENCEPIECE_FILE])
        self.size = self._pieces = self._model.get_piece_size()
        if not self.size:
            raise ValueError("it has no pieces")
        self.cls, self.sep, self.mask = map(self._special, _SPECIAL)

    def _special(self, piece: str) -> int:
        """The piece's id; a model that lacks it gets a new one after its own."""
        if (found := self._model.piece_to_id(piece)) != self._model.unk_id():
            return int(found)
        self.size += 1
        return self.size - 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode(texts)

    def locate(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found: Any = self._model.encode(text, out_type="offset_mapping")
        # A piece includes the space before its word; an answer does not.
        spans = [(stop - len(text[start:stop].lstrip()), stop) for start, stop in found["offsets"]]
        return found["ids"], spans

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([token for token in ids if token < self._pieces])


class WordPieces(Tokenizer):
    _model: Any

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        with needing_extra("A Hugging Face tokenizer"):
            import tokenizers
        if "tokenizer.json" in files:
            self._model = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        else:
            self._model = _from_word_list(files, tokenizers)
        self._model.no_padding()
        self._model.no_truncation()
        self.size = self._model.get_vocab_size()
        self.cls, self.sep, self.mask = special = list(map(self._model.token_to_id, _SPECIAL))
        if None in special:
            raise ValueError(f"BERT needs the tokens {', '.join(_SPECIAL)}")

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._model.encode(text, add_special_tokens=False).ids for text in texts]

    def locate(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._model.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


def _from_word_list(files: Mapping[str, bytes], tokenizers: Any) -> Any:
    settings = json.loads(files.get(_SETTINGS_FILE, b"{}"))
    words = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
    return tokenizers.BertWordPieceTokenizer(
        {word.removesuffix("\r"): number for number, word in enumerate(words)},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )


def from_files(files: Mapping[str, bytes], source: str) -> Tokenizer | None:
    """The tokenizer among `files`, if there is one. `source` names them in errors."""
    files = {name: files[name] for name in (*_VOCABULARIES, _SETTINGS_FILE) if name in files}
    kind = next((name for name in _VOCABULARIES if name in files), None)
    try:
        if kind is None:
            return None
        return SentencePieces(files) if kind == SENTENCEPIECE_FILE else WordPieces(files)
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises this very class
        raise UserError(
            f"{source} is not a tokenizer that can be used ({str(error).strip()[:200]}). Name a "
            "sentencepiece .model file, or the folder of a Hugging Face BERT."
        ) from None


def load(name: str, key: str) -> Tokenizer:
    """The tokenizer in a file, in a folder or on the hub. `key` is the setting that names it."""
    path = Path(name).expanduser()
    if path.is_file():
        kind = {".json": "tokenizer.json", ".txt": "vocab.txt"}.get(path.suffix, SENTENCEPIECE_FILE)
        paths, home = {kind: path}, str(path.parent.absolute())
    else:
        found = ({kind: file} for kind in _VOCABULARIES if (file := find_file(name, kind, key)))
        paths, home = next(found, {}), name
    if paths and (settings := find_file(home, _SETTINGS_FILE, key)):
        paths[_SETTINGS_FILE] = settings
    files = {kind: file.read_bytes() for kind, file in paths.items()}
    if tokenizer := from_files(files, f"{key}: {name}"):
        return tokenizer
    raise UserError(
        f"{key}: {name} has no tokenizer ({', '.join(_VOCABULARIES)}). Name one in data.tokenizer."
    )
