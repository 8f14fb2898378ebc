"""The flows of a `traffic` workload: a pattern, a CSV file or an htsim connection matrix."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fabricsim.files.columns import Titles
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import format_bytes, parse_bytes, parse_time_ps
from fabricsim.topology.plane import Ints

MAX_FILE_BYTES = 256 * 2**20
MAX_FLOWS = 2**24
MAX_FLOW_BYTES = 2**42

_COLUMNS = {name: name for name in ("src", "dst", "size", "start", "class")}
_COLUMNS |= {"source": "src", "from": "src", "destination": "dst", "dest": "dst", "to": "dst"}
_COLUMNS |= {"bytes": "size", "traffic": "class"}
_TIME_TITLE = re.compile(r"(?:t|time|timestamp|arrival|send)(?:[\W_]*time)?[\W_]+[mµμunp]?s\W?", re.IGNORECASE)
_MATRIX_FLOW = re.compile(r"^[ \t]*(\d+) *-> *(\d+)([^#\n]*)", re.MULTILINE)


class Flows(NamedTuple):
    src: Ints
    dst: Ints
    size_bytes: Ints
    start_ps: Ints
    # Each flow's place in `classes`.
    traffic_class: Ints
    classes: tuple[str, ...] = ("default",)
    # What the reader took a file to mean, and what it did not use.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def sections(self) -> dict[str, list[str]]:
        return {"read_as": list(self.notes)} if self.notes else {}


def pattern_flows(pattern: str, ranks: int, size_bytes: int, seed: int, receivers: int = 1) -> Flows:
    everyone = np.arange(ranks)
    match pattern:
        case "pair":
            src, dst = everyone[:1], everyone[-1:]
        case "incast":
            src, dst = everyone[receivers:], everyone[receivers:] % receivers
        case "permutation":
            # One random cycle, so that nobody sends to itself.
            cycle = np.random.default_rng(seed).permutation(ranks)
            src, dst = everyone, np.roll(cycle, -1)[np.argsort(cycle)]
        case _:
            src, dst = np.nonzero(~np.eye(ranks, dtype=bool))
    sizes, zeros = (np.broadcast_to(np.int64(value), len(src)) for value in (size_bytes, 0))
    return Flows(src, dst, sizes, zeros, zeros)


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
    traffic_class = table.parse("class", lambda cell: classes.setdefault(cell or "default", len(classes)))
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
    table = CsvFile(
        str(path), ",", titles, {name: [] for name in titles}, advice="a CSV file can give each flow a class"
    )
    src, dst, size, start = table.cells.values()
    for number, line in enumerate(text.lower().split("\n"), start=1):
        match = _MATRIX_FLOW.match(line)
        words = (match[3] if match else line.partition("#")[0]).split()
        if not match and (not words or words[0] in ("nodes", "connections") or words[1:] == ["0"]):
            continue
        settings = dict(zip(words[::2], words[1::2], strict=False))
        if match is None or "size" not in settings or settings.keys() - {"id", "start", "size", "prio"}:
            fix = "write '0->5 start 0 size 4096'; triggers and failures are not read"
            raise InputError(f"{path}:{number}: '{line[:60]}' is not a plain flow; {fix}")
        table.unused = ["prio"] if "prio" in settings else table.unused
        table.lines.append(number)
        src.append(match[1])
        dst.append(match[2])
        size.append(settings["size"])
        start.append(settings.get("start", "0"))
    return table
