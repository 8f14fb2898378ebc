"""Runs as Chrome's trace events, which Perfetto opens: a process per run and a track per stream."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fabricsim.results.header import FORMAT
from fabricsim.results.result import Result

MAX_SLICES = 100_000
# Messages in flight together need a track each.
MAX_MESSAGES = 5_000

# Its stream, kind and name, and its start and end in seconds.
_Slice = tuple[Any, str, str, float, float]


def _slices(run: Result) -> list[_Slice]:
    if table := run.tables.get("timeline"):
        names = ("stream", "kind", "name", "start_s", "end_s")
        return list(zip(*(table[name][:MAX_SLICES].tolist() for name in names), strict=True))
    if table := run.tables.get("messages"):
        names = ("src", "dst", "bytes", "start_s", "completion_s")
        rows = zip(*(table[name][:MAX_MESSAGES].tolist() for name in names), strict=True)
        return [
            (f"gpu{src}", "message", f"{size} B to gpu{dst}", start_s, start_s + took_s)
            for src, dst, size, start_s, took_s in rows
        ]
    return []


def _events(run: Result, process: int) -> Iterator[dict[str, Any]]:
    """Perfetto drops slices that overlap on a track, so a stream gets as many tracks as it has at once."""
    slices = _slices(run)
    rows = len((run.tables.get("timeline") or run.tables.get("messages", {})).get("start_s", ()))
    title = f"{run.workload} on {run.topology}"
    if rows > len(slices):
        title += f" (the first {len(slices):,} of {rows:,})"
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    busy: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    tracks = 0
    for stream, kind, name, start_s, end_s in sorted(slices, key=lambda row: row[3]):
        # Perfetto counts whole nanoseconds; rounding both ends first keeps neighbours from overlapping.
        start_ns, end_ns = round(start_s * 1e9), round(end_s * 1e9)
        if busy[stream] and busy[stream][0][0] <= start_ns:
            track = heapq.heappop(busy[stream])[1]
        else:
            track = tracks = tracks + 1
            title = stream if isinstance(stream, str) else f"stream {stream}"
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": title}}
        heapq.heappush(busy[stream], (end_ns, track))
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        yield {"ph": "X", "name": name or kind, "cat": kind, "pid": process, "tid": track} | times


def as_trace_events(runs: Sequence[Result]) -> str:
    events = [event for process, run in enumerate(runs, start=1) for event in _events(run, process)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "format": FORMAT}, separators=(",", ":"))
