"""Nsight Systems' SQLite export, as the events of a profiler trace. Its times are nanoseconds."""

import json
import sqlite3
import struct
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fabricsim.spec.errors import InputError
from fabricsim.traces.limits import MAX_OPS
from fabricsim.traces.profiler.calls import CARRIED, Carried
from fabricsim.traces.profiler.events import event_of, too_many_kernels
from fabricsim.traces.profiler.nccl_ranges import GROUP_END, GROUP_START, OPS, Range, carried
from fabricsim.traces.profiler.reader import recordings_of
from fabricsim.traces.recording import NotATrace, Recording, Supplied, mapped, whole_number
from fabricsim.traces.streams import MAX_ITEM_BYTES, MAX_STREAM_BYTES

SQLITE_MARK = b"SQLite format 3\0"
MAX_STRINGS = 2_000_000

_KERNELS, _GRAPHS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_COPIES = {"CUPTI_ACTIVITY_KIND_MEMCPY": "Memcpy", "CUPTI_ACTIVITY_KIND_MEMSET": "Memset"}
_CALLS = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_NAMES = ("demangledName", "mangledName", "shortName")
_RANGES, _NCCL_CALLS = "NVTX_EVENTS", {GROUP_START, GROUP_END, *OPS}
# A payload follows its domain, its schema and two sizes. The widths are of NVTX's int, uint64 and size_t.
_PAYLOAD_HEAD, _WIDTHS = struct.Struct("<I4xI20x"), {5: 4, 18: 8, 22: 8}
# CUPTI's kinds of copy.
_DIRECTIONS = {1: " HtoD", 2: " DtoH", 8: " DtoD", 10: " PtoP"}
_WHOLE_GRAPHS = (
    "a CUDA graph is recorded as a whole, so it counts as one kernel and its collectives are hidden; "
    "profile with --cuda-graph-trace=node"
)


