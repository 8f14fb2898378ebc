"""From a file or preset to one document, with `extends`, named parts and overrides applied."""

from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from fabricsim.files.paths import home_expanded, is_file, is_folder
from fabricsim.files.versions import check_format
from fabricsim.spec import presets
from fabricsim.spec.document import Document, Key, RangedSource, leaves, parse_document, parse_value, read_document
from fabricsim.spec.errors import InputError
from fabricsim.spec.merge import WHOLE_MAPPINGS, merge, spell_out
from fabricsim.spec.recognise import peer_topology, refuse_known_format

FORMAT = 1
MAX_EXTENDS = 32

# Keys whose value may be the name of a preset or file, or a mapping that `extends` one.
_PARTS = {"framing": "framing", "accelerator": "accelerator", "library": "library", "engine": "engine"}
_PARTS |= {"fabric": "network", "scale_out": "network"}
# Keys that hold a path, relative to the file that gives it, and whether it must be one.
_PATHS = {"trace": True, "file": True, "expert_load": True, "workload": False}
# Keys that hold a preset's name or a path, of a file that is read when the run starts.
_FILES = {"model": "model", "draft_model": "model", "verifier_model": "model", "calibration": "calibration"}
_FILES["recorded_on"] = "accelerator"

Source = str | Path | Mapping[str, Any]


def resolve(kind: str, source: Source) -> Document:
    """The whole document for a preset's name, a path, or a mapping in the file's form."""
    if isinstance(source, Mapping):
        return _inherit(kind, Document(f"<{kind}>", {"name": kind} | _plain(source)), Path(), ())
    if not isinstance(source, str | PathLike):
        raise InputError(f"{kind}: expected a preset's name, a path or a mapping, not {type(source).__name__}")
    try:
        path = presets.find(kind, source)
    except LookupError as error:
        raise InputError(str(error)) from None
    return _load(kind, path, ())


def resolve_inside(holder: Document, key: Key, data: Mapping[str, Any], name: str, folder: Path) -> Document:
    """A workload that another document spells out under `key`."""
    places = {inner[len(key) :]: place for inner, place in holder.places.items() if inner[: len(key)] == key}
    return _inherit("workload", Document(holder.place(key), {"name": name} | _plain(data), places), folder, ())


def override(document: Document, key: str, value: Any) -> None:
    """Apply one `--set`. Text is read as YAML, so 'true', '1e-9' and '{kind: pfc}' mean what they say."""
    label = "--set"
    parts = key.split(".")
    value = parse_value(value, f"{label} {key}") if isinstance(value, str) else _plain(value)
    value = _nest(document.data, parts, value, f"{label} {key}")
    keys = [tuple(parts[:length]) for length in range(1, len(parts) + 1)]
    change = Document(label, value, {key: label for key in keys if key == keys[-1] or not _holds(document.data, key)})
    merge(document, change, _expand(change, Path(), ()))


def _holds(data: Any, key: Key) -> bool:
    for part in key:
        if not isinstance(data, dict) or part not in data:
            return False
        data = data[part]
    return True


def _nest(current: Any, parts: list[str], value: Any, label: str) -> Any:
    """The change that sets `parts`. A list is replaced whole, so one item's change carries the others."""
    if not parts:
        return value
    if not isinstance(current, list):
        inner = current.get(parts[0]) if isinstance(current, dict) else None
        change = {parts[0]: _nest(inner, parts[1:], value, label)}
        if parts[0] in WHOLE_MAPPINGS and len(parts) > 1 and isinstance(inner, dict):
            change[parts[0]] = inner | change[parts[0]]
        return change
    if not parts[0].isdigit() or int(parts[0]) >= len(current):
        raise InputError(f"{label}: '{parts[0]}' is not an item of that list; use 0 to {len(current) - 1}")
    index = int(parts[0])
    item = _nest(current[index], parts[1:], value, label)
    if parts[1:] and isinstance(current[index], dict):
        item = current[index] | item
    return [*current[:index], item, *current[index + 1 :]]


