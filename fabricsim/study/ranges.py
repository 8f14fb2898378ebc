"""The values that an assumed input may have, and the one that a quantile picks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel

from fabricsim.spec import units
from fabricsim.spec.base import file_key
from fabricsim.spec.describe import format_value
from fabricsim.spec.document import Document, Key, RangedSource, dotted

# A range wider than this is drawn evenly in its logarithm, or its top decade would take nearly every draw.
LOG_ABOVE = 10

_PARSERS: dict[str, Callable[[Any], float]] = {
    "_ps": units.parse_time_ps,
    "_bytes": units.parse_bytes,
    "_Bps": units.parse_rate_Bps,
    "_flops": units.parse_flops,
    "_m": units.parse_length_m,
}


@dataclass(frozen=True)
class Range:
    # The spec's attribute, whose name gives the unit of the numbers.
    attribute: str
    # None where the key holds no number.
    stated: float | None
    # The two ends, or the choices.
    values: tuple[Any, ...]
    is_choice: bool

    def at(self, quantile: float) -> Any:
        if self.is_choice:
            return self.values[int(quantile * len(self.values))]
        low, high = self.values
        is_wide = low > 0 and high > LOG_ABOVE * low
        value = low * (high / low) ** quantile if is_wide else low + (high - low) * quantile
        return min(max(float(f"{value:.4g}"), low), high)

    def text(self, value: Any) -> Any:
        """`value` as `--set` takes it."""
        if self.stated is None:
            return value
        return format_value(self.attribute, round(value) if isinstance(self.stated, int) else float(value))

    @property
    def words(self) -> str:
        texts = [format_value("", self.text(value)) for value in self.values]
        return (" or " if self.is_choice else " to ").join(texts)

    def holds(self, value: Any) -> bool:
        return value in self.values if self.is_choice else bool(self.values[0] <= value <= self.values[1])

    def shared_with(self, other: Self) -> Self | None:
        """What both allow. Where the stated values differ, as rates do on unlike planes, in proportion to them."""
        if self.stated and other.stated and self.stated != other.stated:
            other = replace(other, values=tuple(value * self.stated / other.stated for value in other.values))
        if self.is_choice or other.is_choice:
            choices, rest = (self, other) if self.is_choice else (other, self)
            values = tuple(filter(rest.holds, choices.values))
            return replace(self, values=values, is_choice=True) if values else None
        low, high = max(self.values[0], other.values[0]), min(self.values[1], other.values[1])
        return replace(self, values=(low, high)) if low <= high else None


def value_at(spec: BaseModel, key: Sequence[str | int]) -> tuple[str, Any] | None:
    """The attribute that a key names, with its value. None if the spec has no such key."""
    attribute = ""
    value: Any = spec
    for part in key:
        if isinstance(value, BaseModel):
            attributes = {file_key(name): name for name in type(value).model_fields}
            if part not in attributes:
                return None
            attribute = attributes[str(part)]
            value = getattr(value, attribute)
        elif isinstance(value, dict) and part in value:
            attribute, value = "_bytes" if attribute == "fields" else attribute, value[part]
        else:
            return None
    return attribute, value


def _number(attribute: str, value: Any) -> float:
    for suffix, parse in _PARSERS.items():
        if attribute.endswith(suffix):
            return parse(value)
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"'{value}' is not a number; give one with no unit")
    return number


def range_of(spec: BaseModel, document: Document, key: Key) -> Range | None:
    source, found = document.sources.get(key), value_at(spec, key)
    if not isinstance(source, RangedSource) or found is None:
        return None
    attribute, stated = found
    if type(stated) not in (int, float):
        return Range(attribute, None, tuple(source.range), True)
    try:
        values = sorted(_number(attribute, value) for value in source.range)
    except ValueError as error:
        raise document.error(("ranges", dotted(key)), str(error)) from None
    if attribute == "store_size_bytes" and len(values) == 2:
        # No GPU issues a store of 181 B.
        values = sorted({*values, *(2**bits for bits in range(5, 9) if values[0] < 2**bits < values[1])})
        return Range(attribute, stated, tuple(values), True)
    return Range(attribute, stated, tuple(values), len(values) > 2)
