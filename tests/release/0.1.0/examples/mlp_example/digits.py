"""Handwritten digits as rows of 28 x 28 values in [-1, 1], with their labels."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

import megatrain as mt


def load_digits(folder: Path | None) -> tuple[TensorDataset, TensorDataset]:
    """Training and held-out digits. Where there is only one set, every fifth is held out."""
    sets = [_scikit_learn_digits()] if folder is None else _mnist(folder)
    if len(sets) == 1:
        images, labels = sets[0]
        held = torch.arange(len(labels)) % 5 == 0
        sets = [(images[~held], labels[~held]), (images[held], labels[held])]
    train, held_out = (TensorDataset(x.flatten(1) * 2 - 1, labels) for x, labels in sets)
    return train, held_out


def _scikit_learn_digits() -> tuple[Tensor, Tensor]:
    try:
        from sklearn import datasets
    except ImportError:
        raise mt.UserError(
            "With no data.train, this example needs scikit-learn: pip install scikit-learn"
        ) from None
    digits = datasets.load_digits()
    small = torch.from_numpy(digits.images).float().unsqueeze(1) / 16
    return F.interpolate(small, (28, 28), mode="bilinear"), torch.from_numpy(digits.target).long()


def _mnist(folder: Path) -> list[tuple[Tensor, Tensor]]:
    sets = []
    for part in ("train", "t10k"):
        images = _read_idx(folder, f"{part}-images", (28, 28))
        labels = _read_idx(folder, f"{part}-labels", ())
        if images is None and labels is None:
            continue
        if images is None or labels is None or len(images) != len(labels) or labels.max() > 9:
            raise mt.UserError(f"data.train: each {part} image in {folder} needs a label, 0 to 9.")
        sets.append((images.float() / 255, labels.long()))
    if not sets:
        raise mt.UserError(
            f"data.train: {folder} is not a folder of MNIST files, such as "
            "train-images-idx3-ubyte.gz. Name one, or leave the key out."
        )
    return sets


def _read_idx(folder: Path, stem: str, item: tuple[int, ...]) -> Tensor | None:
    path = min(filter(Path.is_file, folder.rglob(f"{stem}?idx?-ubyte*")), default=None)
    if path is None:
        return None
    header = struct.Struct(f">{2 + len(item)}I")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = header.unpack_from(data)
        whole = len(data) - header.size == math.prod(shape) > 0
        if magic != 0x800 + len(shape) or tuple(shape[1:]) != item or not whole:
            raise ValueError("its header and its size disagree")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise mt.UserError(f"{path} is not a whole MNIST file ({error}). Get it again.") from None
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header.size).reshape(shape))