def _plain(value: Any) -> Any:
    """A copy of a Python value in the form that a file would give."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, str | Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if hasattr(value, "__iter__") else value


@lru_cache(maxsize=256)
def _read_preset(path: Path, label: str, modified_ns: int) -> Document:
    """A study loads the same presets thousands of times, and parsing them is most of that."""
    return parse_document(path.read_text(encoding="utf-8"), label)


def read_own_or_peers(kind: str, path: Path) -> Document:
    """A user's file. Another simulator's topology stands for its conversion."""
    if not peer_topology(path):
        refuse_known_format(path)
        return read_document(path)
    from fabricsim.spec.peers import read_peer

    found = read_peer(path)
    assert found is not None
    if kind != "topology":
        raise InputError(f"{path}: this is a topology of {found.peer}, where a {kind} is expected; check the order")
    return Document(str(path), _plain(found.as_topology(path)))


def _load(kind: str, path: Path, chain: tuple[Path, ...]) -> Document:
    if (label := presets.label_of(path)) == str(path):
        document = read_own_or_peers(kind, path)
    else:
        preset = _read_preset(path, label, path.stat().st_mtime_ns)
        document = Document(label, deepcopy(preset.data), dict(preset.places))
    document.data.setdefault("name", path.stem)
    return _inherit(kind, document, path.parent, (*chain, path.resolve()))


def _load_named(kind: str, name: Any, by: Document, key: Key, folder: Path, chain: tuple[Path, ...]) -> Document:
    if not isinstance(name, str):
        raise by.error(key, f"expected the name of a {kind} preset or a path, not '{name}'")
    try:
        path = presets.find(kind, name, folder)
    except LookupError as error:
        raise by.error(key, str(error)) from None
    if path.resolve() in chain:
        raise by.error(key, f"'{name}' leads back to this file; break the cycle")
    if len(chain) >= MAX_EXTENDS:
        raise by.error(key, f"passes the limit of {MAX_EXTENDS} files that extend each other")
    return _load(kind, path, chain)


def _inherit(kind: str, document: Document, folder: Path, chain: tuple[Path, ...]) -> Document:
    check_format(document.place(("format",)), document.data.pop("format", FORMAT), FORMAT)
    sources = document.data.pop("sources", None) or {}
    if not isinstance(sources, dict):
        raise document.error("sources", "expected a mapping from dotted keys to where their values come from")
    cited: dict[Key, str] = {tuple(key.split(".")): str(text) for key, text in sources.items()}
    ranges = document.data.pop("ranges", None) or {}
    parent = document.data.pop("extends", None)
    base = Document("") if parent is None else _load_named(kind, parent, document, ("extends",), folder, chain)
    base.label = document.label
    # A source given for a mapping covers the values that this file gives inside it.
    for key, _ in leaves(document.data):
        covering = [key[:length] for length in range(len(key), 0, -1) if key[:length] in cited]
        if covering and key[-1] != "extends":
            document.sources[key] = cited[covering[0]]
    merge(base, document, _expand(document, folder, chain))
    _attach_ranges(base, ranges)
    return base


def _attach_ranges(document: Document, ranges: Any) -> None:
    """A range travels with its value's source, so a changed value loses both."""
    if not isinstance(ranges, dict):
        raise document.error("ranges", "expected a mapping, as in {fabric.link.latency: [50 ns, 200 ns]}")
    for name, values in ranges.items():
        key = tuple(str(name).split("."))
        if not _holds(document.data, key):
            raise document.error(("ranges", name), "this file and those that it extends give no such key; give it")
        if not isinstance(values, list) or len(values) < 2 or any(isinstance(each, dict | list) for each in values):
            raise document.error(("ranges", name), "expected the least and the most, as in [50 ns, 200 ns], or choices")
        document.sources[key] = RangedSource.of(document.sources.get(key, "assumed"), values)


def _expand(document: Document, folder: Path, chain: tuple[Path, ...]) -> frozenset[Key]:
    """Spell out shorthands, paths and named parts in place. Returns the keys that named a part."""
    named: set[Key] = set()

    def visit(mapping: dict[str, Any], key: Key) -> None:
        for name in mapping:
            inner = (*key, name)
            if name in WHOLE_MAPPINGS or name == "columns":
                # Its keys are the user's own words, even one called `transport`.
                continue
            if inner == ("failures",) and _names_topology(mapping[name]):
                mapping[name] = _failures_of(mapping[name], document, folder, chain)
                continue
            value = mapping[name] = spell_out(name, mapping[name])
            if _part_kind(inner) and (isinstance(value, str) or (isinstance(value, dict) and "extends" in value)):
                mapping[name] = _expand_part(document, inner, value, folder, chain)
                named.add(inner)
            elif name in _PATHS and isinstance(value, str):
                path = folder / home_expanded(value)
                if is_file(path) or (inner[-2:] == ("requests", "file") and is_folder(path)):
                    mapping[name] = str(path)
                elif _PATHS[name]:
                    raise document.error(inner, f"no such file: {path}; paths are relative to this file")
            elif name in _FILES and isinstance(value, str):
                try:
                    mapping[name] = str(presets.find(_FILES[name], value, folder))
                except LookupError as error:
                    raise document.error(inner, str(error)) from None
            elif isinstance(value, dict):
                visit(value, inner)
            elif name == "failures" and isinstance(value, list):
                for number, entry in enumerate(value):
                    visit(entry if isinstance(entry, dict) else {}, (*inner, number))

    visit(document.data, ())
    if "jobs" in document.data:
        document.folders[("jobs",)] = folder
    return frozenset(named)


def _names_topology(value: Any) -> bool:
    """Any other name is that of a fault trace."""
    return isinstance(value, str) and Path(value).suffix.lower() in ("", ".yaml", ".yml")


def _failures_of(name: str, document: Document, folder: Path, chain: tuple[Path, ...]) -> Any:
    other = _load_named("topology", name, document, ("failures",), folder, chain)
    if "failures" not in other.data:
        raise document.error("failures", f"{name} has none; list them here, or name one that has, as sue-288-copper")
    for own, notes in ((document.places, other.places), (document.sources, other.sources)):
        own.update({key: note for key, note in notes.items() if key[0] == "failures"})
    return other.data["failures"]


def _part_kind(key: Key) -> str:
    return "library" if key[-2:-1] == ("libraries",) else _PARTS.get(str(key[-1]), "")


def _expand_part(document: Document, key: Key, value: Any, folder: Path, chain: tuple[Path, ...]) -> Any:
    changes = dict(value) if isinstance(value, dict) else {"extends": value}
    part = _load_named(_part_kind(key), changes.pop("extends"), document, key, folder, chain)
    if _part_kind(key) == "network":
        del part.data["name"]
    own = {inner[len(key) :]: place for inner, place in document.places.items() if inner[: len(key)] == key}
    change = Document(document.place(key), changes, own)
    merge(part, change, _expand(change, folder, chain))
    document.places = {key + inner: place for inner, place in part.places.items()} | document.places
    document.sources = {key + inner: text for inner, text in part.sources.items()} | document.sources
    return part.data


def fill_part(document: Document, key: Key, name: str) -> None:
    """Give `key` the preset `name` where the document leaves it out."""
    if _holds(document.data, key[:-1]) and not _holds(document.data, key):
        holder = document.data
        for part in key[:-1]:
            holder = holder[str(part)]
        if isinstance(holder, dict):
            holder[str(key[-1])] = _expand_part(document, key, name, presets.ROOT, ())
