"""A corpus as one stream of tokens on disk, cut into samples; and blends of several."""

import bisect
import itertools
import logging
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatrain.errors import UserError
from megatrain.workloads.cache import cached
from megatrain.workloads.text.corpus import Corpus
from megatrain.workloads.text.tokenizers import Tokenizer

_FORMAT = 1
_TOKEN = np.dtype("<i4")
_LINES_AT_ONCE = 4096

log = logging.getLogger("megatrain")


class Windows:
    """Consecutive runs of `size` tokens; the last may be shorter. `[SEP]` parts the documents."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, size: int) -> None:
        key = [_FORMAT, corpus.fingerprint, tokenizer.fingerprint]
        folder = cached("tokens", key, lambda folder: _write(corpus, tokenizer, folder / "tokens"))
        self._path, self._size = folder / "tokens", size

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self._path, _TOKEN, "r")

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file again."""
        return {"_path": self._path, "_size": self._size}

    def __len__(self) -> int:
        return math.ceil(len(self.tokens) / self._size)

    def __getitem__(self, index: int) -> Tensor:
        window = self.tokens[index * self._size : (index + 1) * self._size]
        return torch.from_numpy(np.array(window, np.int64))


def _write(corpus: Corpus, tokenizer: Tokenizer, path: Path) -> None:
    log.info("Tokenizing %s.", corpus.name)
    with open(path, "wb") as file:
        for document in corpus.documents():
            before = [tokenizer.sep] if file.tell() else []
            while lines := list(itertools.islice(document, _LINES_AT_ONCE)):
                if tokens := list(itertools.chain.from_iterable(tokenizer.encode(lines))):
                    file.write(np.array(before + tokens, _TOKEN).tobytes())
                    before = []
        if not file.tell():
            raise UserError(f"The corpus {corpus.name} holds no text. Check that it is the one.")


class Blend:
    """The samples of several datasets, in the shares that `weights` give, or else each one once.

    An epoch is just long enough to hold every sample; a dataset whose share is larger repeats.
    """

    def __init__(self, parts: Sequence[Windows], weights: Sequence[float] | None) -> None:
        counts = [len(part) for part in parts]
        if weights:
            scale = max(count / weight for count, weight in zip(counts, weights, strict=True))
            counts = [round(weight * scale) for weight in weights]
        self._parts, self._starts = parts, [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tensor:
        number = bisect.bisect_right(self._starts, index) - 1
        part = self._parts[number]
        return part[(index - self._starts[number]) % len(part)]
