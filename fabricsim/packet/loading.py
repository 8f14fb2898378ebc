"""Writing a graph's messages and gates into the core's tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabricsim.packet.core import state
from fabricsim.packet.graph import ADDED, NO_GATE, PULLED, MessageGraph, Messages
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.memory import Memory
from fabricsim.topology.plane import Ints

# Each field is written in a pass of its own, so the rows are taken in blocks that stay in the cache.
_BLOCK_ROWS = 4096


def load_messages(
    hardware: Hardware, memory: Memory, messages: Messages, rows: slice, first_gate: int, traffic_class: str, job: int
) -> None:
    routed, gpus = messages.link < 0, memory.core.gpus
    outside = (np.minimum(messages.src, messages.dst) < 0) | (np.maximum(messages.src, messages.dst) >= gpus)
    if (routed & (outside | (messages.src == messages.dst))).any():
        raise ValueError("a message must go from one GPU of the system to another")
    networks, crosses = hardware.wiring.networks, messages.crosses(hardware.topology.domain_gpus)
    fabric = np.where(routed, crosses, messages.link >= networks[0].links.stop).astype(np.int8)
    names = [list(network.fabric.classes) for network in networks]
    classes = np.array([known.index(traffic_class) if traffic_class in known else 0 for known in names], np.int8)
    columns = {
        "src": messages.src,
        "dst": messages.dst,
        "link": messages.link,
        "size_bytes": messages.size_bytes,
        "left_bytes": messages.size_bytes,
        "fabric": fabric,
        "traffic_class": classes[fabric],
        "done_gate": _gate_rows(messages.done, first_gate),
        "sent_gate": _gate_rows(messages.sent, first_gate),
        "added": messages.kind == ADDED,
        "pulled": messages.kind == PULLED,
        "issue_ps": messages.issue_ps,
        "limit_bytes": _limits_bytes(hardware, memory, messages, fabric),
    }
    # The rows start as zeros.
    columns = {name: column for name, column in columns.items() if column.any()}
    for first in range(0, len(fabric), _BLOCK_ROWS):
        block = slice(first, first + _BLOCK_ROWS)
        table = memory["messages"][rows][block]
        table["start_ps"], table["finish_ps"], table["job"] = -1, -1, job
        for name, column in columns.items():
            table[name] = column[block]
    if "limit_bytes" in columns:
        memory.core.limited = 1
        memory.add_table("connection_pool", "grants")
    if "issue_ps" in columns:
        memory.core.timed = 1
        memory.add_table("piece_pool", "issues")
    if job:
        _add_job(memory, job)


def _gate_rows(gates: Ints, first_gate: int) -> NDArray[Any]:
    return np.where(gates == NO_GATE, 0, gates.astype(np.int32) + first_gate)


def _add_job(memory: Memory, job: int) -> None:
    core = memory.core
    pairs = (job + 1) * core.networks * state.ROLES * core.gpus**2
    if len(memory["pairs"]) < pairs:
        memory.allocate("pairs", 2 * pairs, keep=len(memory["pairs"]))
    memory.add_table("connection_pool", "jobs")
    core.has_jobs = 1


def _limits_bytes(hardware: Hardware, memory: Memory, messages: Messages, fabric: NDArray[np.int8]) -> Ints:
    """A message is under the lower of its endpoint's limit and its kernel's, if anything answers it."""
    pulled, limits_bytes = messages.kind == PULLED, np.zeros(len(fabric), np.int64)
    for number, network in enumerate(hardware.wiring.networks):
        own, spec = (fabric == number) & (messages.link < 0), network.fabric
        if (own & (pulled | (messages.issue_ps > 0))).any():
            memory.core.fabrics[number].transacts = 1
        if spec.endpoint.outstanding_bytes:
            limits_bytes[own & (pulled | spec.answers_stores)] = spec.endpoint.outstanding_bytes
    kernels = np.flatnonzero(pulled & (messages.in_flight_bytes > 0))
    endpoints_bytes, kernels_bytes = limits_bytes[kernels], messages.in_flight_bytes[kernels]
    limits_bytes[kernels] = np.minimum(np.where(endpoints_bytes, endpoints_bytes, kernels_bytes), kernels_bytes)
    return limits_bytes


def load_gates(
    memory: Memory,
    graph: MessageGraph,
    messages: Messages,
    gates: slice,
    rows: slice,
    followers: slice,
    entries: Ints,
    exits: Ints,
) -> int:
    """`rows` are those of the messages. Returns the most followers that one gate has."""
    gpus, (firsts, seconds) = memory.core.gpus, graph.edges
    # A sender serves its destinations in turn, starting after its own rank.
    ahead = np.where(messages.kind == PULLED, messages.src - messages.dst, messages.dst - messages.src)
    turn = np.where(messages.link < 0, np.where(ahead < 0, ahead + gpus, ahead), 0)
    leaders = np.concatenate([messages.after, firsts])
    keys = leaders * gpus
    keys[: len(turn)] += turn
    # Narrow keys sort several times as fast.
    order = np.argsort(keys.astype(np.min_scalar_type(graph.gate_count * gpus)), kind="stable")
    targets = np.concatenate([np.arange(rows.start, rows.stop), ~(seconds + gates.start)], dtype=np.int32)
    memory["followers"][followers] = targets[order]
    table = memory["gates"][gates]
    table["delay_ps"] = graph.delays_ps
    table["followers"] = counts = np.bincount(leaders, minlength=graph.gate_count)
    table["first_follower"] = followers.start + np.cumsum(counts) - counts
    table["reported"][exits] = 1
    for inputs in (messages.done, messages.sent, seconds, entries):
        table["waiting"] += np.bincount(inputs[inputs != NO_GATE], minlength=graph.gate_count).astype(np.int32)
    if len(memory.tables.get("opened", ())) < len(memory["gates"]):
        memory.allocate("opened", len(memory["gates"]))
    return int(counts.max(initial=0))


def expected_records(hardware: Hardware, memory: Memory, messages: Messages) -> dict[str, int]:
    """A first large graph sizes the pools in one step, since doubling would briefly hold them twice."""
    if memory.core.connection_pool.used > 1:
        return {}
    fabric = hardware.sizings[0].fabric
    links = fabric.planes * fabric.gpu_ports
    pieces = int(np.minimum(links, messages.size_bytes // fabric.stripe_bytes + 1).sum())
    pieces = min(pieces, memory.core.gpus**2 * links)
    return {"connection_pool": pieces, "piece_pool": pieces, "packet_pool": pieces // 4, "sent_pool": pieces // 4}
