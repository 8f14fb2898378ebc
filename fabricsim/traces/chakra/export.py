"""A trace as Chakra files, one per rank, as ASTRA-sim reads them."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.units import ceil_div
from fabricsim.traces.chakra import proto
from fabricsim.traces.chakra.folder import write_export
from fabricsim.traces.format import Collective, Kernel, Op, Program, Trace

# The limit counts ops over all ranks, since each rank has a file of its own.
MAX_OPS = 20_000_000
ENCODINGS = ("et", "json")
GROUPS_FILE = "comm_groups.json"

_COMM_TYPES = {op: number for number, op in reversed(proto.COMM_TYPES.items())}
# ASTRA-sim's Workload.cc simulates all_reduce, all_gather, reduce_scatter and all_to_all.
_NOT_SIMULATED = {
    "broadcast": "ASTRA-sim does not simulate broadcast: it takes the recorded time, or none, on every network",
    "reduce": "ASTRA-sim cannot run reduce, and stops at the first; make each an all_reduce, or a kernel",
    "barrier": "ASTRA-sim cannot run barrier, and stops at the first; make each a small all_reduce, or a kernel",
}

# A node's id, name, type, dependencies, whole microseconds and attributes.
_Node = tuple[int, str, int, list[int], int, dict[str, Any]]


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    ranks: int
    warnings: list[str]


class _Exporter:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.warnings: dict[str, None] = {}
        # ASTRA-sim numbers its groups from 1, and takes a collective without one to span all ranks.
        self.groups: dict[tuple[str | None, int, tuple[int, ...]], str] = {}
        self._group_of = {(name, r): group for name, groups in trace.groups.items() for group in groups for r in group}
        self._everyone = tuple(range(trace.ranks))

    def _collective(self, op: Collective, rank: int) -> dict[str, Any]:
        members = self._everyone if op.group is None else self._group_of[op.group, rank]
        size_bytes, name = op.bytes, op.op if op.op in _COMM_TYPES else "all_to_all"
        if name in _NOT_SIMULATED:
            self.warnings[_NOT_SIMULATED[name]] = None
        if op.bytes_to is not None:
            size_bytes = sum(op.bytes_to)
            self.warnings["Chakra has no uneven exchange, so each becomes an even all_to_all of the same total"] = None
        elif op.experts:
            size_bytes = op.experts.tokens * op.experts.top_k * op.experts.token_bytes
            self.warnings["dispatch and combine become even all_to_all, with a copy of each token per expert"] = None
        attributes: dict[str, Any] = {"comm_type": _COMM_TYPES[name]}
        attributes["comm_size"] = ceil_div(size_bytes, len(members)) if name == "all_gather" else size_bytes
        if op.group is not None or op.tag:
            attributes["pg_name"] = self.groups.setdefault((op.group, op.tag, members), str(len(self.groups) + 1))
        return attributes | ({"comm_root": op.root} if op.root else {})

    def _describe(self, op: Op, rank: int) -> tuple[int, float, dict[str, Any]]:
        if isinstance(op, Kernel):
            return proto.COMP_NODE, op.time_ns, {}
        if isinstance(op, Collective):
            return proto.COLLECTIVE_NODE, op.recorded_ns or 0, self._collective(op, rank)
        peer, sends = op.peer + rank * op.relative, op.kind == "send"
        ends = {"comm_src": rank if sends else peer, "comm_dst": peer if sends else rank}
        attributes = ends | {"comm_tag": op.tag % 2**31, "comm_size": op.bytes}
        return proto.SEND_NODE if sends else proto.RECV_NODE, op.recorded_ns or 0, attributes

    def nodes(self, program: Program, rank: int) -> Iterator[_Node]:
        """A host gap becomes a CPU node. Chakra counts whole microseconds, so each rounding is carried to the next."""
        ids, carried_ns = count(), Counter[tuple[int, bool, int]]()
        latest: dict[int, int] = {}
        named: dict[str | None, int] = {}
        streams: dict[int, int] = {}
        for op in (op for block in program.blocks for _ in range(block.repeat) for op in block.ops):
            deps = {named[name] for name in op.after} | ({latest[op.stream]} if op.stream in latest else set())
            is_host = isinstance(op, Kernel) and op.op == "host" and not op.time_ns
            parts = []
            if op.gap_ns or is_host:
                parts.append((True, "host", proto.COMP_NODE, op.gap_ns, dict[str, Any]()))
            if not is_host:
                parts.append((False, op.name or op.kind, *self._describe(op, rank)))
            for on_cpu, name, node_type, time_ns, attributes in parts:
                key = (op.stream, on_cpu, node_type)
                micros, carried_ns[key] = divmod(carried_ns[key] + round(time_ns), 1000)
                node_id, thread = next(ids), streams.setdefault(op.stream, len(streams))
                common = {"is_cpu_op": on_cpu, "tid": thread, "duration_ns": round(time_ns)}
                yield node_id, name, node_type, sorted(deps), micros, common | attributes
                deps = {node_id}
            latest[op.stream] = named[op.id] = node_id


def _as_protobuf(metadata: dict[str, Any], nodes: Iterator[_Node]) -> Iterator[bytes]:
    message = proto.GlobalMetadata(version="0.0.4")
    proto.set_attributes(message, metadata)
    yield proto.framed(message)
    for node_id, name, node_type, deps, micros, attributes in nodes:
        message = proto.Node(
            id=node_id, name=name.encode(errors="replace"), type=node_type, data_deps=deps, duration_micros=micros
        )
        proto.set_attributes(message, attributes)
        yield proto.framed(message)


def _as_json(metadata: dict[str, Any], nodes: Iterator[_Node]) -> Iterator[bytes]:
    yield json.dumps(metadata)[:-1].encode() + b', "workload_graph": ['
    for node_id, name, node_type, deps, micros, attributes in nodes:
        node = {"Id": node_id, "Name": name, "NodeType": node_type, "data_deps": deps, "runtime": micros} | attributes
        yield (b",\n" if node_id else b"\n") + json.dumps(node).encode()
    yield b"]}\n"


def export_chakra(trace: Trace, folder: Path, name: str, encoding: str) -> Exported:
    if encoding not in ENCODINGS:
        raise InputError(f"--encoding: '{encoding}' is not a choice; {suggest(encoding, ENCODINGS)}")
    if trace.steps > MAX_OPS:
        raise InputError(f"{name}: runs {trace.steps:,} ops in all, past the limit of {MAX_OPS:,}; export fewer steps")
    exporter, encode = _Exporter(trace), _as_protobuf if encoding == "et" else _as_json
    metadata = {"ngpus": trace.ranks} | trace.source.model_dump(include={"gpu", "accelerator"}, exclude_none=True)
    programs = {rank: program for program in trace.programs for rank in program.ranks}

    def contents() -> Iterator[tuple[str, bytes | Iterator[bytes]]]:
        for rank in range(trace.ranks):
            yield f"{name}.{rank}.{encoding}", encode(metadata, exporter.nodes(programs[rank], rank))
        if exporter.groups:
            yield GROUPS_FILE, (json.dumps({number: key[2] for key, number in exporter.groups.items()}) + "\n").encode()

    files = write_export(folder, name, contents(), folder / GROUPS_FILE)
    return Exported(files, trace.ranks, list(exporter.warnings))
