"""MLCommons Chakra execution traces, as protobuf or JSON: a graph of nodes becomes ops on streams."""

import heapq
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from fabricsim.files.content import count_word, holds_more
from fabricsim.spec.errors import InputError
from fabricsim.traces.chakra import proto
from fabricsim.traces.kernel_names import op_named
from fabricsim.traces.recording import (
    COMMUNICATION,
    COPY,
    HOST,
    KERNEL,
    MAX_NAME_LENGTH,
    Communication,
    Recording,
    listed,
    mapped,
    whole_number,
    whole_numbers,
)
from fabricsim.traces.streams import MAX_STREAM_BYTES, JsonStream

MAX_NODES = 2_000_000

_TYPE_NAMES = ("INVALID", "METADATA", "MEM_LOAD", "MEM_STORE", "COMP", "COMM_SEND", "COMM_RECV", "COMM_COLL")
_TYPES = {f"{name}_NODE": number for number, name in enumerate(_TYPE_NAMES)}
_TRANSFERS = {proto.SEND_NODE: "send", proto.RECV_NODE: "recv"}
_JSON_KEYS = {"Id": "id", "Name": "name", "NodeType": "type", "runtime": "duration_micros"}


class _Node(NamedTuple):
    name: str
    kind: int
    # Nodes of one stream run one at a time.
    stream: str
    time_ns: int
    data_deps: tuple[int, ...]
    ctrl_deps: tuple[int, ...]
    facts: Communication | None


def _too_many(path: Path) -> InputError:
    return InputError(f"{path}: holds more than the limit of {MAX_NODES:,} nodes; record fewer steps")


def read_protobuf(path: Path) -> Recording:
    recording = Recording(path)
    try:
        # The metadata is a message too, and about two bytes give the length of each.
        if holds_more(path, MAX_NODES + 1, ((len(frame) + 2, 1) for frame in proto.read_frames(path))):
            raise _too_many(path)
        messages = proto.read_messages(path)
        metadata = next(messages, None)
        _describe(recording, proto.attributes(metadata) if metadata else {})
        _add_nodes(recording, map(_protobuf_fields, messages))
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{path}: the Chakra trace is damaged or cut short; write it again") from None
    return recording


def read_json(file: JsonStream, header: dict[str, Any], prefix: str) -> Recording:
    recording = Recording(file.path)
    id_key = '"Id"' if "Id" in mapped(next(file.items(prefix), None)) else '"id"'
    if holds_more(file.path, MAX_NODES, count_word(file.path, MAX_STREAM_BYTES, id_key)):
        raise _too_many(file.path)
    _add_nodes(recording, (_json_fields(mapped(item)) for item in file.items(prefix, ("ngpus",))))
    _describe(recording, header if "ngpus" in header else header | {"ngpus": file.top_level("ngpus")})
    return recording


def _describe(recording: Recording, metadata: dict[str, Any]) -> None:
    recording.world_size = whole_number(metadata.get("ngpus")) or recording.world_size
    recording.source = {key: str(metadata[key]) for key in ("gpu", "accelerator") if metadata.get(key)}


def _protobuf_fields(node: Any) -> dict[str, Any]:
    fields = {"id": node.id, "name": node.name, "type": node.type, "duration_micros": node.duration_micros}
    fields |= {"data_deps": list(node.data_deps), "ctrl_deps": list(node.ctrl_deps)}
    inputs = {"inputs": {"values": node.inputs.values}} if "process_group" in str(node.name) else {}
    return proto.attributes(node) | fields | inputs


def _json_fields(node: dict[str, Any]) -> dict[str, Any]:
    """From Chakra's own JSON, or from protobuf's, which has camel case and a list of attributes."""
    fields = {_JSON_KEYS.get(key) or re.sub(r"(?<=[a-z])([A-Z])", r"_\1", key).lower(): node[key] for key in node}
    for attribute in map(mapped, listed(node.get("attr"))):
        values = [value for key, value in attribute.items() if key.lower().endswith("val")]
        fields.setdefault(str(attribute.get("name")), values[0] if values else None)
    return fields


def _read_process_groups(recording: Recording, values: str) -> None:
    """PyTorch lists its groups in the input of one node. No `ranks` means all of them."""
    for text in re.findall(r"\{[^{}]*\}", values.replace('\\"', '"')):
        try:
            group = mapped(json.loads(text))
        except (ValueError, RecursionError):
            continue
        if members := whole_numbers(group.get("ranks")):
            recording.process_groups[str(group.get("pg_name"))] = members
        elif size := whole_number(group.get("group_size"), 2**20):
            recording.world_size, recording.process_groups[str(group.get("pg_name"))] = size, tuple(range(size))


def _communication(node_type: int, name: str, fields: dict[str, Any]) -> Communication:
    size_bytes, comm_type = whole_number(fields.get("comm_size")), fields.get("comm_type")
    facts = Communication(whole=size_bytes, dtype="int8")
    if node_type in _TRANSFERS:
        facts.op, facts.tag = _TRANSFERS[node_type], whole_number(fields.get("comm_tag"))
        facts.peer = whole_number(fields.get("comm_dst" if facts.op == "send" else "comm_src"))
        return facts
    number = whole_number(comm_type)
    facts.op = op_named(str(comm_type or name)) if number is None else proto.COMM_TYPES.get(number)
    facts.peer = whole_number(fields.get("comm_root"))
    if fields.get("pg_name") not in (None, ""):
        facts.process_group = str(fields["pg_name"])
    # Chakra gives the input's size, which for an all_gather is one rank's share.
    if facts.op == "all_gather":
        facts.whole, facts.shard = None, size_bytes
    return facts


