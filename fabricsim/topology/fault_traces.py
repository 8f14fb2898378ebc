"""A recorded fault trace: a table of which server failed, when, for how long and why."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fabricsim.files.columns import Account, Titles, plain_title
from fabricsim.files.csv_files import CsvFile, parse_number, read_csv
from fabricsim.files.dates import DATE, dates_s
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
    account: Account


def _column_of(title: str) -> str | None:
    title = plain_title(title)
    return match[1] if (match := _TIME_TITLE.fullmatch(title)) else _COLUMNS.get(title.removesuffix("id"))


def _times_s(table: CsvFile, column: str, units: dict[str, str]) -> list[float]:
    """Bare numbers take the unit of the title. An empty cell is never."""
    match = _TIME_TITLE.fullmatch(plain_title(table.titles[column]))
    if not (unit := match[2] if match else ""):
        return table.quantities(column, lambda cell: parse_long_time_ps(cell) / PS_PER_S if cell else math.inf)
    units[column] = unit
    return table.quantities(column, lambda cell: parse_number(cell) * _UNITS_S[unit] if cell else math.inf)


def _spans_s(table: CsvFile, units: dict[str, str]) -> tuple[list[float], list[float]]:
    """Adds what each column was taken to be in to `units`."""
    if not table.cells.keys() & {"end", "duration"}:
        raise InputError(f"{table.label}: no column 'end'; add `end_day` or `duration`, or {table.advice}")
    if "" in table.cells["start"]:
        raise table.error(table.cells["start"].index(""), "start", "empty; give the time of the failure")
    moments = [column for column in ("start", "end") if column in table.cells]
    dated = [column for column in moments if any(map(DATE.match, table.cells[column]))]
    if dated and any(any(table.cells[column]) for column in moments if column not in dated):
        raise table.error(0, "end", "give starts and ends both as dates, or both as times")
    if dated:
        found_s, order = dates_s(table, *moments)
        starts_s, *ends = np.where(np.isnan(found_s), math.inf, found_s - found_s[0].min()).tolist()
        units |= dict.fromkeys(moments, order)
    else:
        starts_s, *ends = (_times_s(table, column, units) for column in moments)
    ends_s = ends[0] if ends else np.add(starts_s, _times_s(table, "duration", units)).tolist()
    for row in np.flatnonzero(np.less(ends_s, starts_s))[:1]:
        raise table.error(row, "end", "is before the start; swap the two")
    return starts_s, ends_s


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
    units: dict[str, str] = {}
    servers, (starts_s, ends_s) = _servers(table), _spans_s(table, units)
    words = zip(table.parse("of", _named_part), table.parse("class", str), table.parse("description", str), strict=True)
    parts = [named or _mentioned_part(f"{kind} {description}") for named, kind, description in words]
    length_s = max(time_s for time_s in (*starts_s, *ends_s) if time_s < math.inf)
    account = table.account(units, ("duration",) if "end" in table.cells else ())
    counted = ", ".join(f"{part} {count:,}" for part, count in Counter(parts).most_common())
    account.notes.append(f"{path.name}: what failed: {counted}")
    return FaultTrace(sorted(map(Row, servers, starts_s, ends_s, parts)), max(servers) + 1, length_s, account)
