"""One pass over a PyTorch profiler (Kineto) trace, keeping only what a replay needs."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from fabricsim.files.content import count_word, holds_more
from fabricsim.spec.errors import InputError
from fabricsim.traces.kernel_names import COMPUTE, KernelNames, Role
from fabricsim.traces.limits import MAX_OPS
from fabricsim.traces.profiler.calls import (
    HostCall,
    call_level,
    describe_call,
    describe_kernel,
)
from fabricsim.traces.recording import (
    COMMUNICATION,
    COPY,
    KERNEL,
    MAX_NAME_LENGTH,
    Communication,
    mapped,
    whole_number,
)
from fabricsim.traces.streams import MAX_STREAM_BYTES

UNKNOWN = -1
# Processes and GPUs in one file.
MAX_PIDS = 2048

# PyTorch 1.x spelt the categories with capitals and without `gpu_`.
_GPU_KINDS = {"kernel": KERNEL, "gpu_memcpy": COPY, "gpu_memset": COPY, "memcpy": COPY, "memset": COPY}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime", "hip_runtime"}
_HOST = {"cpu_op", "user_annotation", "operator"}
# These repeat or describe the others, and take none of a GPU's time.
_ASIDE = _RUNTIME | {"python_function", "gpu_user_annotation", "trace", "overhead", "cuda_profiler_range"}
_MOST_NOTES = 8
_LATEST_US, _THOUSAND = Decimal(2**61 // 1000), Decimal(1000)


def _column() -> "array[int]":
    return array("q")


@dataclass(eq=False)
class Events:
    """What ran on the GPUs, in the file's order, and what the host did to launch it."""

    names: list[str] = field(default_factory=list)
    # For each of `names`: its kind, device, stream, start, end, correlation and external id.
    gpu: "array[int]" = field(default_factory=_column)
    # What communication kernels say of themselves, by their place in `names`.
    communications: dict[int, Communication] = field(default_factory=dict)
    # For each runtime call that may launch: its correlation, start and thread.
    launches: "array[int]" = field(default_factory=_column)
    # The same three columns, for each call that makes a stream or the host wait.
    waits: "array[int]" = field(default_factory=_column)
    # Recorded with `enable_cuda_sync_events`: stream, correlation, and the same two of the event it waits for.
    stream_waits: list[tuple[int, ...]] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    graph_launches: int = 0

    def extend(self, other: "Events") -> None:
        self.communications |= {len(self.names) + op: facts for op, facts in other.communications.items()}
        self.graph_launches += other.graph_launches
        for column in ("names", "gpu", "launches", "waits", "stream_waits", "calls"):
            getattr(self, column).extend(getattr(other, column))


@lru_cache(maxsize=4096)
def _runtime_role(name: str) -> str | None:
    if "WaitEvent" in name or "Synchronize" in name:
        return "wait"
    if "GraphLaunch" in name:
        return "graph"
    return "launch" if any(word in name.lower() for word in ("launch", "memcpy", "memset")) else None


def _nanoseconds(value: Any) -> int:
    """Decimal's arithmetic is far quicker with its own kind than with whole numbers."""
    if type(value) is not Decimal:
        if isinstance(value, bool | list):
            raise ValueError
        value = Decimal(value)
    if not abs(value) < _LATEST_US:
        raise ValueError
    return round(cast(Decimal, value * _THOUSAND))


def _id(value: object) -> int:
    if type(value) is int and 0 <= value < 2**62:
        return value
    number = whole_number(value.removeprefix("stream ") if isinstance(value, str) else value)
    return UNKNOWN if number is None else number


def too_many_kernels(path: Path) -> InputError:
    return InputError(f"{path}: holds more than the limit of {MAX_OPS:,} kernels; record fewer steps")


def count_kernels(path: Path, mark: str) -> None:
    """Refuse too many before any is parsed. Each has this `mark` in the file's text."""
    if holds_more(path, MAX_OPS, count_word(path, MAX_STREAM_BYTES, mark)):
        raise too_many_kernels(path)


