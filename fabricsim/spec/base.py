"""The base of every spec object, and the step from pydantic's errors to one message with a fix."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from fabricsim.spec.document import Document, Key
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.units import format_bytes, format_rate, format_time

Model = TypeVar("Model", bound=BaseModel)


def file_key(attribute: str) -> str:
    """Attributes name their unit (`latency_ps`); in a file the value carries it (`latency: 65 ns`)."""
    return re.sub(r"_(ps|bytes|Bps|flops|m)$", "", attribute)


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=file_key, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _any_letter_case(cls, data: Any) -> Any:
        """`routing: ECMP` is `routing: ecmp`."""
        if not isinstance(data, dict):
            return data
        keys = keys_of(cls)
        words = {key: value.lower() for key, value in data.items() if isinstance(value, str) and not value.islower()}
        return data | {key: word for key, word in words.items() if word in choices_in(keys.get(key))}


def choices_in(annotation: Any) -> list[Any]:
    arguments = get_args(annotation)
    return list(arguments) if get_origin(annotation) is Literal else [c for each in arguments for c in choices_in(each)]


class Stored(BaseModel):
    """A part of a JSON file that fabricsim writes. Its keys name their units, and its values are bare numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class KeyProblem(ValueError):
    """Raised by a model's validator to blame one of its keys (dotted) rather than the whole mapping."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """The keys that a file may give, with their types."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    arguments = get_args(annotation)
    for argument in arguments[:1] if get_origin(annotation) is Annotated else arguments:
        yield from models_in(argument)


def kinds_of(model: type[BaseModel]) -> tuple[str, ...]:
    return get_args(keys_of(model).get("kind"))


def _follow(model: type[BaseModel], location: Key) -> tuple[Key, type[BaseModel]]:
    """The file's key for pydantic's location, which also names union members, and the model that holds it."""
    key: list[str | int] = []
    holder, candidates = model, [model]
    for part in location:
        tagged = [candidate for candidate in candidates if part in kinds_of(candidate)]
        if len(candidates) > 1 and tagged:
            candidates = tagged
            continue
        key.append(part)
        if isinstance(part, str) and candidates:
            holder = candidates[0]
            candidates = list(models_in(keys_of(holder).get(part)))
    return tuple(key), holder


def _with_unit(model: type[BaseModel], key: str | int, bound: float) -> str:
    """Bounds are kept in picoseconds and bytes, which is not how a file gives them."""
    attribute = next((name for name, field in model.model_fields.items() if field.alias == key), "")
    formats = {"ps": format_time, "bytes": format_bytes, "Bps": format_rate}
    unit = attribute.removeprefix(f"{key}_")
    return formats[unit](bound) if bound and unit in formats else str(bound)


def _explain(model: type[BaseModel], problem: ErrorDetails) -> tuple[Key, str]:
    key, holder = _follow(model, problem["loc"])
    context, value = problem.get("ctx", {}), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return key, f"unknown key; {suggest(key[-1], keys_of(holder))}"
        case "missing":
            return key, "missing; add this key"
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"]) or [context["expected"]]
            return key, f"'{value}' is not a choice; {suggest(value, choices)}"
        case "union_tag_invalid":
            choices = re.findall(r"'([^']*)'", context["expected_tags"])
            return (*key, "kind"), f"'{context['tag']}' is not a choice; {suggest(context['tag'], choices)}"
        case "union_tag_not_found":
            return (*key, "kind"), "missing; add this key"
        case "model_type" | "model_attributes_type" | "dict_type":
            return key, f"expected a mapping such as {{key: value}}, not '{value}'"
        case "int_parsing" | "int_from_float" | "int_type":
            return key, f"must be a whole number with no unit, not '{str(value)[:80]}'"
        case "float_parsing" | "float_type":
            return key, f"must be a number with no unit, not '{str(value)[:80]}'"
        case "bool_parsing" | "bool_type":
            return key, f"must be true or false, not '{str(value)[:80]}'"
        case "less_than_equal" | "greater_than_equal" | "greater_than":
            (bound,) = context.values()
            words = problem["type"].replace("_", " ").replace("equal", "or equal to")
            return key, f"must be {words} {_with_unit(holder, key[-1], bound)}, not '{str(value)[:80]}'"
        case "too_long":
            return key, f"has {context['actual_length'] or 'too many'} entries; the limit is {context['max_length']}"
        case "value_error":
            error = context["error"]
            return (*key, *error.key.split(".")) if isinstance(error, KeyProblem) else key, str(error)
    return key, f"{problem['msg'].replace('Input should', 'must')}, not '{str(value)[:80]}'"


def first_error(model: type[BaseModel], error: ValidationError, document: Document) -> InputError:
    # A misspelt key also leaves the right one missing: report the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return document.error(*_explain(model, problem))


def validate(model: type[Model], document: Document) -> Model:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        raise first_error(model, error, document) from None
