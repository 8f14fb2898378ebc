"""A parameter: a key of a scenario that holds a number, which a study can vary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel

from fabricsim.spec.base import file_key
from fabricsim.spec.describe import format_value
from fabricsim.spec.errors import InputError


@dataclass(frozen=True)
class Parameter:
    # The spec's attribute, whose name gives the unit of `value`.
    attribute: str
    # None where the scenario leaves it out.
    value: float | None
    whole: bool

    @property
    def is_count(self) -> bool:
        return self.whole and file_key(self.attribute) == self.attribute

    def text(self, value: float) -> str:
        """`value` as a file would spell it, with its unit."""
        if self.attribute == "rate":
            return f"{value:g}/s"
        return format_value(self.attribute, round(value) if self.whole else float(value))


def _types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types(argument)


def parameters_of(spec: BaseModel, prefix: str = "") -> dict[str, Parameter]:
    """Every key that holds a number, or could."""
    found: dict[str, Parameter] = {}
    for attribute, value in spec:
        field = type(spec).model_fields[attribute]
        key, types = prefix + (field.alias or attribute), list(_types(field.annotation))
        if isinstance(value, BaseModel):
            found |= parameters_of(value, key + ".")
        elif isinstance(value, tuple):
            for number, item in enumerate(value):
                found |= parameters_of(item, f"{key}.{number}.") if isinstance(item, BaseModel) else {}
        elif type(value) in (int, float) or (value is None and (int in types or float in types)):
            found[key] = Parameter(attribute, value, float not in types)
    return found


def parse_share(value: str | float) -> float:
    """'5%' or 0.05."""
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < (1e6 if text.endswith("%") else 1):
        raise InputError(f"--within: '{value}' is not a margin; write a percentage, such as '5%'")
    return share
