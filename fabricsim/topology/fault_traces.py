"""A recorded fault trace: a table of which server failed, when, for how long and why."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fabricsim.files.columns import Titles, plain_title
from fabricsim.files.csv_files import CsvFile, parse_number, read_csv
from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.units import PS_PER_S, parse_long_time_ps

MAX_BYTES, MAX_ROWS = 2**27, 500_000
PARTS = ("link", "switch", "gpu", "server")

_UNITS_S = {"": 0, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_UNITS_S |= {"d": 86400, "day": 86400}
_TIME_TITLE = re.compile(rf"(start|end|duration)(?:time)?({'|'.join(_UNITS_S)})s?")
_COLUMNS = {"server": "server", "node": "server", "host": "server", "of": "of", "class": "class"}
_COLUMNS |= {"description": "description"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# What failed, by the first of these that a row's class and description mention. Anything else takes the server out.
_MENTIONS = {"link": r"link down|\bcables?\b|optical|transceiver", "switch": r"\b(nv)?switch\b", "gpu": r"\bgpu"}


class Row(NamedTuple):
    server: int
    start_s: float
    # Infinite if it was never repaired.
    end_s: float
    part: str


class FaultTrace(NamedTuple):
    rows: list[Row]
    # One more than the highest number. Servers that have names are numbered in the order of those.
    servers: int
    length_s: float
    warnings: tuple[str, ...] = ()


def _column_of(title: str) -> str | None:
    title = plain_title(title)
    return match[1] if (match := _TIME_TITLE.fullmatch(title)) else _COLUMNS.get(title.removesuffix("id"))


def _times_s(table: CsvFile, column: str) -> list[float]:
    """Bare numbers take the unit of the title. An empty cell is never."""
    match = _TIME_TITLE.fullmatch(plain_title(table.titles[column]))
    unit_s = _UNITS_S[match[2]] if match else 0

    def date_s(cell: str) -> float:
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            raise ValueError(f"'{cell[:40]}' is not a date like the others; write it as 2025-03-01 14:30") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def span_s(cell: str) -> float:
        return parse_number(cell) * unit_s if unit_s else parse_long_time_ps(cell) / PS_PER_S

    if _has_dates(table, column):
        return table.parse(column, lambda cell: date_s(cell) if cell else math.inf)
    return table.quantities(column, lambda cell: span_s(cell) if cell else math.inf)


def _has_dates(table: CsvFile, column: str) -> bool:
    return any(map(_DATE.match, table.cells[column]))


def _spans_s(table: CsvFile) -> tuple[list[float], list[float]]:
    starts_s, dated = _times_s(table, "start"), _has_dates(table, "start")
    if "end" in table.cells:
        ends_s = _times_s(table, "end")
        if any(table.cells["end"]) and _has_dates(table, "end") != dated:
            raise table.error(0, "end", "give starts and ends both as dates, or both as times")
    elif "duration" in table.cells:
        ends_s = [start_s + each_s for start_s, each_s in zip(starts_s, _times_s(table, "duration"), strict=True)]
    else:
        raise InputError(f"{table.label}: no column 'end'; add `end_day`, or `duration`")
    for row, (start_s, end_s) in enumerate(zip(starts_s, ends_s, strict=True)):
        if start_s == math.inf:
            raise table.error(row, "start", "empty; give the time of the failure")
        if end_s < start_s:
            raise table.error(row, "end", "is before the start; swap the two")
    origin_s = min(starts_s) if dated else 0.0
    return [each - origin_s for each in starts_s], [each - origin_s for each in ends_s]


def _servers(table: CsvFile) -> list[int]:
    cells = table.cells["server"]
    if "" in cells:
        raise table.error(cells.index(""), "server", "empty; give its number or name")
    if any(cell[0] in "+-.0123456789" and cell.count(".") < 2 and not re.search("[a-df-z]", cell) for cell in cells):
        return table.counts("server")
    numbers = {name: number for number, name in enumerate(sorted(set(cells)))}
    return [numbers[cell] for cell in cells]


def _named_part(cell: str) -> str:
    if cell and cell.lower() not in PARTS:
        raise ValueError(f"'{cell[:40]}' is not a choice; {suggest(cell, PARTS)}")
    return cell.lower()


def _mentioned_part(text: str) -> str:
    return next((part for part, words in _MENTIONS.items() if re.search(words, text, re.IGNORECASE)), "server")


def read_fault_trace(path: Path, columns: Mapping[str, str] | None = None) -> FaultTrace:
    titles = Titles(_column_of, mapped=columns or {}, option="`columns: {{{}: {}}}`")
    table = read_csv(str(path), read_text(path, MAX_BYTES, MAX_ROWS), ("server", "start"), titles)
    if not table.lines:
        raise InputError(f"{path}: has no faults; add a row for each, or leave the file out")
    servers, (starts_s, ends_s) = _servers(table), _spans_s(table)
    words = zip(table.parse("of", _named_part), table.parse("class", str), table.parse("description", str), strict=True)
    parts = [named or _mentioned_part(f"{kind} {description}") for named, kind, description in words]
    length_s = max(time_s for time_s in (*starts_s, *ends_s) if time_s < math.inf)
    warnings = table.account(ignored=("duration",) if "end" in table.cells else ()).warnings
    return FaultTrace(sorted(map(Row, servers, starts_s, ends_s, parts)), max(servers) + 1, length_s, tuple(warnings))
