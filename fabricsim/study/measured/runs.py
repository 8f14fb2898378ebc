"""One run of nccl-tests as a series: its operation, its ranks and their servers, and the system of its cards."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from fabricsim.files.columns import Account, some
from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.study.benchmark import MAX_BYTES, Point, bus_factor, op_name
from fabricsim.study.measured.series import Hints, Series

TYPE_BYTES = {"int8": 1, "uint8": 1, "char": 1, "f8e4m3": 1, "f8e5m2": 1, "half": 2, "bfloat16": 2, "float": 4}
TYPE_BYTES |= {"int32": 4, "uint32": 4, "int": 4, "double": 8, "int64": 8, "uint64": 8, "fp8_e4m3": 1, "fp8_e5m2": 1}

_SYSTEMS = {"GB200": "gb200-nvl72", "GB300": "gb300-nvl72", "GH200": "gh200-quad"}
_SYSTEMS |= {gpu: f"hgx-{gpu.lower()}" for gpu in ("A100", "H100", "H200", "H800", "B200", "B300")}
_SYSTEMS |= {gpu: gpu.lower() for gpu in ("MI300X", "MI325X", "MI355X")}
# The same chips on cards with no NVSwitch, or cut into instances.
_OTHER_FORMS = {"PCIE", "NVL", "MIG"}
# A time of seconds is printed to two digits.
_TIME_ROUNDING = 0.06
# Those that change a collective's path or algorithm.
_SETTING = re.compile(
    r"\b(NCCL_(?:ALGO|PROTO|(?:P2P|SHM|IB|PXN)_DISABLE|(?:NVLS|COLLNET|MNNVL)_ENABLE|MAX_(?:NCHANNELS|CTAS)))"
    r"(?: set by environment to |=)([\w,;:^]{1,60})"
)
_DEFAULT = re.compile(r"_DISABLE=0|(NVLS|MNNVL)_ENABLE=[12]|COLLNET_ENABLE=0")


class Rate(NamedTuple):
    """In GB/s, with half of its last printed digit."""

    value: float
    rounding: float


class Row(NamedTuple):
    size_bytes: int
    # How many times `count` elements fit into the size: the rank count where the buffer is sharded.
    shards: float
    reduces: bool
    rooted: bool
    time_us: float
    algbw: Rate
    busbw: Rate


class Device(NamedTuple):
    group: int
    host: str
    card: str


@dataclass
class Run:
    line: int
    name: str = ""
    devices: dict[int, Device] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    times_host: bool = False
    timed: str = "out-of-place"
    # The sizes of rows that were not taken, and of those that were but are in doubt, by the reason.
    left_out: dict[str, list[int]] = field(default_factory=dict)
    wrong: list[int] = field(default_factory=list)
    # What it ran with that changes its times, and is not simulated.
    settings: dict[str, None] = field(default_factory=dict)

    def note_options(self, aggregated: int, is_blocking: bool) -> None:
        if aggregated > 1:
            self.settings[f"-m {aggregated}, which shares one launch among that many"] = None
        if is_blocking:
            self.settings["-z, which adds the host's wait to each time"] = None

    def note_environment(self, text: str) -> None:
        if (match := _SETTING.search(text)) and not _DEFAULT.search(setting := f"{match[1]}={match[2]}"):
            self.settings[setting] = None

    def leave_out(self, size_bytes: int, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(size_bytes)

    def add(self, row: Row) -> None:
        # A size below one element for each rank is run, and printed, as zero.
        if not row.size_bytes:
            self.rows.append(row)
        elif row.size_bytes > MAX_BYTES or not 1e-6 < row.time_us < 1e12:
            self.leave_out(row.size_bytes, "size or time is out of range")
        elif abs((rate := row.size_bytes / row.time_us / 1e3) - row.algbw.value) <= (
            row.algbw.rounding + _TIME_ROUNDING * rate
        ):
            self.rows.append(row)
        else:
            self.leave_out(row.size_bytes, "size over time in us is not algbw, so the time may be the host's")


def row_of(size: int, count: int, dtype: str, redop: str | None, root: int, time_us: float, *rates: Rate) -> Row:
    return Row(size, size / max(1, count * TYPE_BYTES[dtype]), redop not in (None, "none"), root >= 0, time_us, *rates)


def system_of(card: str) -> str | None:
    words = set(re.findall(r"[A-Z0-9]+", card.upper()))
    return None if words & _OTHER_FORMS else next((_SYSTEMS[word] for word in _SYSTEMS if word in words), None)


def _fits(rows: list[Row], op: str, ranks: int) -> bool:
    """Whether the table's counts and bandwidths are consistent with this operation on this many ranks."""
    largest, factor = max(rows), bus_factor(op, ranks)
    sharded = op in ("all_gather", "reduce_scatter", "all_to_all", "scatter", "gather")
    if largest.size_bytes and largest.shards != (ranks if sharded else 1):
        return False
    return all(
        abs(row.algbw.value * factor - row.busbw.value) <= row.algbw.rounding * factor + row.busbw.rounding
        for row in rows
    )


def _possible_ops(run: Run) -> list[str]:
    row = max(run.rows)
    if row.shards > 1:
        return (
            ["reduce_scatter"] if row.reduces else ["scatter", "gather"] if row.rooted else ["all_gather", "all_to_all"]
        )
    if row.rooted:
        return ["reduce" if row.reduces else "broadcast"]
    return ["all_reduce", "send_recv"]


