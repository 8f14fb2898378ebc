"""The values of a config, and which of its keys have been read."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fabricsim.files.json_files import read_json
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import Count, Index

# Lists of every expert's matrices take several megabytes.
MAX_CONFIG_BYTES = 2**26
_COUNT, _INDEX, _FLAG = TypeAdapter(Count), TypeAdapter(Index), TypeAdapter(bool)


def read_mapping(path: Path) -> dict[str, Any]:
    # Transformers writes Infinity into some keys that are not read here.
    return read_json(path, MAX_CONFIG_BYTES, "a Hugging Face config.json", finite=False)


class Config:
    """A key counts as understood once it has been asked for. Several keys in one call are names of the same thing."""

    def __init__(self, path: Path, data: dict[str, Any], prefix: str = "") -> None:
        self.path, self._prefix = path, prefix
        self.data = {key: value for key, value in data.items() if value is not None}
        self.family = str(data.get("model_type")).strip().lower().removesuffix("_text")
        self._read: set[str] = set()
        self._parts: dict[str, Config] = {}
        self._missing: list[str] = []

    def error(self, key: str, message: str) -> InputError:
        return InputError(f"{self.path}: {self._prefix}{key}: {message}")

    def given(self, *keys: str) -> str | None:
        """The first of `keys` that has a value."""
        self._read.update(keys)
        return next((key for key in keys if key in self.data), None)

    def value(self, *keys: str) -> Any:
        return self.data.get(self.given(*keys) or "")

    def text(self, *keys: str) -> str:
        """In lower case, and empty if it is not given."""
        return str(self.value(*keys) or "").strip().lower()

    def number(self, *keys: str, default: int | None = None) -> int:
        """One that is missing gives 1 and is reported later, since a key that is not understood may be the cause."""
        if not (key := self.given(*keys)):
            if default is None:
                self._missing.append(keys[0])
            return 1 if default is None else default
        value = self.data[key]
        # Some families repeat a number for each layer.
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        try:
            return (_COUNT if default is None else _INDEX).validate_python(value)
        except ValidationError:
            raise self.error(key, f"must be a positive whole number, not '{str(value)[:40]}'") from None

    def flag(self, *keys: str, default: bool = False) -> bool:
        if not (key := self.given(*keys)):
            return default
        try:
            return _FLAG.validate_python(self.data[key])
        except ValidationError:
            raise self.error(key, f"must be true or false, not '{str(self.data[key])[:40]}'") from None

    def items(self, key: str) -> list[Any]:
        value = self.value(key)
        if value is not None and not isinstance(value, list):
            raise self.error(key, f"must be a list, not '{str(value)[:40]}'")
        return value or []

    def by_layer(self, key: str, layers: int, choices: Collection[Any] | None = None) -> list[Any]:
        """From a list, or text with a letter for each layer. Entries past the last are multi-token prediction's."""
        entries = list(value) if isinstance(value := self.value(key), str) else self.items(key)
        if 0 < len(entries) < layers:
            raise self.error(key, f"has {len(entries)} entries for {layers} layers; give one for each")
        for entry in entries[:layers]:
            if choices is None and not (type(entry) is int and entry >= 0):
                raise self.error(key, f"must list whole numbers, not '{str(entry)[:40]}'")
            if choices is not None and (isinstance(entry, list | dict) or entry not in choices):
                known = ", ".join(map(str, choices))
                raise self.error(key, f"this kind of layer is not modelled: '{str(entry)[:40]}'; use {known}")
        return entries[:layers]

    def part(self, key: str) -> "Config":
        """A mapping within, which is empty if it is not given."""
        if not isinstance(value := self.value(key) or {}, dict):
            raise self.error(key, f"must be a mapping, not '{str(value)[:40]}'")
        return self._parts.setdefault(key, Config(self.path, value, f"{self._prefix}{key}."))

    def unread(self) -> Iterator[tuple["Config", str]]:
        yield from ((self, key) for key in self.data if key not in self._read)
        for part in self._parts.values():
            yield from part.unread()

    def check_complete(self) -> None:
        if self._missing:
            raise self.error(self._missing[0], "missing; give the config.json of a decoder-only transformer")
        for part in self._parts.values():
            part.check_complete()