class _Export:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path, self.notes, self._database = path, Counter[str](), database
        # A view could be a query that never ends.
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self.tables = {name for (name,) in listed}

    def count(self, table: str) -> int:
        return int(self._database.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0]) if table in self.tables else 0

    def rows(self, table: str, *columns: str, distinct: bool = False) -> Iterator[Any]:
        """Versions differ in their tables and columns. One that is missing gives no rows, or None."""
        if table not in self.tables:
            return iter(())
        present = {row[1] for row in self._database.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{column}"' if column in present else "NULL" for column in columns)
        return self._database.execute(f"SELECT {'DISTINCT ' * distinct}{chosen} FROM {table}")

    def _on_gpu(self, table: str, *columns: str) -> Iterator[tuple[dict[str, Any], list[Any]]]:
        common = ("start", "end", "globalPid", "deviceId", "streamId", "correlationId")
        for start, end, process, device, stream, correlation, *rest in self.rows(table, *common, *columns):
            args = {"device": device, "stream": stream, "correlation": correlation}
            yield event_of(self.path, table, start, end) | {"pid": f"{_label(process)} {device}", "args": args}, rest

    def _strings(self) -> dict[object, str]:
        """Only those that are needed: a job that numbers its NVTX ranges has millions."""
        used = {key for keys in self.rows(_KERNELS, *_NAMES, distinct=True) for key in keys}
        used |= {key for table in _CALLS for (key,) in self.rows(table, "nameId", distinct=True)}
        if len(used) > MAX_STRINGS:
            raise InputError(f"{self.path}: holds more than the limit of {MAX_STRINGS:,} names; record fewer steps")
        listed = self.rows("StringIds", "id", "value")
        return {key: str(text)[:1000] for key, text in listed if key in used or text in _NCCL_CALLS}

    def _nccl_ranges(self, strings: dict[object, str]) -> dict[object, list[Range]]:
        """By thread."""
        fields, found = defaultdict[object, dict[str, slice]](dict), defaultdict[object, list[Range]](list)
        entries = self.rows("NVTX_PAYLOAD_SCHEMA_ENTRIES", "domainId", "schemaId", "name", "type", "offset")
        for domain, schema, name, kind, offset in (entry for entry in entries if entry[3] in _WIDTHS):
            first = _PAYLOAD_HEAD.size + (whole_number(offset) or 0)
            fields[domain, schema][name] = slice(first, first + _WIDTHS[kind])
        columns = ("start", "end", "globalTid", "text", "textId", "jsonText", "binaryData")
        for start, end, thread, text, key, as_json, data in self.rows(_RANGES, *columns):
            if (name := text or strings.get(key)) not in _NCCL_CALLS or type(start) is not int or type(end) is not int:
                continue
            payload: dict[str, Any] = {}
            if isinstance(data, bytes) and len(data) > _PAYLOAD_HEAD.size:
                own = fields[_PAYLOAD_HEAD.unpack_from(data)].items()
                payload = {field: int.from_bytes(data[at], "little") for field, at in own if at.stop <= len(data)}
            with suppress(ValueError, RecursionError):
                payload = payload or mapped(json.loads(as_json) if isinstance(as_json, str) else None)
            found[thread].append(Range(start, end, name, payload))
        return found

    def _carried(self, strings: dict[object, str]) -> dict[Hashable, Carried]:
        """What NCCL's ranges say of its kernels, by their process and correlation."""
        if not (ranges := self._nccl_ranges(strings)):
            return {}
        names = {key for key, text in strings.items() if "nccl" in text}
        rows = self.rows(_KERNELS, "globalPid", "correlationId", *_NAMES)
        kernels = {(_label(process), correlation) for process, correlation, *keys in rows if names.intersection(keys)}
        launches = defaultdict[object, dict[Hashable, int]](dict)
        for table in _CALLS:
            for start, thread, correlation in self.rows(table, "start", "globalTid", "correlationId"):
                if thread in ranges and type(start) is int and (key := (_label(thread), correlation)) in kernels:
                    launches[thread][key] = start
        found = dict[Hashable, Carried]()
        for thread, starts in launches.items():
            in_order = sorted(((start, key) for key, start in starts.items()), key=lambda each: each[0])
            found |= {key: Carried(batch) for key, batch in carried(ranges[thread], in_order) if batch}
        return found

    def events(self) -> Iterator[dict[str, Any]]:
        batches = self._carried(strings := self._strings())
        for event, (process, *keys) in self._on_gpu(_KERNELS, "globalPid", *_NAMES):
            if (name := next((strings[key] for key in keys if key in strings), None)) is None:
                raise InputError(f"{self.path}: {_KERNELS}: a kernel's name is not in StringIds; export it again")
            if batches and (batch := batches.pop((_label(process), event["args"]["correlation"]), None)):
                event["args"][CARRIED] = batch
            yield event | {"cat": "kernel", "name": name}
        for event, _ in self._on_gpu(_GRAPHS):
            self.notes[_WHOLE_GRAPHS] += 1
            yield event | {"cat": "kernel", "name": "CUDA graph"}
        for table, name in _COPIES.items():
            for event, (kind,) in self._on_gpu(table, "copyKind"):
                yield event | {"cat": "gpu_memcpy", "name": name + _DIRECTIONS.get(kind, "")}
        for table in _CALLS:
            for start, end, thread, correlation, key in self.rows(
                table, "start", "end", "globalTid", "correlationId", "nameId"
            ):
                call = {"cat": "cuda_runtime", "name": strings.get(key, ""), "args": {"correlation": correlation}}
                yield event_of(self.path, table, start, end) | call | {"pid": _label(thread), "tid": thread}
        if self.count(_RANGES):
            self.notes["NVTX ranges other than NCCL's are not used"] = 1

    def header(self) -> dict[str, Any]:
        devices = [{"id": number, "name": name} for number, name in self.rows("TARGET_INFO_GPU", "id", "name")]
        (epoch_ns,) = next(self.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"), (0,))
        return {"deviceProperties": devices, "baseTimeNanoseconds": epoch_ns}


def _label(global_id: object) -> str:
    """A global id holds the process in its second 24 bits, and the thread below."""
    return f"[process {(whole_number(global_id, 2**63) or 0) >> 24 & 0xFFFFFF}]"


def _check(export: _Export) -> None:
    path = export.path
    if any(name.startswith("rocpd_") for name in map(str, export.tables)):
        raise NotATrace(
            f"{path}: a ROCm profile database (rocpd), which is not read; profile with "
            "`rocprofv3 --kernel-trace --hip-trace --output-format json`"
        )
    if "StringIds" not in export.tables:
        raise NotATrace(f"{path}: an SQLite file, but not from Nsight Systems; give one from `nsys export -t sqlite`")
    if sum(map(export.count, (_KERNELS, _GRAPHS, *_COPIES))) > MAX_OPS:
        raise too_many_kernels(path)


def read_nsight(path: Path, supplied: Supplied) -> list[Recording]:
    if path.stat().st_size > MAX_STREAM_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_STREAM_BYTES:,} bytes; record fewer steps")
    try:
        # Read as immutable, so that SQLite writes nothing beside it.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_ITEM_BYTES)
            database.text_factory = lambda text: text.decode(errors="replace")
            export = _Export(path, database)
            _check(export)
            form = "an Nsight Systems export, with times in nanoseconds"
            return recordings_of(path, form, export.events(), export.header, supplied, export.notes)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InputError(f"{path}: the database is damaged or cut short ({error}); export it again") from None
