"""The output of nccl-tests, whole or in part, with whatever a launcher or NCCL itself printed in between."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.study.benchmark import MAX_BYTES, Point, bus_factor, op_name
from fabricsim.study.measured.series import Hints, Series

_TYPE_BYTES = {"int8": 1, "uint8": 1, "char": 1, "f8e4m3": 1, "f8e5m2": 1, "half": 2, "bfloat16": 2, "float": 4}
_TYPE_BYTES |= {"int32": 4, "uint32": 4, "int": 4, "double": 8, "int64": 8, "uint64": 8}
_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
# Old releases print no root, and no redop where there is none. A row that stops at busbw may be cut inside it.
_ROW = re.compile(
    rf"(?<![\w.])(?P<size>\d{{1,20}})\s+(?P<count>\d{{1,20}})\s+(?P<type>{'|'.join(_TYPE_BYTES)})(?:\s+(?P<redop>[a-z]+))?"
    rf"(?:\s+(?P<root>-1|\d+)(?=(?:\s+{_NUMBER}){{3}}\s+(?:\d+|N/A|\de[-+]\d+)(?:\s|$)))?"
    rf"\s+(?P<time>{_NUMBER})\s+(?P<algbw>\d+\.\d+)\s+(?P<busbw>\d+\.\d+)\s"
)
_RANK = re.compile(r"#\s+Rank\s+(\d{1,6})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*)")
_NAMED = re.compile(r"test (starting|concluded):\s*(\w+)")
_START = re.compile(r"#\s+nThread\s")
_HEADER = re.compile(r"size\s+count\s+type\s")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_SYSTEMS = {"GB200": "gb200-nvl72", "GB300": "gb300-nvl72", "GH200": "gh200-quad"}
_SYSTEMS |= {gpu: f"hgx-{gpu.lower()}" for gpu in ("A100", "H100", "H200", "H800", "B200", "B300")}
# Bandwidths are printed to two decimals.
_ROUNDING = 0.00501


class _Row(NamedTuple):
    size_bytes: int
    # How many times `count` elements fit into the size: the rank count where the buffer is sharded.
    shards: float
    reduces: bool
    rooted: bool
    time_us: float
    algbw: float
    busbw: float


@dataclass
class _Test:
    line: int
    name: str = ""
    gpu: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)


def is_log(text: str) -> bool:
    return bool(_HEADER.search(text) or _START.search(text) or _ROW.search(text))


def _tests(text: str) -> list[_Test]:
    tests = [_Test(1)]
    for number, line in enumerate(_COLOURS.sub("", text).split("\n"), start=1):
        line = line[:1000]
        named, rank = _NAMED.search(line), _RANK.search(line)
        starts = named and named[1] == "starting"
        if (tests[-1].rows and (starts or rank or _START.search(line) or _HEADER.search(line))) or (
            starts and tests[-1].name
        ):
            tests.append(_Test(number))
        test = tests[-1]
        if named:
            test.name = named[2]
        elif rank:
            test.hosts[int(rank[1])], test.gpu = rank[2], rank[3]
        elif (row := _ROW.search(line)) and int(row["size"]) <= MAX_BYTES and 0 < float(row["time"]) < 1e12:
            shards = int(row["size"]) / max(1, int(row["count"]) * _TYPE_BYTES[row["type"]])
            kind = row["redop"] not in (None, "none"), row["root"] not in (None, "-1")
            figures = (float(row[name]) for name in ("time", "algbw", "busbw"))
            test.rows.append(_Row(int(row["size"]), shards, *kind, *figures))
    return tests


def _fits(rows: list[_Row], op: str, ranks: int) -> bool:
    """Whether the table's counts and bandwidths are consistent with this operation on this many ranks."""
    largest, factor = max(rows), bus_factor(op, ranks)
    sharded = op in ("all_gather", "reduce_scatter", "all_to_all", "scatter", "gather")
    if largest.size_bytes and largest.shards != (ranks if sharded else 1):
        return False
    return all(abs(row.algbw * factor - row.busbw) <= _ROUNDING * (1 + factor) for row in rows)


def _possible_ops(test: _Test) -> list[str]:
    row = max(test.rows)
    if row.shards > 1:
        return (
            ["reduce_scatter"] if row.reduces else ["scatter", "gather"] if row.rooted else ["all_gather", "all_to_all"]
        )
    if row.rooted:
        return ["reduce" if row.reduces else "broadcast"]
    return ["all_reduce", "send_recv"]


def _op_and_ranks(test: _Test, place: str, hints: Hints, warnings: list[str]) -> tuple[str, int]:
    """What the log says comes first, then the options, and the table must agree; or else all that the table allows."""
    ops = [op_name(test.name)] if test.name else [hints.op] if hints.op else _possible_ops(test)
    listed = max(test.hosts, default=-1) + 1
    counts = next(
        ([count] for count in (listed, hints.ranks) if count and any(_fits(test.rows, op, count) for op in ops)),
        range(1, MAX_GPUS + 1),
    )
    fitting = [(op, count) for op in ops for count in counts if _fits(test.rows, op, count)]
    if not fitting:
        raise InputError(f"{place}: its counts and bandwidths are not those of {' or '.join(ops)}; name it with --op")
    lacks = []
    if len(found := dict(fitting)) > 1:
        lacks.append(f"the operation, which may be {' or '.join(found)} (give --op)")
    if len({count for _, count in fitting}) > 1:
        lacks.append("the number of ranks (give --ranks)")
    if not (test.gpu or hints.has_topology):
        lacks.append("the system that it ran on (give --topology)")
    if lacks:
        raise InputError(f"{place}: the log does not say {', nor '.join(lacks)}")
    op, ranks = fitting[0]
    for source, count in (("--ranks gives", hints.ranks), ("its list of devices reaches", listed)):
        if count and count != ranks:
            warnings.append(f"{place}: read as {ranks} ranks, which its table implies, though {source} {count}")
    return op, ranks


def read_log(label: str, text: str, hints: Hints, warnings: list[str]) -> list[Series]:
    """A series for each test in it, with the out-of-place times."""
    found = []
    for test in _tests(text):
        place = f"{label}:{test.line}"
        if not test.rows:
            warnings.append(f"{place}: {test.name or 'a test'} ends before its first result; left out")
            continue
        try:
            op, ranks = _op_and_ranks(test, place, hints, warnings)
        except InputError:
            raise
        except ValueError:
            warnings.append(f"{place}: {test.name} is not simulated; left out")
            continue
        nodes = len(set(test.hosts.values())) if len(test.hosts) == ranks else hints.nodes
        system = next((system for gpu, system in _SYSTEMS.items() if gpu in test.gpu), test.gpu)
        # A size below one element for each rank is run, and printed, as zero.
        rows = [row for row in test.rows if row.size_bytes]
        points, times_s = [Point(op, row.size_bytes) for row in rows], [row.time_us * 1e-6 for row in rows]
        if rows:
            found.append(Series(place, op, ranks, nodes, system, points=points, times_s=times_s))
    if not found:
        raise InputError(f"{label}: no results in this log; give the output of a test that ran")
    return found
