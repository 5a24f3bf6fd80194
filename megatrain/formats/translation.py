"""Bookkeeping for a translator, so that no key of the other file is dropped in silence."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatrain.errors import UserError


class Translation:
    """Keys are dotted paths. `take` crosses one of theirs off, and `put` writes one of ours."""

    def __init__(self, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        self.left = dict(_flattened(theirs))
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self.asked: set[str] = set()
        self._ours = dict(_flattened(ours))
        self._refusals: list[str] = []

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Their value as a `kind`: `default` if it is absent, and None if it is "auto"."""
        self.asked.add(key)
        value = self.left.pop(key, None)
        if value is None or value == "auto":
            return default if value is None else None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].split(", unable")[0].replace("Input", "it")
            self.refuse(key, f"is {json.dumps(value)}, but {expected}.")
            return None

    def under(self, section: str) -> list[str]:
        return [key for key in self.left if f"{key}.".startswith(f"{section}.")]

    def drop(self, section: str) -> None:
        for key in self.under(section):
            del self.left[key]

    def ours(self, key: str) -> Any:
        """What the native config gives for `key`, if anything."""
        return self._ours.get(key)

    def ours_under(self, section: str) -> set[str]:
        given = (key for key, value in self._ours.items() if value is not None)
        return {key.removeprefix(f"{section}.") for key in given if key.startswith(f"{section}.")}

    def put(self, key: str, value: Any) -> None:
        """None leaves the native config's value."""
        if value is not None:
            self._write(key, value)

    def clear(self, key: str, default: Any = None) -> None:
        """Undo what the native config gives for `key`."""
        if self.ours(key) is not None:
            self._write(key, default)

    def refuse(self, key: str, why: str) -> None:
        self._refusals.append(f"{key} {why}")

    def finish(self) -> tuple[dict[str, Any], list[str]]:
        if len(self._refusals) > 1:
            raise UserError("\n  ".join([f"{len(self._refusals)} problems:", *self._refusals]))
        if self._refusals:
            raise UserError(self._refusals[0])
        return self.settings, self.notes

    def _write(self, key: str, value: Any) -> None:
        *sections, name = key.split(".")
        place = self.settings
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
