"""A spec object as dotted keys and the text that a file would give for each."""

from typing import Any

from pydantic import BaseModel

from fabricsim.spec.base import file_key
from fabricsim.spec.ranks import format_runs
from fabricsim.spec.units import format_bytes, format_rate, format_time

# Rates of memory and adders, which are quoted in bytes.
_GPU_RATES = ("drain_rate_Bps", "staging_rate_Bps", "reduction_rate_Bps")


def format_value(attribute: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if attribute == "layers" and isinstance(value, tuple):
        return format_runs(value)
    if isinstance(value, tuple):
        return "[" + ", ".join(format_value(attribute, item) for item in value) + "]"
    if attribute.endswith("_ps"):
        return format_time(value)
    if attribute.endswith("_bytes"):
        return format_bytes(value)
    if attribute.endswith(("bandwidth_Bps", "reduce_rate_Bps", "copy_rate_Bps", *_GPU_RATES)):
        return f"{format_bytes(value)}/s"
    if attribute.endswith("_Bps"):
        return format_rate(value)
    if attribute.endswith("_m"):
        return f"{value:g} m"
    if attribute.endswith("_flops"):
        return f"{value / 1e12:g} TFLOP/s"
    return f"{value:g}" if isinstance(value, float) else str(value)


def flatten(spec: BaseModel, prefix: str = "") -> dict[str, str]:
    """Every value that is set, defaults included."""
    values: dict[str, str] = {}
    for attribute, value in spec:
        values |= _flatten_value(prefix + file_key(attribute), "_bytes" if attribute == "fields" else attribute, value)
    return values


def _flatten_value(key: str, attribute: str, value: Any) -> dict[str, str]:
    if isinstance(value, BaseModel):
        return flatten(value, key + ".")
    if isinstance(value, tuple) and all(isinstance(item, BaseModel) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        parts = [_flatten_value(f"{key}.{name}", attribute, item) for name, item in value.items()]
        return {inner: text for part in parts for inner, text in part.items()}
    return {} if value is None else {key: format_value(attribute, value)}
