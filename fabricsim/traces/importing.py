"""`fabricsim import`: recognise each file by its content, read it, and write one trace of all ranks."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fabricsim.files.content import text_chunks
from fabricsim.files.paths import is_folder
from fabricsim.results.header import installed_version
from fabricsim.spec.errors import InputError
from fabricsim.spec.ranks import format_ranks
from fabricsim.traces.chakra import proto as chakra_proto
from fabricsim.traces.chakra import reader as chakra
from fabricsim.traces.chakra.export import GROUPS_FILE
from fabricsim.traces.files import write_trace
from fabricsim.traces.format import FORMAT
from fabricsim.traces.job import RecordedJob
from fabricsim.traces.limits import MAX_FILE_BYTES, too_long_to_replay
from fabricsim.traces.profiler.reader import read_profiler_trace
from fabricsim.traces.ranks import Disagreement, assemble, peer_of
from fabricsim.traces.recording import (
    COMMUNICATION,
    COPY,
    EXPERT_OPS,
    HOST,
    KERNEL,
    TRANSFERS,
    Communication,
    Recording,
    Supplied,
)
from fabricsim.traces.streams import MAX_STREAM_BYTES, JsonStream

log = logging.getLogger(__name__)

_OP_OF_KIND = {COPY: "copy", HOST: "host"}


class NotATrace(InputError):
    """Such a file is passed over in a folder, and refused when it is named."""


@dataclass(frozen=True, repr=False)
class Imported:
    """What was found. All but `ranks` and `warnings` is of the lowest rank that has a file."""

    path: Path
    ranks: int
    gpu: str | None
    kernels: int
    kernel_time_s: float
    copies: int
    copy_time_s: float
    # From the first op's start to the last one's end. Chakra traces have no clock.
    recorded_time_s: float | None
    # Each has `op`, `bytes`, `ranks` and `recorded_time_s`.
    collectives: list[dict[str, Any]]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)


def _starts_as_chakra(path: Path) -> bool:
    try:
        messages = chakra_proto.read_messages(path)
        metadata, node = next(messages, None), next(messages, None)
    except (DecodeError, UnicodeDecodeError):
        return False
    return bool(metadata and node and (metadata.version or metadata.attr or node.name or node.type))


def read_recording(path: Path) -> Recording:
    if _starts_as_chakra(path):
        return chakra.read_protobuf(path)
    if next(text_chunks(path, MAX_STREAM_BYTES), "").lstrip().startswith(("{", "[")):
        file = JsonStream(path)
        header, key = file.head()
        if key == "nodes":
            raise NotATrace(
                f"{path}: a PyTorch host execution trace, which has no times or kernels; give the profiler trace of "
                "the same run, or the .et that chakra_trace_link and chakra_converter make of the two"
            )
        if key == "programs":
            raise NotATrace(f"{path}: is a fabricsim trace already; give it to `fabricsim run` as the workload")
        if key == "workload_graph":
            return chakra.read_json(file, header, "workload_graph.item")
        first = next(file.items("item"), None) if key == "" else header
        if key == "traceEvents" or (key == "" and isinstance(first, dict) and "ph" in first):
            return read_profiler_trace(file, header, key or "")
        if isinstance(first, dict) and first.keys() & {"attr", "version", "Id", "id"}:
            return chakra.read_json(file, {}, "item" if key == "" else "")
    damaged = ", or it is damaged" if ".et" in path.suffixes else ""
    raise NotATrace(f"{path}: neither a PyTorch profiler trace nor a Chakra trace{damaged}; give one of those")


def number_order(path: Path) -> str:
    """A sort key that puts rank 2 before rank 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _read_folder(folder: Path, skipped: list[str]) -> list[Recording]:
    files = [path for path in folder.iterdir() if path.is_file() and path.name[0] != "." and path.name != GROUPS_FILE]
    recordings, refusals = [], {}
    for path in sorted(files, key=number_order):
        try:
            recordings.append(read_recording(path))
            log.info("read %s", path)
        except NotATrace as refusal:
            if ".et" in path.suffixes:
                raise
            refusals[path.name] = refusal
    if not recordings:
        raise next(iter(refusals.values()), InputError(f"{folder}: holds no files; name the one with the traces"))
    skipped += [f"{name} is not a trace to import, and is passed over" for name in list(refusals)[:5]]
    return recordings


