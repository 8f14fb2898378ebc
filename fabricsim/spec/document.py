"""A YAML file as plain data that remembers where each key was written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError

Key = tuple[str | int, ...]

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000

_LIMITS = f"{MAX_DEPTH} levels or {MAX_VALUES:,} values"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"map", "seq", "null", "bool", "int", "float", "str", "timestamp", "value"}
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_DECIMAL_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def leaves(data: dict[str, Any], key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value that is not itself a mapping, with its key."""
    for name, value in data.items():
        if isinstance(value, dict):
            yield from leaves(value, (*key, name))
        else:
            yield (*key, name), value


class RangedSource(str):
    """Where an assumed value comes from, with the values that it might as well have: two ends, or a few choices."""

    range: list[Any]

    @classmethod
    def of(cls, text: str, values: list[Any]) -> "RangedSource":
        source = cls(text)
        source.range = values
        return source


@dataclass
class Document:
    label: str
    data: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    # Where a value's figure comes from: "published: ...", "assumed: ...".
    sources: dict[Key, str] = field(default_factory=dict)
    # Of a mix: the folder that the paths under a key are relative to, and each job's workload.
    folders: dict[Key, Path] = field(default_factory=dict)
    parts: list["Document"] = field(default_factory=list)

    def place(self, key: Key) -> str:
        """File and line of `key`, or of the nearest mapping that should hold it."""
        prefixes = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[prefix] for prefix in prefixes if prefix in self.places), self.label)

    def error(self, key: Key | str, message: str) -> InputError:
        if isinstance(key, str):
            key = tuple(int(part) if part.isdigit() else part for part in key.split("."))
        return InputError(": ".join(filter(None, (self.place(key), dotted(key), message))))

    def forget(self, key: Key) -> None:
        """Drop the places and sources of `key` and all below it, whose value is being replaced."""
        for notes in (self.places, self.sources):
            for stale in [known for known in notes if known[: len(key)] == key]:
                del notes[stale]


class _Reader:
    """Builds plain data from YAML nodes. It constructs no objects, so a file can never run code."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.places: dict[Key, str] = {}
        self.values = 0

    def read(self, text: str) -> Any:
        try:
            self._check_extent(text)
            node = yaml.compose(text, Loader=_LOADER)
            return None if node is None else self._value(node, (), 0)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            fix = (
                "indent with spaces, not tabs"
                if re.search(r"^ *\t", text, re.MULTILINE)
                else "check indentation and brackets"
            )
            line = mark.line + 1 if mark else 1
            raise InputError(f"{self.label}:{line}: not valid YAML ({error.problem}); {fix}") from None
        except (yaml.YAMLError, UnicodeError):
            raise InputError(f"{self.label}: not a text file; give a YAML file") from None

    def _check_extent(self, text: str) -> None:
        """Stop at the limits while still parsing, before the parser recurses or builds anything."""
        depth = 0
        for count, event in enumerate(yaml.parse(text, Loader=_LOADER)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > MAX_VALUES:
                raise InputError(f"{self._place(event)}: passes the limit of {_LIMITS}; split the file")

    def _place(self, node: Any) -> str:
        return f"{self.label}:{node.start_mark.line + 1}"

    def _value(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._count(node, depth)
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            raise InputError(f"{self._place(node)}: {dotted(key)}: the tag '{node.tag}' is not allowed; remove it")
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for name, (name_node, value) in self._entries(node, key, depth).items():
                self.places[(*key, name)] = place = self._place(name_node)
                # YAML reads this as null, which would drop what is inherited when a block is commented out.
                if value.tag == _TAG + "null" and not value.value:
                    fix = "give one, remove the line, or write null to drop an inherited value"
                    raise InputError(f"{place}: {dotted((*key, name))}: has no value; {fix}")
                mapping[name] = self._value(value, (*key, name), depth + 1)
            return mapping
        if isinstance(node, yaml.SequenceNode):
            self.places |= {(*key, index): self._place(item) for index, item in enumerate(node.value)}
            return [self._value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        if isinstance(node, yaml.ScalarNode):
            # An escape such as "\ud800" gives half a character, which nothing can print.
            node.value = node.value.encode(errors="replace").decode()
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise InputError(f"{self._place(node)}: expands past the limit of {_LIMITS}; check its aliases")

    def _entries(self, node: yaml.Node, key: Key, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._place(node)}: '<<' takes a mapping, as in '<<: *anchor'")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name, value in node.value:
            self._count(name, depth)
            if name.tag == _TAG + "merge":
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(parent, key, depth + 1) | merged
            elif not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{self._place(name)}: a key must be a plain word")
            elif name.value in own:
                first = own[name.value][0].start_mark.line + 1
                where = f"{self._place(name)}: {dotted((*key, name.value))}"
                raise InputError(f"{where}: duplicate key, first given on line {first}; keep one")
            else:
                own[name.value] = (name, value)
        return merged | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        if kind == "null":
            return None
        if kind == "bool":
            return text.lower() in ("true", "yes", "on")
        # YAML 1.1 would read 010 as 8 and 1:30 as 90.
        if kind == "int" and _DECIMAL_INTEGER.fullmatch(text):
            return int(text.replace("_", ""))
        if kind == "float":
            try:
                return float(text.replace("_", ""))
            except ValueError:
                return text
        return text


def read_document(path: Path) -> Document:
    return parse_document(read_text(path, MAX_FILE_BYTES), str(path))


def parse_document(text: str, label: str) -> Document:
    reader = _Reader(label)
    # Text pasted from a web page or a chat brings hard spaces and fences.
    data = reader.read(_FENCE.sub("", text.replace("\u00a0", " ")))
    if not isinstance(data, dict):
        raise InputError(f"{reader.label}:1: expected lines of 'key: value'; `fabricsim list` names examples")
    return Document(reader.label, data, reader.places)


def parse_value(text: str, label: str) -> Any:
    """One YAML value as typed on a command line."""
    return _Reader(label).read(text)
