"""Files of requests: CSV as Azure, Vidur and BurstGPT write it, and JSON lines as Mooncake does."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fabricsim.files.csv_files import CsvFile, plain_title, read_csv
from fabricsim.files.text import read_text
from fabricsim.runtime.serving.cache import Ints
from fabricsim.spec.errors import InputError
from fabricsim.spec.serving import MAX_REQUESTS
from fabricsim.spec.strategy import MAX_TOKENS

MAX_FILE_BYTES = 2**30
# Each of Mooncake's `hash_ids` names this many tokens of a prompt.
HASH_BLOCK_TOKENS = 512

_LENGTHS = ("prompt_tokens", "output_tokens")
_SECONDS = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_TIME_TITLE = re.compile(rf"(?:timestamp|arrivedat|arrivaltime|arrival|time)({'|'.join(_SECONDS)})")
_TITLES = {
    "prompt_tokens": "prompttokens contexttokens numprefilltokens inputlength inputtokens requesttokens isl",
    "output_tokens": "outputtokens generatedtokens numdecodetokens outputlength responsetokens completiontokens osl",
    "hashes": "hashids",
}
_COLUMNS = {title: column for column, titles in _TITLES.items() for title in titles.split()}
_LOCAL_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4})\b,?")
_YEAR_FIRST = re.compile(r"(\d{4})[./-](\d{1,2})[./-](\d{1,2})")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_DATE = re.compile(rf"^(?:(\d\d?)[ -])?({'|'.join(_MONTHS)})[a-z]*[ -](?:(\d\d?),? )?(\d{{4}}),?", re.IGNORECASE)
_CLOCK = re.compile(r" +(\d{1,2})(:[\d:.,]+)(?: *([AP])M)?", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    """In order of arrival."""

    prompt_tokens: Ints
    output_tokens: Ints
    arrival_s: np.ndarray | None = None
    hashes: list[list[int]] | None = None
    warnings: tuple[str, ...] = ()


def _column_of(title: str) -> str | None:
    return "arrival" if _TIME_TITLE.fullmatch(plain_title(title)) else _COLUMNS.get(plain_title(title))


def read_requests(path: Path) -> Rows:
    text = read_text(path, MAX_FILE_BYTES, MAX_REQUESTS)
    is_json = bool(re.match(r"\s*(?:#.*\n\s*)*(?:\[\s*)?\{", text))
    table, hashes = _read_json(path, text) if is_json else (read_csv(str(path), text, _LENGTHS, _column_of), [])
    if not 0 < len(table.lines) <= MAX_REQUESTS:
        raise InputError(f"{path}: holds {len(table.lines):,} requests; give from 1 to {MAX_REQUESTS:,}")
    prompts, outputs = lengths = np.array([table.counts(column) for column in _LENGTHS], dtype=np.int64)
    for column, row in np.argwhere(lengths > MAX_TOKENS)[:1]:
        raise table.error(row, _LENGTHS[column], f"passes the limit of {MAX_TOKENS:,} tokens; check the column")
    # Services log failed requests with no tokens.
    kept = np.flatnonzero(lengths.all(axis=0))
    if not len(kept):
        raise InputError(f"{path}: no request has both prompt and output tokens; check the columns")
    empty = len(prompts) - len(kept)
    warnings = (f"{path.name}: left out {empty:,} requests with no prompt or no output tokens",) if empty else ()
    arrival_s = None
    if "arrival" in table.cells:
        times_s = _times_s(table, is_json)
        kept = kept[np.argsort(times_s[kept], kind="stable")]
        arrival_s = times_s[kept] - times_s[kept[0]]
    return Rows(prompts[kept], outputs[kept], arrival_s, [hashes[row] for row in kept] if hashes else None, warnings)


def _read_json(path: Path, text: str) -> tuple[CsvFile, list[list[int]]]:
    """Objects one after another, or a list of them, as a table of text."""
    table, hashes = CsvFile(str(path), ",", {}, {}), []
    decoder, gap = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]\ufeff]|#.*)*")
    end, start, line = 0, 0, 1
    while (match := gap.match(text, end)) and match.end() < len(text):
        line, start = line + text.count("\n", start, match.end()), match.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}:{line}: not a whole JSON object; give one request to a line")
        cells: dict[str, Any] = {}
        for title, value in record.items():
            if column := _column_of(title):
                cells[column] = value
                table.titles.setdefault(column, title)
        names = cells.pop("hashes", None) or []
        if not isinstance(names, list) or not all(isinstance(name, int | float | str) for name in names):
            raise InputError(f"{path}:{line}: hash_ids: expected a list of numbers")
        if not table.lines:
            table.cells = {column: [] for column in (*_LENGTHS, *cells)}
        for column, values in table.cells.items():
            if column not in cells:
                raise InputError(f"{path}:{line}: no key '{table.titles.get(column, column)}'; add it")
            values.append(str(cells[column]))
        table.lines.append(line)
        hashes.append(names)
    return table, hashes


def _times_s(table: CsvFile, is_json: bool) -> np.ndarray:
    table.cells["arrival"] = [_NAMED_DATE.sub(_numbered, cell) for cell in table.cells["arrival"]]
    first = table.cells["arrival"][0]
    if _YEAR_FIRST.match(first) or _LOCAL_DATE.match(first):
        day_first = _day_first(table)
        moments = table.parse("arrival", lambda cell: _moment(cell, day_first))
        return np.array([(moment - moments[0]).total_seconds() for moment in moments])
    title = plain_title(table.titles["arrival"])
    times = np.array(table.numbers("arrival"))
    if (match := _TIME_TITLE.fullmatch(title)) and match[1]:
        return np.asarray(times * _SECONDS[match[1]])
    # A count from 1970 shows its unit by its size. Mooncake's `timestamp` counts milliseconds from the start.
    for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
        if 1e9 <= times.min() * unit_s < 1e10:
            return np.asarray((times - times.min()) * unit_s)
    # Spreadsheets count days from 1900. As seconds, these would be under a minute of requests, 10 to 20 hours in.
    if not is_json and 36_526 < times.min() < times.max() < min(73_050, times.min() + 60):
        fix = "format the column as dates, or title it arrival_s if it holds seconds"
        raise table.error(0, "arrival", f"looks like a spreadsheet's day number; {fix}")
    return np.asarray(times / 1000) if title == "timestamp" and (is_json or "hashes" in table.cells) else times


def _numbered(date: re.Match[str]) -> str:
    return f"{date[4]}-{_MONTHS.index(date[2].lower()) + 1}-{date[1] or date[3]}"


def _day_first(table: CsvFile) -> bool:
    dates = {match.groups() for cell in table.cells["arrival"] if (match := _LOCAL_DATE.match(cell))}
    if any(int(second) > 12 for _, _, second, _ in dates):
        return False
    # Within one day, the order changes no gap between arrivals.
    if len(dates) > 1 and not any(int(first) > 12 or mark == "." for first, mark, _, _ in dates):
        raise table.error(0, "arrival", "day and month cannot be told apart; write dates as in 2024-02-01 18:15:46")
    return True


def _moment(cell: str, day_first: bool) -> datetime:
    text = cell.removesuffix(" UTC")
    if match := _LOCAL_DATE.match(text):
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        text = f"{match[4]}-{month}-{day}{text[match.end() :]}"
    text = _YEAR_FIRST.sub(lambda date: f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}", text, count=1)
    if clock := _CLOCK.fullmatch(text, 10):
        hour = int(clock[1]) % 12 + 12 * (clock[3].upper() == "P") if clock[3] else int(clock[1])
        text = f"{text[:10]} {hour:02}{clock[2]}"
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"'{cell[:40]}' is not a time; write it as in 2024-02-01 18:15:46.68") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