def _op_and_ranks(run: Run, place: str, listed: int, hints: Hints) -> tuple[str, int]:
    """What the log says comes first, then the options, and the table must agree; or else all that the table allows."""
    ops = [op_name(run.name)] if run.name else [hints.op] if hints.op else _possible_ops(run)
    rows = sorted(set(run.rows), key=lambda row: -row.algbw.value)
    counts = next(
        ([count] for count in (listed, hints.ranks) if count and any(_fits(rows, op, count) for op in ops)),
        range(1, MAX_GPUS + 1),
    )
    # The fastest rows say the most, and trying every count on all of a long table would be slow.
    rows = [*rows[:64], max(rows)]
    fitting = [(op, count) for op in ops for count in counts if _fits(rows, op, count)]
    if not fitting:
        fix = "give the log as it was printed" if run.name else "name it with --op"
        raise InputError(f"{place}: its counts and bandwidths are not those of {' or '.join(ops)}; {fix}")
    lacks = []
    if len(found := dict(fitting)) > 1:
        lacks.append(f"the operation, which may be {' or '.join(found)} (give --op)")
    if len({count for _, count in fitting}) > 1:
        lacks.append("the number of ranks (give --ranks)")
    if not (hints.has_topology or any(device.card for device in run.devices.values())):
        lacks.append("the system that it ran on (give --topology)")
    if lacks:
        raise InputError(f"{place}: the log does not say {', nor '.join(lacks)}")
    return fitting[0]


def _series(run: Run, place: str, hints: Hints, account: Account) -> Series:
    reach, groups = max(run.devices, default=-1) + 1, Counter(device.group for device in run.devices.values())
    # The table is printed by rank 0, for the communicator of its group.
    own = [device for device in run.devices.values() if device.group == run.devices[min(run.devices)].group]
    is_split, is_whole = any(groups), len(run.devices) == reach
    listed = len(own) if is_whole else 0 if is_split else reach
    op, ranks = _op_and_ranks(run, place, listed, hints)
    hosts = Counter(device.host for device in own)
    nodes = len(hosts) if is_whole and len(own) == ranks else hints.nodes
    cards = sorted({device.card for device in run.devices.values()} - {""})
    systems = sorted({system_of(card) or card for card in cards})
    series = Series(place, op, ranks, nodes, " and ".join(systems), cards=cards)
    series.points = [Point(op, row.size_bytes) for row in run.rows if row.size_bytes]
    series.times_s = [row.time_us * 1e-6 for row in run.rows if row.size_bytes]

    found = []
    for source, count in (("--ranks gives", hints.ranks), ("its list of devices reaches", listed)):
        if count and count != ranks:
            found.append(f"read as {ranks} ranks, which its table implies, though {source} {count}")
    if not nodes and (is_split or listed > ranks):
        series.doubt = f"its {ranks} ranks are a part of the job, and it does not say on how many servers; give --nodes"
    if len(groups) > 1:
        found.append(f"{len(groups)} groups ran side by side; one is simulated, with no traffic from the others")
    if hints.op and hints.op != op:
        found.append(f"--op {hints.op} is not used, as the log names {op}")
    if hints.nodes and hints.nodes != nodes:
        found.append(f"--nodes {hints.nodes} is not used, as the log lists {nodes} servers")
    if len(own) == ranks and max(hosts.values()) - min(hosts.values()) > 1:
        found.append(f"its servers hold {some(hosts.values())} ranks, and are simulated with equal shares")
    if run.settings:
        found.append(f"it ran with settings that are not simulated: {'; '.join(islice(run.settings, 12))}")
    if run.wrong:
        found.append(f"the results of {some(run.wrong)} B were wrong, so their times may mean nothing")
    account.warnings += [f"{place}: {each}" for each in found]
    servers = f"on {nodes} server{'s' * (nodes > 1)}" if nodes else "on full servers"
    where = f"{op} of {ranks} ranks {servers}" + (f", {' and '.join(cards)}" if cards else "")
    account.notes.append(f"{place}: {where}; {len(series.points)} rows, of which size (B) and {run.timed} time (us)")
    return series


def _obstacle(run: Run) -> str | None:
    if run.times_host:
        return "its column is cputime, the host's time to launch an operation; run the test again without -C 1"
    if not run.rows:
        return next(iter(run.left_out), f"{run.name or 'a test'} ends before its first result")
    try:
        op_name(run.name or "all_reduce")
    except ValueError:
        return f"{run.name[:40]} is not simulated"
    return None


def series_of(label: str, runs: list[Run], hints: Hints, account: Account) -> list[Series]:
    found, reason = [], "give the output of a test that ran"
    for run in runs:
        place = f"{label}:{run.line}"
        if obstacle := _obstacle(run):
            account.warnings.append(f"{place}: {obstacle}; left out")
            reason = obstacle if run.rows or run.left_out else reason
            continue
        account.warnings += [f"{place}: left out {some(sizes)} B: {why}" for why, sizes in run.left_out.items()]
        if (series := _series(run, place, hints, account)).points:
            found.append(series)
    if not found:
        raise InputError(f"{label}: no results in this log can be scored; {reason}")
    return found
