"""Quantities with units. They are parsed once, at the edge: time to picoseconds, sizes to bytes."""

import re
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, overload

from pydantic import BeforeValidator, Field

if TYPE_CHECKING:
    from numpy.typing import NDArray

PS_PER_NS = 10**3
PS_PER_US = 10**6
PS_PER_S = 10**12

_DECIMAL = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_PREFIXES = _DECIMAL | _BINARY
_DAYS = {"d": 1, "day": 1, "days": 1, "y": 365, "year": 365, "years": 365}
_TIME = {"ps": 1, "ns": 10**3, "us": 10**6, "µs": 10**6, "μs": 10**6, "ms": 10**9, "s": 10**12}
_TIME |= {"min": 60 * PS_PER_S, "h": 3600 * PS_PER_S}
_LONG_TIME = _TIME | {name: days * 86400 * PS_PER_S for name, days in _DAYS.items()}
_SIZE = {prefix + name: scale for prefix, scale in _PREFIXES.items() for name in ("B", "byte", "bytes")}
_RATE_BITS = {
    prefix + name: scale * bits
    for prefix, scale in _PREFIXES.items()
    for name, bits in {"b/s": 1, "bps": 1, "bit/s": 1, "bits/s": 1, "B/s": 8, "Bps": 8, "byte/s": 8}.items()
}
_FLOPS = {prefix + name: scale for prefix, scale in _DECIMAL.items() for name in ("FLOP/s", "FLOPS")}
_MILLIMETRES = {"mm": 1, "cm": 10, "m": 1000, "km": 10**6}
_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([^\d\s.,].*)?")
_EXPONENT = re.compile(r"\d{1,9}(\.\d{0,9})?[eE]\+?\d\d?")
# Leaves room to add quantities in the packet core's 64-bit integers.
_LARGEST = 2**60
_LONGEST = 64


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: "NDArray[Any]", divisor: "int | NDArray[Any]") -> "NDArray[Any]": ...
@overload
def ceil_div(dividend: int, divisor: "NDArray[Any]") -> "NDArray[Any]": ...
def ceil_div(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up. It stays exact for integers that are too large for a float."""
    return -(-dividend // divisor)


def parse_quantity(value: object, units: dict[str, int], example: str, largest: int = _LARGEST) -> Decimal:
    """`value` in the base unit of `units`. Zero alone needs no unit. Raises ValueError with the fix."""
    text = str(value).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        raise ValueError(f"'{text[:_LONGEST]}' is not a quantity; write a number and a unit, such as '{example}'")
    number, unit = Decimal(match[1].replace("_", "")), (match[2] or "").replace(" ", "")
    if number < 0:
        raise ValueError(f"'{value}' is negative; write a value such as '{example}'")
    if not unit:
        if number == 0:
            return number
        raise ValueError(f"{value} has no unit; write it as in '{match[1]} {example.split()[1]}'")
    if unit not in units:
        alike = {scale: name for name, scale in reversed(units.items()) if name.lower() == unit.lower()}
        spellings = " or ".join(f"'{match[1]} {name}'" for name in alike.values())
        if len(alike) > 1:
            raise ValueError(f"'{value}' is ambiguous, since b means bits and B bytes; write {spellings}")
        raise ValueError(f"'{unit}' is not a unit for this key; write {spellings or f'one as in {example!r}'}")
    if number * units[unit] > largest:
        raise ValueError(f"'{value}' is too large; write a value such as '{example}'")
    return number * units[unit]


def parse_time_ps(value: object) -> int:
    return round(parse_quantity(value, _TIME, "250 ns"))


def parse_long_time_ps(value: object) -> int:
    """Of a fleet's life, which the packet core never sees."""
    return round(parse_quantity(value, _LONG_TIME, "720 h", 2**100))


def parse_bytes(value: object) -> int:
    return round(parse_quantity(value, _SIZE, "4096 B"))


def parse_rate_Bps(value: object) -> float:
    rate_Bps = float(parse_quantity(value, _RATE_BITS, "200 Gb/s") / 8)
    if rate_Bps < 1000:
        raise ValueError(f"'{value}' is too slow to simulate; write a rate such as '200 Gb/s'")
    return rate_Bps


def parse_flops(value: object) -> float:
    return float(parse_quantity(value, _FLOPS, "989 TFLOP/s"))


def parse_length_m(value: object) -> float:
    return float(parse_quantity(value, _MILLIMETRES, "3 m") / 1000)


def _format(value: float, units: dict[str, float], digits: int) -> str:
    name = next((name for name, scale in units.items() if abs(value) >= scale), list(units)[-1])
    return f"{value / units[name]:.{digits}g} {name}"


def format_time(time_ps: float, digits: int = 6) -> str:
    return _format(time_ps, {"h": 3.6e15, "s": 1e12, "ms": 1e9, "us": 1e6, "ns": 1e3}, digits)


def format_bytes(size_bytes: float, digits: int = 6) -> str:
    if size_bytes < 10_000 and size_bytes % 1024:
        return f"{size_bytes:.0f} B"
    if size_bytes % 1024 == 0 and size_bytes % 1000:
        return _format(size_bytes, {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}, digits)
    return format_decimal_bytes(size_bytes, digits)


def format_decimal_bytes(size_bytes: float, digits: int = 6) -> str:
    """For totals that stand side by side, of which one may be a multiple of 1024 by chance."""
    return _format(size_bytes, {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}, digits)


def format_rate(rate_Bps: float, digits: int = 6) -> str:
    return _format(rate_Bps * 8, {"Tb/s": 1e12, "Gb/s": 1e9, "Mb/s": 1e6}, digits)


def _number(value: object) -> object:
    """YAML 1.1 reads 1e4 as text."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _probability(value: object) -> object:
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) and len(value) <= _LONGEST else None
    return float(Decimal(match[1].replace("_", "")) / 100) if match and match[2] == "%" else _number(value)


Time = Annotated[int, BeforeValidator(parse_time_ps)]
LongTime = Annotated[int, BeforeValidator(parse_long_time_ps)]
Size = Annotated[int, BeforeValidator(parse_bytes)]
Rate = Annotated[float, BeforeValidator(parse_rate_Bps)]
Flops = Annotated[float, BeforeValidator(parse_flops)]
Length = Annotated[float, BeforeValidator(parse_length_m)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Number = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Probability = Annotated[float, Field(ge=0, le=1), BeforeValidator(_probability)]
