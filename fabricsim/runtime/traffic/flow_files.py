"""Flows from a CSV file or an htsim connection matrix."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from fabricsim.files.columns import Titles
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.text import read_text
from fabricsim.runtime.traffic.flows import MAX_FLOWS, Flows
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import format_bytes, parse_bytes, parse_time_ps
from fabricsim.topology.plane import Ints

MAX_FILE_BYTES = 256 * 2**20
MAX_FLOW_BYTES = 2**42

_COLUMNS = {name: name for name in ("src", "dst", "size", "start", "class")}
_COLUMNS |= {"source": "src", "from": "src", "destination": "dst", "dest": "dst", "to": "dst"}
_COLUMNS |= {"bytes": "size", "traffic": "class"}
_TIME_TITLE = re.compile(r"(?:t|time|timestamp|arrival|send)(?:[\W_]*time)?[\W_]+[mµμunp]?s\W?", re.IGNORECASE)
_MATRIX_FLOW = re.compile(r"^[ \t]*\d+ *-> *\d", re.MULTILINE)
_GAP, _WORD = r"[ \t\u00a0]", r"[^\s#]++"
# A flow's ends, size, start and priority, or else the whole line. One search is far quicker than a loop over words.
_MATRIX_LINE = re.compile(
    rf"^(?:{_GAP}*(\d+) *-> *(\d+)"
    rf"(?:{_GAP}*(?:id{_GAP}+{_WORD}|size{_GAP}+({_WORD})(?:{_GAP}+(?:b|bytes?)\b)?"
    rf"|start{_GAP}+({_WORD})(?:{_GAP}+ps\b)?|prio{_GAP}+({_WORD})))*"
    rf"{_GAP}*(?:#.*)?$|(.*))",
    re.MULTILINE,
)


def read_flows(path: Path, ranks: int, columns: Mapping[str, str] | None = None) -> Flows:
    text = read_text(path, MAX_FILE_BYTES, MAX_FLOWS)
    if _MATRIX_FLOW.search(text[:10_000]):
        table = _read_matrix(path, text)
    else:
        titles = Titles(lambda title: _column(title)[0], _as_start, columns or {}, "--set columns.{}={}")
        table = read_csv(str(path), text, ["src", "dst", "size"], titles)
    if not table.lines:
        raise InputError(f"{path}: holds no flows; add a line such as '0,1,64 KiB' under 'src,dst,size'")

    @cache
    def rank(cell: str) -> int:
        match = re.fullmatch(r"(?:gpu)?(\d{1,9})(?:[.,]0*)?", cell.lower())
        if match is None or int(match[1]) >= ranks:
            raise ValueError(f"'{cell[:40]}' is not a rank; use 0 to {ranks - 1}")
        return int(match[1])

    units = {column: _column(table.titles.get(column, ""))[1] for column in ("size", "start")}
    units["start"] = units["start"].lower()

    def quantities(column: str, parse: Callable[[str], int]) -> Ints:
        unit = units[column]
        parse_cell = cache(lambda cell: parse(f"{cell} {unit}" if unit and cell[-1:].isdigit() else cell))
        return np.array(table.quantities(column, parse_cell, whole=unit == "B"))

    src, dst = np.array(table.parse("src", rank)), np.array(table.parse("dst", rank))
    if (src == dst).any():
        raise table.error(int((src == dst).argmax()), "dst", "is the sender itself; a flow joins two ranks")
    size_bytes = quantities("size", parse_bytes)
    if size_bytes.max() > MAX_FLOW_BYTES:
        raise table.error(int(size_bytes.argmax()), "size", f"passes the limit of {format_bytes(MAX_FLOW_BYTES)}")
    start_ps = quantities("start", lambda cell: parse_time_ps(cell or 0))
    classes: dict[str, int] = {}
    traffic_class = table.parse("class", cache(lambda cell: classes.setdefault(cell or "default", len(classes))))
    account = table.account({column: f"in {unit}" for column, unit in units.items() if unit})
    if not any(table.cells.get("start", ["0"])):
        account.warnings.append(f"{path.name}: {table.title('start')} is empty in every row, so all flows start at 0")
    said = tuple(account.notes), tuple(account.warnings)
    return Flows(src, dst, size_bytes, start_ps, np.array(traffic_class), tuple(classes), *said)


def _as_start(title: str) -> str | None:
    """Such as `time_us` and `arrival (ms)`."""
    return "start" if _TIME_TITLE.fullmatch(title) else None


def _column(title: str) -> tuple[str | None, str]:
    """A column's name and unit, from titles such as `size_bytes`, `StartTime` and `Start (us)`."""
    name, *rest = re.findall(r"[^\W_]+", re.sub(r"^([A-Za-z][a-z]+)(?=[A-Z])", r"\1 ", title)) or [""]
    unit = next((word for word in reversed(rest) if word.lower() != "time"), "")
    if "bytes" in (name.lower(), unit.lower()):
        unit = "B"
    return _COLUMNS.get(name.lower()), unit


def _read_matrix(path: Path, text: str) -> CsvFile:
    """Lines such as `0->5 id 1 start 0 size 1048576`, in which htsim reads `start` as picoseconds."""
    titles = {"src": "src", "dst": "dst", "size": "size (bytes)", "start": "start (ps)"}
    table = CsvFile(str(path), ",", titles, {}, advice="a CSV file can give each flow a class")
    rows = _MATRIX_LINE.findall(text.lower())
    for number in [number for number, row in enumerate(rows) if not row[2]]:
        words = rows[number][-1].partition("#")[0].split()
        is_header = not words or words[0] in ("nodes", "connections") or (words[0].isalpha() and words[1:] == ["0"])
        if rows[number][0] or not is_header:
            line = text.split("\n")[number].lower()
            fix = "write '0->5 start 0 size 4096'; triggers and failures are not read"
            raise InputError(f"{path}:{number + 1}: '{line[:60]}' is not a plain flow; {fix}")
    table.lines = [number for number, row in enumerate(rows, start=1) if row[2]]
    flows = [row for row in rows if row[2]]
    table.cells = {name: [row[place] for row in flows] for place, name in enumerate(("src", "dst", "size"))}
    table.cells["start"] = [row[3] or "0" for row in flows]
    table.unused = ["prio"] if any(row[4] for row in flows) else []
    return table