def event_of(path: Path, where: str, start: object, end: object) -> dict[str, Any]:
    """The times of an event, from another profiler's record in nanoseconds."""
    start_ns, end_ns = (int(each) if type(each) is int else whole_number(each) for each in (start, end))
    if start_ns is None or end_ns is None or not -(2**61) < start_ns <= end_ns < 2**61:
        problem = f"'{str(start)[:30]}' to '{str(end)[:30]}' is not a span of nanoseconds"
        raise InputError(f"{path}: {where}: {problem}; record it again")
    return {"ph": "X", "ts": start_ns / _THOUSAND, "dur": (end_ns - start_ns) / _THOUSAND}


def read_events(path: Path, items: Iterable[Any], kernels: KernelNames, notes: Counter[str]) -> dict[str, Events]:
    """By `pid`, which is a process for the host's events and a device for a GPU's."""
    by_pid, count = defaultdict[str, Events](Events), 0
    names: dict[str, tuple[str, Role | None]] = {}
    threads: dict[str, int] = defaultdict(lambda: len(threads))
    for number, event in enumerate(items):
        if not isinstance(event, dict):
            continue
        category = str(event.get("cat")).strip().lower()
        if event.get("ph") not in ("X", "x"):
            if category in _GPU_KINDS:
                notes["a GPU's event is not a whole span (`ph` X), and is not used"] += 1
            continue
        name = str(event.get("name", ""))
        if category in _HOST:
            if call_level(name) is None:
                continue
        elif (
            category not in _GPU_KINDS
            and category != "cuda_sync"
            and not (category in _RUNTIME and _runtime_role(name))
        ):
            if category not in _ASIDE:
                note = f"events of the category '{category[:40]}' are not used"
                notes[note if note in notes or len(notes) < _MOST_NOTES else "other categories are not used"] += 1
            continue
        try:
            start_ns, time_ns = _nanoseconds(event.get("ts")), _nanoseconds(event.get("dur", 0))
            if time_ns < 0:
                raise ValueError
        except (ValueError, TypeError, ArithmeticError):
            problem = "`ts` and `dur` must be microseconds, and `dur` not negative"
            raise InputError(f"{path}: event {number} ('{name[:40]}'): {problem}; record it again") from None
        args, events = mapped(event.get("args")), by_pid[str(event.get("pid"))]
        if len(by_pid) > MAX_PIDS:
            raise InputError(f"{path}: passes the limit of {MAX_PIDS:,} processes and GPUs; give a file for each rank")
        correlation = _id(args.get("correlation"))
        if category in _RUNTIME:
            role = _runtime_role(name)
            events.graph_launches += role == "graph"
            column = events.waits if role == "wait" else events.launches
            column.extend((correlation, start_ns, threads[str(event.get("tid"))]))
            continue
        external = _id(args.get("External id", args.get("external id")))
        if category in _HOST:
            span = (threads[str(event.get("tid"))], start_ns, start_ns + time_ns)
            if call := describe_call(name, args, *span, external):
                events.calls.append(call)
            continue
        stream = _id(args.get("stream", event.get("tid")))
        if category == "cuda_sync":
            wait = (_id(args.get("wait_on_stream")), _id(args.get("wait_on_cuda_event_record_corr_id")))
            if "Stream Wait" in name and UNKNOWN not in wait:
                events.stream_waits.append((stream, correlation, *wait))
            continue
        if name not in names:
            names[name] = (name[:MAX_NAME_LENGTH], kernels.role(name))
        short_name, named = names[name]
        kind = _GPU_KINDS[category]
        if kind == KERNEL and (named.op != COMPUTE if named else "Collective name" in args):
            kind, events.communications[len(events.names)] = COMMUNICATION, describe_kernel(name, named, args)
        device = _id(args.get("device", event.get("pid")))
        events.names.append(short_name)
        events.gpu.extend((kind, device, stream, start_ns, start_ns + time_ns, correlation, external))
        if (count := count + 1) > MAX_OPS:
            raise too_many_kernels(path)
    return dict(by_pid)
