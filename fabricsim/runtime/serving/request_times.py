"""The times in a file of requests: dates, or numbers whose unit a title or the numbers themselves show."""

import re
from pathlib import PurePath

import numpy as np

from fabricsim.files.columns import Account, plain_title
from fabricsim.files.csv_files import CsvFile, parse_number
from fabricsim.files.dates import DATE, dates_s

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_SPELLINGS = {"sec": "s", "secs": "s", "seconds": "s", "millis": "ms", "milliseconds": "ms", "µs": "us", "μs": "us"}
_SPELLINGS |= {"microseconds": "us", "nanoseconds": "ns"}
_UNIT = "|".join([*UNITS_S, *_SPELLINGS, ""])
_CLEAR = re.compile(r"(?:timestamp|arrivedat|arrivaltime|arrival|time)(?:|s|sec|seconds|ms|us|ns)")
_TITLES = {
    "arrival": "timestamps?|arrivedat|arrivaltimes?|arrival|time|starttimes?|startedat|start|t|ts"
    "|created(?:at)?|datetime|(?:request|send|submit)time|(?:arrival|request|start)timestamp",
    # Before a turn, from the end of the one before; and after one, until the next.
    "delay": "delay|thinktime",
    "pause": "pause|toolduration",
}
_PATTERNS = {column: re.compile(rf"(?:{titles})({_UNIT})") for column, titles in _TITLES.items()}
# A load outside these mean gaps is rare enough to doubt a unit that no title gives.
_USUAL_GAPS_S = (0.005, 100)


def time_column(title: str, *, clear: bool) -> str | None:
    plain = plain_title(title)
    if clear:
        return "arrival" if _CLEAR.fullmatch(plain) else None
    return next((column for column, pattern in _PATTERNS.items() if pattern.fullmatch(plain)), None)


def drop_false_times(table: CsvFile) -> None:
    """A vague title, such as `t` or `start`, may head something else."""
    if "arrival" in table.cells and table.lines and not time_column(table.titles["arrival"], clear=True):
        first = table.cells["arrival"][0]
        if not (DATE.match(first) or re.fullmatch(r"[\d.,eE+ -]+", first)):
            table.unused.append(table.title("arrival"))
            del table.cells["arrival"]


def _titled_unit(table: CsvFile, column: str) -> str:
    plain = plain_title(table.titles[column])
    # The plural that ends `timestamps` is not seconds, though that of `timestamp_s` is.
    is_plural = table.titles[column].lower().endswith(("timestamps", "times"))
    if not is_plural and plain.endswith(("timestamps", "times")):
        return "s"
    unit = match[1] if not is_plural and (match := _PATTERNS[column].fullmatch(plain)) else ""
    return _SPELLINGS.get(unit, unit)


def waits_s(table: CsvFile, column: str, account: Account) -> tuple[np.ndarray, str]:
    """A column of delays or pauses, with its unit. AIPerf's `delay` is in milliseconds."""
    waits = np.array(table.quantities(column, lambda cell: parse_number(cell or "0")))
    if not (unit := _titled_unit(table, column)):
        unit = "ms" if plain_title(table.titles[column]) == "delay" else "s"
        if waits.any() and not 0.05 <= (usual_s := np.median(waits[waits > 0]) * UNITS_S[unit]) <= 1000:
            account.warnings.append(_doubt(table, column, unit, f"a wait is about {usual_s:.3g} s"))
    return waits * UNITS_S[unit], unit


def _doubt(table: CsvFile, column: str, unit: str, outcome: str) -> str:
    other, title = "s" if unit == "ms" else "ms", table.title(column)
    fix = f"--set requests.columns.{column}_{other}={title}, or {column}_{unit} to confirm it"
    return f"{PurePath(table.label).name}: {title} names no unit and was read in {unit}, so {outcome}; if not, {fix}"


def arrivals_s(table: CsvFile, is_json: bool, account: Account) -> tuple[np.ndarray, str]:
    """Each row's time, and the unit that the column was taken to be in."""
    if DATE.match(table.cells["arrival"][0]):
        (times_s,), order = dates_s(table, "arrival")
        for row in np.flatnonzero(np.isnan(times_s))[:1]:
            raise table.error(row, "arrival", "empty; give its time, or remove the row")
        return times_s, order
    times, titled = np.array(table.numbers("arrival")), _titled_unit(table, "arrival")
    # A count from 1970 shows its unit by its size.
    counted = next((unit for unit, unit_s in UNITS_S.items() if 1e9 <= times.min() * unit_s < 1e10), "")
    if titled and counted and titled != counted and 1.5e9 < times.min() * UNITS_S[counted] < 2.1e9:
        problem = f"{table.title('arrival')} was read in {titled}, though it looks like {counted} since 1970"
        account.warnings.append(f"{PurePath(table.label).name}: {problem}; check its title")
    if (
        re.fullmatch(f"time({_UNIT})", plain_title(table.titles["arrival"]))
        and np.count_nonzero(np.diff(times) < 0) > len(times) / 4
    ):
        problem = f"{table.title('arrival')} was read as when requests arrive, though it is not in order"
        account.warnings.append(
            f"{PurePath(table.label).name}: {problem}; if it is how long they took, --set requests.columns.arrival=none"
        )
    unit = titled or counted or _bare_unit(table, times, is_json, account)
    return (times - times.min()) * UNITS_S[unit], unit


def _bare_unit(table: CsvFile, times: np.ndarray, is_json: bool, account: Account) -> str:
    # Spreadsheets count days from 1900. As seconds, these would be under a minute of requests, 10 to 20 hours in.
    if not is_json and 36_526 < times.min() < times.max() < min(73_050, times.min() + 60):
        fix = "format the column as dates, or title it arrival_s if it holds seconds"
        raise table.error(0, "arrival", f"looks like a spreadsheet's day number; {fix}")
    title, span = plain_title(table.titles["arrival"]), float(np.ptp(times))
    # Weka's traces and Qwen's are known to be in seconds.
    if (title == "t" and "block_tokens" in table.cells) or plain_title(table.title("parent")) == "parentchatid":
        return "s"
    gap, unit, is_guess = span / max(1, len(times) - 1), "s", False
    # Mooncake's `timestamp` is in whole milliseconds.
    if title == "timestamp" and (is_json or "hashes" in table.cells):
        is_guess = any(not cell.isdigit() for cell in table.cells["arrival"])
        unit = "s" if is_guess and (gap < 1 or (gap < 100 and span < 10_000)) else "ms"
    usual = {each for each in ("s", "ms") if _USUAL_GAPS_S[0] <= gap * UNITS_S[each] <= _USUAL_GAPS_S[1]}
    # With Mooncake's titles a file may be in either unit, and only the load can tell.
    has_mooncakes_titles = title == "timestamp" and plain_title(table.title("prompt_tokens")) == "inputlength"
    if span and (is_guess or unit not in usual or (len(usual) > 1 and (unit == "ms" or has_mooncakes_titles))):
        outcome = f"{len(times):,} requests arrive over {span * UNITS_S[unit]:,.4g} s"
        account.warnings.append(_doubt(table, "arrival", unit, outcome))
    return unit
