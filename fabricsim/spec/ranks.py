"""A set of ranks or layers, as a list or as text such as '0-7', '0,4,8' or '0-248:8'."""

import re
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer

from fabricsim.spec.topology import MAX_GPUS
from fabricsim.spec.units import Index

_RANGE = re.compile(r"\s*(\d{1,6})(?:-(\d{1,6})(?::([1-9]\d{0,5}))?)?\s*")


def parse_ranks(noun: str, value: object) -> object:
    if type(value) is int:
        return [value]
    if value in ([], ()):
        raise ValueError(f"names no {noun}; write '0-7', '0,4,8' or '0-248:8'")
    if not isinstance(value, str):
        return value
    ranks: list[int] = []
    for part in value.split(","):
        match = _RANGE.fullmatch(part)
        if match is None or len(ranks) > MAX_GPUS or int(match[2] or 0) >= MAX_GPUS:
            raise ValueError(f"'{value[:40]}' is not a set of {noun}s; write '0-7', '0,4,8' or '0-248:8'")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"the range '{part.strip()}' runs backwards; write '{last}-{first}'")
        ranks += range(first, last + 1, int(match[3] or 1))
    return ranks


def format_ranks(ranks: tuple[int, ...]) -> str | list[int]:
    step = ranks[1] - ranks[0] if len(ranks) > 2 else 0
    if step > 0 and ranks == tuple(range(ranks[0], ranks[-1] + 1, step)):
        return f"{ranks[0]}-{ranks[-1]}" + (f":{step}" if step > 1 else "")
    return list(ranks)


def format_runs(numbers: tuple[int, ...]) -> str:
    """As text, with three or more at even steps as one range."""
    parts, start = [], 0
    while start < len(numbers):
        end, step = start + 1, numbers[min(start + 1, len(numbers) - 1)] - numbers[start]
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step > 0:
            end += 1
        if end - start < 3:
            end = start + 1
        parts.append(str(format_ranks(numbers[start:end]) if end > start + 1 else numbers[start]))
        start = end
    return ",".join(parts)


Ranks = Annotated[
    tuple[Index, ...],
    Field(min_length=1, max_length=MAX_GPUS),
    BeforeValidator(partial(parse_ranks, "rank")),
    PlainSerializer(format_ranks),
]
Layers = Annotated[tuple[Index, ...], BeforeValidator(partial(parse_ranks, "layer")), PlainSerializer(format_runs)]
