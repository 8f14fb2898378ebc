"""The text that nccl-tests prints, whole or in part, with whatever a launcher or NCCL itself printed in between."""

import re

from fabricsim.files.columns import Account
from fabricsim.spec.errors import InputError
from fabricsim.study.measured.runs import TYPE_BYTES, Device, Rate, Run, row_of, series_of
from fabricsim.study.measured.series import Hints, Series

MAX_RUNS = 10_000
MAX_LINE_CHARACTERS = 2000

_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
# From 1,000 GB/s a rate has one decimal, and from 10,000 none.
_RATE = r"\d+\.\d+|\d{5,6}"
_FIGURES = rf"(?P<time>{_NUMBER})\s+(?P<algbw>{_RATE})\s+(?P<busbw>{_RATE})"
# Old releases print no root, and no redop where there is none.
_HEAD = (
    rf"(?<![\w.])(?P<size>\d{{1,20}})\s+(?P<count>\d{{1,20}})\s+(?P<type>{'|'.join(TYPE_BYTES)})(?!\d)"
    r"(?:\s+(?P<redop>sum|prod|max|min|avg|mulsum|none))?"
)
# A row that stops at busbw may be cut inside it.
_ROW = re.compile(
    rf"{_HEAD}(?:\s+(?P<root>-1|\d{{1,9}})(?=(?:\s+{_NUMBER}){{3}}\s+(?:\d+|N/A|\de[-+]\d+)(?:\s|$)))?"
    rf"\s+{_FIGURES}\s+(?P<wrong>[1-9]\d*\b(?![.e]))?"
)
# A row as far as it is its own: it is printed in three pieces, and anything may come between them.
_PIECE = re.compile(rf"{_HEAD}(?:\s+(?:-1|N/A|{_NUMBER}))*\s?")
_REST = re.compile(rf"(?<![\w.:-]){_FIGURES}\s+(?:N/A|{_NUMBER})")
_OTHER_TYPE = re.compile(r"(?<![\w.])(\d{1,20})\s+\d{1,20}\s+([a-z]\w{0,20})\s+[a-z]{3,6}\s+-?\d+\s+\d+\.")
_AGGREGATED = re.compile(r"agg iters: (\d{1,9})")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,6})\s+(?:Group\s+(\d{1,9}))?.*?\bon\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*)")
_NAMED = re.compile(r"test (starting|concluded):\s*(\w+)")
_START = re.compile(r"#\s+nThread\s")
_HEADER = re.compile(r"size\s+count\s+type\s")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# Those of Open MPI, MPICH and torchrun.
_TAG = re.compile(r"\[[a-z]*\d+(?:,\d+)?\](?:<std(?:out|err)>)?:?")


def is_log(text: str) -> bool:
    return bool(_HEADER.search(text) or _START.search(text) or _ROW.search(text))


def _rate(text: str) -> Rate:
    return Rate(float(text), 0.501 * 0.1 ** len(text.partition(".")[2]))


class _Rows:
    """Puts together the rows of a run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # The start of a row whose figures have not come yet.
        self._started: re.Match[str] | None = None

    @property
    def has_any(self) -> bool:
        return bool(self.run.rows or self.run.left_out or self._started)

    def read(self, line: str) -> None:
        if piece := _PIECE.search(line):
            self.end()
            # A launcher repeats the tag that starts the line at each piece.
            tag, line = line[: piece.start()].strip(), line[piece.start() :]
            line = _TAG.sub(" ", line.replace(tag, " ") if tag.strip("0123456789 .-") else line)
            if (piece := _PIECE.match(line)) and not self._take(piece[0]):
                self._started = piece
        elif self._started and (rest := _REST.search(_TAG.sub(" ", line))):
            self._started = None if self._take(f"{self._started[0]} {rest[0]}") else self._started
        elif other := _OTHER_TYPE.search(line):
            self.run.leave_out(int(other[1]), f"the type '{other[2]}' is not known")

    def end(self) -> None:
        if self._started:
            self.run.leave_out(int(self._started["size"]), "the row is cut before its figures")
        self._started = None

    def _take(self, text: str) -> bool:
        if not (row := _ROW.match(text)):
            return False
        what = int(row["size"]), int(row["count"]), row["type"], row["redop"], int(row["root"] or -1)
        self.run.add(row_of(*what, float(row["time"]), _rate(row["algbw"]), _rate(row["busbw"])))
        self.run.wrong += [what[0]] if row["wrong"] else []
        return True


def _runs(label: str, text: str) -> list[Run]:
    runs = [Run(1)]
    rows = _Rows(runs[0])
    for number, line in enumerate(_COLOURS.sub("", text).split("\n"), start=1):
        line = line[:MAX_LINE_CHARACTERS]
        named, rank, header = _NAMED.search(line), _RANK.search(line), _HEADER.search(line)
        starts = named and named[1] == "starting"
        if (rows.has_any and (starts or rank or header or _START.search(line))) or (starts and runs[-1].name):
            rows.end()
            runs.append(Run(number))
            rows = _Rows(runs[-1])
            if len(runs) > MAX_RUNS:
                raise InputError(f"{label}: holds more than the limit of {MAX_RUNS:,} tests; give a part of it")
        aggregated = _AGGREGATED.search(line)
        runs[-1].note_options(int(aggregated[1]) if aggregated else 1, "Blocking Enabled" in line)
        runs[-1].note_environment(line)
        if named:
            runs[-1].name = named[2]
        elif rank:
            runs[-1].devices[int(rank[1])] = Device(int(rank[2] or 0), rank[3], rank[4].strip())
        elif header:
            runs[-1].times_host = "cputime" in line
        else:
            rows.read(line)
    rows.end()
    return runs


def read_log(label: str, text: str, hints: Hints, account: Account) -> list[Series]:
    """A series for each test in it, with the out-of-place times."""
    return series_of(label, _runs(label, text), hints, account)