def _node(recording: Recording, fields: dict[str, Any]) -> _Node:
    name = sys.intern(str(fields.get("name", ""))[:MAX_NAME_LENGTH])
    given = fields.get("type", 0)
    node_type = _TYPES.get(given, len(_TYPES)) if isinstance(given, str) and "_NODE" in given else whole_number(given)
    if node_type is None:
        raise InputError(f"{recording.path}: node {fields.get('id')}: '{given}' is not a type; give 4 for compute")
    micros = fields.get("duration_micros", 0)
    if whole_number(micros) is None:
        raise InputError(f"{recording.path}: node {fields.get('id')}: '{micros}' is not a duration; give microseconds")
    exact_ns = whole_number(fields.get("duration_ns"))
    time_ns = round(Decimal(micros) * 1000) if exact_ns is None else exact_ns
    on_cpu, facts, kind = str(fields.get("is_cpu_op")).lower() in ("true", "1"), None, HOST
    stream = fields.get("stream", fields.get("tid"))
    if "process_group" in name:
        _read_process_groups(recording, str(mapped(fields.get("inputs")).get("values")))
    if node_type in (proto.COLLECTIVE_NODE, *_TRANSFERS) and (not on_cpu or "comm_size" in fields):
        facts = _communication(node_type, name, fields)
    if on_cpu or node_type <= proto.METADATA_NODE:
        stream = f"host {fields.get('tid')}"
    elif facts:
        kind = COMMUNICATION
        if stream is None:
            stream = (
                f"{facts.op} {facts.peer} {facts.tag}" if node_type in _TRANSFERS else f"group {facts.process_group}"
            )
    else:
        kind = KERNEL if node_type == proto.COMP_NODE and not name.startswith(("Memcpy", "Memset")) else COPY
        if not time_ns and (fields.get("num_ops") or fields.get("tensor_size")):
            recording.notes["a node gives its work (`num_ops`, `tensor_size`) but no duration, and takes no time"] += 1
    deps = (whole_numbers(fields.get(key)) or () for key in ("data_deps", "ctrl_deps"))
    return _Node(name, kind, sys.intern(str(stream)), time_ns, next(deps), next(deps), facts)


def _in_order(path: Path, waits_for: dict[int, set[int]]) -> Iterator[int]:
    """The file's order, as far as the dependencies allow."""
    ids = list(waits_for)
    waiting = [len(deps) for deps in waits_for.values()]
    followers = defaultdict(list)
    for place, deps in enumerate(waits_for.values()):
        for dep in deps:
            followers[dep].append(place)
    ready = [place for place, count in enumerate(waiting) if not count]
    while ready:
        yield (done := ids[heapq.heappop(ready)])
        for place in followers.pop(done, ()):
            waiting[place] -= 1
            if not waiting[place]:
                heapq.heappush(ready, place)
    if followers:
        stuck = next(each for each, count in zip(ids, waiting, strict=True) if count)
        raise InputError(f"{path}: node {stuck}: its dependencies lead into a cycle; remove one of them")


def _add_nodes(recording: Recording, all_fields: Iterable[dict[str, Any]]) -> None:
    nodes: dict[int, _Node] = {}
    for fields in all_fields:
        if not fields.keys() & {"id", "type"}:
            continue
        node_id = whole_number(fields.get("id", 0), 2**64)
        if node_id is None or node_id in nodes:
            raise InputError(f"{recording.path}: node {fields.get('id')}: each node needs a number of its own as `id`")
        nodes[node_id] = _node(recording, fields)
        if len(nodes) > MAX_NODES:
            raise _too_many(recording.path)
    if not nodes:
        raise InputError(f"{recording.path}: holds no nodes; give a Chakra trace of at least one")
    # In a trace from PyTorch, which has CPU ops, a control dependency names the caller and orders nothing.
    from_pytorch = any(node.stream.startswith("host") and node.ctrl_deps for node in nodes.values())
    has_kernels = any(node.kind == COMMUNICATION for node in nodes.values())
    waits_for = {}
    for node_id, node in nodes.items():
        deps = {*node.data_deps, *(() if from_pytorch else node.ctrl_deps)} - {node_id}
        waits_for[node_id] = {dep for dep in deps if dep in nodes}
        if any(dep not in nodes for dep in node.data_deps):
            recording.notes["a node depends on one that is not in the file, which is taken as done"] += 1
    streams: dict[str, int] = {}
    places: dict[int, int] = {}
    for node_id in _in_order(recording.path, waits_for):
        node = nodes[node_id]
        # A collective's CPU node only launches it, unless nothing else stands for it.
        kind = COMMUNICATION if node.facts and not has_kernels else node.kind
        times_ns = (0, node.time_ns) if kind == HOST else (node.time_ns, 0)
        after = [places[dep] for dep in waits_for[node_id]]
        places[node_id] = recording.add(
            node.name, kind, streams.setdefault(node.stream, len(streams)), *times_ns, after
        )
        if node.facts and kind == COMMUNICATION:
            recording.communications[places[node_id]] = node.facts
