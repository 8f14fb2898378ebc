"""A JSON Schema of topology and workload files, for editors.

It describes files as they are written, not as they resolve: any key may be inherited or null, a part may be a name, and
quantities are text. Rules that span keys are left to loading.
"""

from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import kinds_of, models_in
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.framing import Framing
from fabricsim.spec.kinds import KINDS, model_of
from fabricsim.spec.library import Library
from fabricsim.spec.merge import spell_out
from fabricsim.spec.ranks import parse_ranks
from fabricsim.spec.resolve import FORMAT
from fabricsim.spec.serving import Engine, parse_per_s
from fabricsim.spec.strategy import resolve_inner
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import (
    parse_bytes,
    parse_flops,
    parse_length_m,
    parse_long_time_ps,
    parse_rate_Bps,
    parse_time_ps,
)

Schema = dict[str, Any]

# What a file of each kind holds. Each may extend a preset of its kind.
FILES: dict[str, list[type[BaseModel]]] = {"topology": [Topology], "workload": list(map(model_of, KINDS))}
FILES |= {"network": [Fabric], "framing": [Framing], "accelerator": [Accelerator]}
FILES |= {"library": [Library], "engine": [Engine]}

_KIND_OF = {model: kind for kind, models in FILES.items() for model in models}
_NUMBER = r"^\s*\+?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
_EXAMPLES = {parse_time_ps: "250 ns", parse_bytes: "64 KiB", parse_rate_Bps: "200 Gb/s"}
_EXAMPLES |= {parse_flops: "989 TFLOP/s", parse_per_s: "20/s", parse_length_m: "3 m"}
_EXAMPLES |= {parse_long_time_ps: "3000 h"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
# Editors read YAML 1.2, in which these are text.
_SWITCH = {"enum": [True, False, "on", "off", "yes", "no"]}
# Choices that have other spellings too.
_FREELY_SPELT = ("fec",)


def _any_of(*choices: Schema) -> Schema:
    flat = [inner for choice in choices for inner in (choice["anyOf"] if choice.keys() == {"anyOf"} else [choice])]
    return flat[0] if len(flat) == 1 else {"anyOf": flat}


def _name(kind: str) -> Schema:
    return {"type": "string", "description": f"A {kind} preset, or a path", "examples": presets.preset_names(kind)}


def _shorthands(key: str, models: list[type[BaseModel]]) -> list[Schema]:
    """A key's short spellings, found by trying them so that they cannot drift from what loading accepts."""

    def spelt_out(value: object) -> bool:
        return not isinstance(spell_out(key, value), type(value))

    words = [kind for model in models for kind in kinds_of(model)]
    first_keys = (next(iter(model.model_fields.values())).annotation for model in models if not kinds_of(model))
    words += [word for each in first_keys if get_origin(each) is Literal for word in get_args(each)]
    if isinstance(spell_out(key, "none"), NoneType):
        words.append("none")
    if isinstance(spell_out(key, "path"), list):
        return [{"type": "string"}]
    if spelt_out(1):
        return [{"type": "integer", "minimum": 1}]
    if spelt_out(True):
        return [_SWITCH]
    words = [word for word in words if spelt_out(word)]
    if "none" in words and spelt_out(False):
        return [{"enum": [*words, False, "off"]}]
    return [{"enum": words}] if words else []


class _Builder:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def model(self, model: type[BaseModel]) -> Schema:
        name = model.__name__
        if name not in self.definitions:
            keys: Schema = {}
            self.definitions[name] = {"type": "object", "properties": keys, "additionalProperties": False}
            self.definitions[name] |= {"description": model.__doc__} if model.__doc__ else {}
            for attribute, field in model.model_fields.items():
                keys[field.alias or attribute] = self._key(field.alias or attribute, field)
            if kind := _KIND_OF.get(model):
                keys |= {"extends": _name(kind), "format": {"const": FORMAT}}
                keys["sources"] = {"type": "object", "description": "Where each dotted key's value comes from"}
                keys["ranges"] = {"type": "object", "description": "The least and most that each dotted key may be"}
            if model is Engine:
                keys["library"] = self._value("library", Library, [])
            if model is Fabric:
                keys["name"] = {"type": "string"}
        return {"$ref": f"#/definitions/{name}"}

    def _key(self, key: str, field: FieldInfo) -> Schema:
        choices = [self._value(key, field.annotation, field.metadata), {"type": "null"}]
        choices += _shorthands(key, list(models_in(field.annotation)))
        is_plain = isinstance(field.default, bool | str) or not any(_example_in(field.metadata))
        shown = is_plain and isinstance(field.default, bool | str | int | float)
        return _any_of(*choices) | ({"default": field.default} if shown else {})

    def _value(self, key: str, annotation: Any, notes: list[Any]) -> Schema:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            added = [each for note in arguments[1:] for each in getattr(note, "metadata", [note])]
            return self._value(key, arguments[0], added + notes)
        if origin in (Union, UnionType):
            return _any_of(*(self._value(key, each, notes) for each in arguments if each is not NoneType))
        if origin is Literal:
            listed = {"enum": list(arguments)}
            return _any_of(listed, {"type": "string"}) if key in _FREELY_SPELT else _any_of(listed)
        if origin is dict:
            return {
                "type": "object",
                "additionalProperties": _any_of(self._value("", arguments[1], []), {"type": "null"}),
            }
        if origin in (tuple, list):
            items = self._value("", arguments[0], [])
            is_ranks = any(getattr(getattr(note, "func", None), "func", None) is parse_ranks for note in notes)
            spelt = [{"type": "string", "examples": ["0-7", "0,4,8", "0-248:8"]}, items] if is_ranks else []
            return _any_of({"type": "array", "items": items}, *spelt)
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return _any_of(self.model(annotation), *([_name(_KIND_OF[annotation])] if annotation in _KIND_OF else []))
        if example := next(_example_in(notes), None):
            return _any_of({"type": "string", "pattern": _NUMBER + r"[^\d\s.,]", "examples": [example]}, {"const": 0})
        if annotation in (int, float):
            bounds = {
                word: getattr(note, name) for note in notes for name, word in _BOUNDS.items() if hasattr(note, name)
            }
            # YAML 1.1 reads 1e-9 as text.
            as_text = {"type": "string", "pattern": _NUMBER + ("%?$" if bounds.get("maximum") == 1 else "$")}
            return _any_of({"type": "integer" if annotation is int else "number"} | bounds, as_text)
        if annotation is Path and (kind := key.rpartition("_")[2]) in presets.FOLDERS:
            return _name(kind)
        return _SWITCH if annotation is bool else {"type": ["string", "integer"]} if annotation in (str, Path) else {}


def _example_in(notes: list[Any]) -> Iterator[str]:
    """A quantity is known by its parser."""
    return (_EXAMPLES[note.func] for note in notes if getattr(note, "func", None) in _EXAMPLES)


def json_schema(kind: str | None = None) -> Schema:
    """For one kind of file, or else for both topologies and workloads."""
    if kind is not None and kind not in FILES:
        raise InputError(f"'{kind}' is not a kind of file; {suggest(kind, FILES)}")
    resolve_inner()
    builder = _Builder()
    choices = [builder.model(model) for each in ([kind] if kind else ["topology", "workload"]) for model in FILES[each]]
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"fabricsim {kind or 'topology or workload'}",
    }
    return head | {"anyOf": choices, "definitions": builder.definitions}