def _read_all(paths: Sequence[Path], output: Path, skipped: list[str]) -> list[Recording]:
    recordings = []
    # The groups that `export` lists for ASTRA-sim follow from the ranks' own files.
    for path in [path for path in paths if path.name != GROUPS_FILE] or paths:
        recordings += _read_folder(path, skipped) if is_folder(path) else [read_recording(path)]
    if output.resolve() in (recording.path.resolve() for recording in recordings):
        raise InputError(f"{output}: is also an input, and would be lost; choose another name")
    return recordings


def _assemble(recordings: list[Recording], supplied: Supplied) -> RecordedJob:
    try:
        return assemble(recordings, supplied)
    except Disagreement:
        lowest = min(recordings, key=lambda recording: recording.rank or 0)
        if len(recordings) >= (lowest.world_size or supplied.ranks or 0):
            raise
    # A sample of a job's ranks is going to be copied anyway.
    job = assemble([read_recording(lowest.path)], supplied)
    job.notes[f"the files' collectives come in different orders, so only {lowest.path.name} is used"] = 1
    return job


def _communication(job: RecordedJob, facts: Communication, supplied: Supplied) -> dict[str, Any]:
    if facts.op in TRANSFERS:
        return {"kind": facts.op, "bytes": facts.size_bytes, "tag": facts.tag}
    op = {"kind": "collective", "op": facts.op, "group": job.group_names[facts.members or ()], "tag": facts.tag}
    if facts.op in EXPERT_OPS and supplied.experts:
        return op | {"experts": supplied.experts.model_dump() | {"token_bytes": facts.size_bytes}}
    if facts.splits and (total := sum(facts.splits)):
        op["bytes_to"] = [facts.size_bytes * split // total for split in facts.splits]  # type: ignore[assignment]
    return op | {"bytes": facts.size_bytes, "root": facts.peer}


def _ops(job: RecordedJob, source: int, rank: int, supplied: Supplied, host_gaps: bool) -> Iterator[dict[str, Any]]:
    """The ops of `source` as `rank` runs them, without the keys that have their defaults."""
    recording = job.recordings[source]
    awaited = {place for after in recording.after.values() for place in after}
    for place, (name, kind) in enumerate(zip(recording.names, recording.kinds, strict=True)):
        time_ns, op = recording.times_ns[place], dict[str, Any]()
        if kind == COMMUNICATION:
            facts = recording.communications[place]
            op = {key: value for key, value in _communication(job, facts, supplied).items() if value}
            if facts.op in TRANSFERS:
                op |= {"peer": peer_of(job, source, facts, rank) - rank, "relative": True}
            op |= {"recorded_ns": time_ns} if time_ns else {}
        else:
            op = {"kind": "kernel", "time_ns": time_ns} | ({} if kind == KERNEL else {"op": _OP_OF_KIND[kind]})
        if stream := recording.streams[place]:
            op["stream"] = stream
        if host_gaps and (gap_ns := recording.gaps_ns[place]):
            op["gap_ns"] = gap_ns
        if place in awaited:
            op["id"] = str(place)
        if place in recording.after:
            op["after"] = list(map(str, recording.after[place]))
        op["name"] = name
        yield op


def _programs(job: RecordedJob, supplied: Supplied, host_gaps: bool) -> list[dict[str, Any]]:
    """Ranks whose ops are the same share a program."""
    shared: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    for source, recording in job.recordings.items():
        columns = (recording.kinds, recording.streams, recording.times_ns, recording.gaps_ns)
        collectives = [_communication(job, facts, supplied) for facts in recording.communications.values()]
        digest = hashlib.sha256(repr((recording.after, collectives)).encode())
        for column in columns:
            digest.update(column)
        for name in recording.names if len(job.recordings) > 1 else ():
            digest.update(name.encode(errors="replace"))
        transfers = {facts.peer: facts for facts in recording.communications.values() if facts.op in TRANSFERS}
        pattern = tuple(list(transfers).index(f.peer) for f in recording.communications.values() if f.op in TRANSFERS)
        for rank in job.copies[source]:
            offsets = tuple(peer_of(job, source, facts, rank) - rank for facts in transfers.values())
            shared[digest.digest(), pattern, offsets].append((source, rank))
    return [
        {
            "ranks": format_ranks(tuple(sorted(rank for _, rank in users))),
            "blocks": [{"ops": _ops(job, *users[0], supplied, host_gaps)}],
        }
        for users in shared.values()
    ]


def _warnings(job: RecordedJob, host_gaps: bool) -> list[str]:
    """A note that several ranks share is given once, with the lowest one's count."""
    notes = dict(job.notes)
    for recording in job.recordings.values():
        notes |= {note: count for note, count in recording.notes.items() if note not in notes}
    lowest = next(iter(job.recordings.values()))
    if host_gaps and lowest.span_ns and lowest.communications and sum(lowest.times_ns) < lowest.span_ns / 2:
        idle = f"the GPU is idle for {1 - sum(lowest.times_ns) / lowest.span_ns:.0%} of the recording"
        notes[f"{idle}, and replay adds the fabric's time to those host gaps; --no-host-gaps leaves them out"] = 1
    return [f"{note} ({count} times)" if count > 1 else note for note, count in notes.items()]


def _beyond_replay(job: RecordedJob, output: Path) -> list[str]:
    """Warn if the trace is too large to replay, which a replay would learn only after minutes of loading."""
    sizes = [(len(job.copies[rank]), recording) for rank, recording in job.recordings.items()]
    steps = sum(ranks * len(recording.names) for ranks, recording in sizes)
    communication_ops = sum(ranks * len(recording.communications) for ranks, recording in sizes)
    problem = too_long_to_replay(max(len(recording.names) for _, recording in sizes), steps, communication_ops)
    if output.stat().st_size > MAX_FILE_BYTES:
        problem = f"is larger than the limit of {MAX_FILE_BYTES:,} bytes for a replay"
    return [f"the trace {problem}; profile fewer steps"] if problem else []


def import_files(paths: Sequence[Path], output: Path, supplied: Supplied, host_gaps: bool) -> Imported:
    skipped: list[str] = []
    recordings = _read_all(paths, output, skipped)
    job = _assemble(recordings, supplied)
    lowest, warnings = next(iter(job.recordings.values())), _warnings(job, host_gaps)
    source = {key: value for key, value in lowest.source.items() if value}
    source["details"] = {"imported_from": lowest.path.name, "files": len(job.recordings), "assumed": warnings}
    if lowest.span_ns is not None:
        source["details"]["recorded_ns"] = lowest.span_ns
    groups = {name: [format_ranks(group) for group in groups] for name, groups in job.groups.items()}
    programs = _programs(job, supplied, host_gaps)
    write_trace(
        {"format": FORMAT, "ranks": job.ranks, "source": source, "groups": groups, "programs": programs}, output
    )
    kinds, times_ns = np.frombuffer(lowest.kinds, np.uint8), np.asarray(lowest.times_ns, float)
    return Imported(
        path=output,
        ranks=job.ranks,
        gpu=source.get("gpu"),
        kernels=lowest.kinds.count(KERNEL),
        kernel_time_s=float(times_ns[kinds == KERNEL].sum()) / 1e9,
        copies=lowest.kinds.count(COPY),
        copy_time_s=float(times_ns[kinds == COPY].sum()) / 1e9,
        recorded_time_s=None if lowest.span_ns is None else lowest.span_ns / 1e9,
        collectives=[
            {
                "op": facts.op,
                "bytes": facts.size_bytes,
                "ranks": 2 if facts.op in TRANSFERS else len(facts.members or ()),
                "recorded_time_s": lowest.times_ns[place] / 1e9,
            }
            for place, facts in lowest.communications.items()
        ],
        warnings=[*skipped, *warnings, *_beyond_replay(job, output)],
    )
