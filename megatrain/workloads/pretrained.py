"""Reads a Hugging Face BERT, and describes ours so that an export is one."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatrain.errors import UserError
from megatrain.models.bert import BertShape
from megatrain.models.bert_names import hugging_face_names
from megatrain.textfiles import read_text
from megatrain.workloads.hub import find_file

KEY = "architecture.pretrained"
_FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}


def settings_of(model: str) -> dict[str, Any]:
    path = find_file(model, "config.json", KEY)
    if path is None:
        raise UserError(f"{KEY}: {model} has no config.json. Name a Hugging Face model.")
    settings = _read_json(path)
    for key, ours in _FIXED.items():
        if settings.get(key, ours) != ours:
            raise UserError(
                f"{KEY}: {model} has {key} {settings[key]!r}, but this workload's model has "
                f"{ours!r}. Name a plain BERT, or train this model from a script."
            )
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path, what=KEY)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{KEY}: {path} is not a JSON object ({error}). Get it again.") from None


class Weights:
    """The model's tensors under our names. Nothing is read until it is asked for."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._places: dict[str, tuple[Path, str, list[int]]] = {}
        for path in _weight_files(model):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a mapping)
                        self._places[_modern(name)] = path, name, file.get_slice(name).get_shape()
            except (SafetensorError, OSError) as error:
                raise UserError(f"{KEY}: {path} is damaged ({error}). Get it again.") from None

    def check(self, shapes: dict[str, tuple[int, ...]]) -> list[str]:
        """Refuse weights that do not fit `shapes`; return the head's parameters that they lack."""
        fresh = [name for name in shapes if not self._parts(name)]
        for name, shape in shapes.items():
            theirs = hugging_face_names(name)[0]
            if parts := self._parts(name):
                found = (sum(part[2][0] for part in parts), *parts[0][2][1:])
                problem = f"gives {name} the shape {found}, not {shape}" if found != shape else ""
            else:
                problem = "" if name.startswith("head.") else f"has no tensor {theirs}"
            if problem:
                raise UserError(
                    f"{KEY}: {self._model} {problem}. Remove the sizes that differ from this "
                    "model's from `architecture`, or name a model of those sizes."
                )
        return fresh

    def __call__(self, name: str) -> Tensor | None:
        tensors = []
        for path, theirs, _ in self._parts(name):
            # Opened each time, so that the pages read do not stay in this process's memory.
            with safe_open(path, "pt") as file:
                tensors.append(file.get_tensor(theirs))
        return torch.cat(tensors) if tensors else None

    def _parts(self, name: str) -> list[tuple[Path, str, list[int]]]:
        names = hugging_face_names(name)
        return [self._places[n] for n in names] if set(names) <= self._places.keys() else []


def _modern(name: str) -> str:
    """Older files, and those of a model with no head, spell some names differently."""
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.")) else name


def _weight_files(model: str) -> list[Path]:
    if whole := find_file(model, "model.safetensors", KEY):
        return [whole]
    index = find_file(model, "model.safetensors.index.json", KEY)
    names = sorted(set(_read_json(index).get("weight_map", {}).values())) if index else []
    paths = [path for name in names if (path := find_file(model, name, KEY))]
    if not paths or len(paths) < len(names):
        raise UserError(
            f"{KEY}: {model} lacks model.safetensors or one of its shards. Pickled weights (.bin) "
            "are never read: load them in transformers and call save_pretrained."
        )
    return paths


def export_files(shape: BertShape, class_name: str, names: Iterable[str]) -> dict[str, bytes]:
    """What makes an export a folder that transformers loads as `class_name`."""
    documents = {
        "config.json": {"architectures": [class_name], **_FIXED, **dataclasses.asdict(shape)},
        "export_names.json": {name: hugging_face_names(name) for name in names},
    }
    return {file: json.dumps(value, indent=2).encode() for file, value in documents.items()}
