"""Choosing an algorithm and a protocol as libraries do: the quickest by formula, among those allowed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from fabricsim.collectives import exchanges
from fabricsim.collectives.algorithms import Schedule
from fabricsim.collectives.estimate import IDLE, Estimate, PortLoad, Wire, estimate, load_of, wires_of
from fabricsim.collectives.group import MAX_DENSE_MEMBERS, USUAL_DENSE_MEMBERS, Group
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.collectives.registry import algorithms_for, kind_of, registry
from fabricsim.packet.sizing.endpoint import outstanding_warning
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.library import FREE, Library, Protocol
from fabricsim.spec.stand_ins import library_accelerator
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import PS_PER_S, format_bytes, format_decimal_bytes

# A limit draws a warning from this share of an operation's time.
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Choice:
    algorithm: str
    protocol_name: str
    protocol: Protocol
    chunks: int
    launch_ps: int
    # The least time from the launch to the tail, however fast the wire is.
    floor_ps: int
    tail_ps: int
    library_ps: int
    estimate_ps: int
    # Where the kernel's rate decides how full frames are: the time in which it issues all that a member sends.
    paced: bool = False
    issue_ps: int = 0
    # What a member sends then takes this long in full frames, and each byte this.
    moving_ps: int = 0
    port_ps: float = 0.0
    # A warning, where the kernel or the endpoint and not the link sets its pace.
    limit: str = ""

    @property
    def key(self) -> tuple[str, Protocol, int, bool]:
        """Under one key, an operation's messages differ only in size."""
        return self.algorithm, self.protocol, self.chunks, self.paced


class Candidate(NamedTuple):
    algorithm: str
    protocol_name: str
    load: PortLoad


def schedule_of(operation: Operation, algorithm: str, group: Group, drawn: bool = True) -> Schedule:
    return registry(operation.algorithm)[algorithm].build(operation, group, drawn)


def unit_bytes(operation: Operation) -> int:
    """The bytes that a share of 1 stands for in the operation's schedule."""
    return 1 if operation.bytes_between is not None else 0 if operation.name == "barrier" else operation.size_bytes


def formula_bytes(operation: Operation) -> int:
    """The bytes that a share of 1 stands for in the formula, which takes expert traffic per token."""
    drawn = operation.routing if operation.bytes_between is None else None
    return unit_bytes(operation) * (drawn.tokens if drawn else 1)


def _load(shape: Operation, algorithm: str, group: Group) -> PortLoad:
    load = load_of(schedule_of(shape, algorithm, group, drawn=False), group)
    # A kernel sends one token at a time, so it addresses at most `top_k` peers at once.
    return replace(load, peers=min(load.peers, shape.routing.top_k)) if shape.routing else load


_remembered_load = lru_cache(maxsize=4096)(_load)


def _load_for(operation: Operation, algorithm: str, group: Group) -> PortLoad:
    if operation.bytes_between is not None:
        return _load(operation, algorithm, group)
    routing = operation.routing and _typical(operation.routing)
    shape = Operation(operation.name, (), algorithm=operation.algorithm, root=operation.root, routing=routing)
    return _remembered_load(shape, algorithm, group)


def _typical(routing: ExpertRouting) -> ExpertRouting:
    return replace(routing, tokens=1, skew=0.0, seed=0, rank_tokens=(), rank_rows=())


def _allows(protocol: Protocol, operation: Operation, group: Group, topology: Topology) -> bool:
    if (protocol.only_when_asked and operation.algorithm not in protocol.algorithms) or group.size < protocol.min_ranks:
        return False
    if group.size > (protocol.max_ranks or group.size):
        return False
    tokens = operation.routing.tokens if operation.routing else 0
    if not protocol.min_tokens <= tokens <= (protocol.max_tokens or tokens):
        return False
    if protocol.max_size_bytes is not None and formula_bytes(operation) > protocol.max_size_bytes:
        return False
    if protocol.reach == "host" and topology.host:
        return min(operation.gpus) // topology.host == max(operation.gpus) // topology.host
    return protocol.reach == "any" or (protocol.reach == "across") == any(group.domain_of)


def candidates(operation: Operation, library: Library, topology: Topology) -> list[Candidate]:
    """What the library may run. An algorithm that is asked for is run wherever it can be, past any limit."""
    group, kind = Group.of(operation.gpus, topology, operation.scale_out), kind_of(operation.name)
    possible = algorithms_for(operation, group)
    # A library with no kernels for experts sends them as an all-to-all.
    serving = next(
        (
            found
            for wanted in (kind, "all_to_all" if kind in exchanges.EXCHANGES else kind)
            if (found := {name: each for name, each in library.protocols.items() if wanted in each.operations})
        ),
        {"": FREE},
    )
    allowed = [name for name, protocol in serving.items() if _allows(protocol, operation, group, topology)]
    offered: list[tuple[str, str]] = [
        (each, name) for each in possible for name in serving if each in serving[name].algorithms
    ]
    if asked := possible.get(str(operation.algorithm)):
        offered = [pair for pair in offered if pair[0] == asked.name]
        possible = {asked.name: asked}
        if asked.protocol is not None:
            if asked.protocol not in serving:
                fix = suggest(asked.protocol, serving) if "" not in serving else "it has none, so remove this key"
                raise InputError(f"algorithm.protocol: {library.name} has no '{asked.protocol}' for {kind}; {fix}")
            offered = [(asked.name, asked.protocol)]
    offered = offered or [(each, name) for each in possible for name in serving]
    offered = [pair for pair in offered if pair[1] in allowed] or offered
    if group.size > USUAL_DENSE_MEMBERS:
        sparse = [pair for pair in offered if not possible[pair[0]].is_dense(operation, group)]
        if not sparse and group.size > MAX_DENSE_MEMBERS:
            raise InputError(
                f"{operation.name} by {offered[0][0]} on {group.size} ranks needs a message for every pair; "
                f"use at most {MAX_DENSE_MEMBERS} ranks, or a ring or tree where there is one"
            )
        offered = sparse or offered
    if group.size == 1:
        return [Candidate(*offered[0], IDLE)]
    loads = {algorithm: _load_for(operation, algorithm, group) for algorithm in dict(offered)}
    return [Candidate(algorithm, name, loads[algorithm]) for algorithm, name in offered]


def unused_algorithm(asked: object, operations: Iterable[Operation], topology: Topology) -> list[str]:
    """A warning if the algorithm that a workload asks for can run none of its operations."""
    names = set()
    for operation in operations if asked != "auto" else ():
        if str(asked) in algorithms_for(operation, Group.of(operation.gpus, topology)):
            return []
        names.add(operation.name)
    if not names:
        return []
    return [f"`algorithm`: {asked} can run none of this workload's {', '.join(sorted(names))}, so `auto` ran instead"]


def choose(operation: Operation, library: Library, topology: Topology) -> Choice:
    wires, size_bytes = wires_of(operation.gpus, topology), formula_bytes(operation)
    accelerator = library_accelerator(library, topology.accelerator)
    timed: list[tuple[Estimate, Candidate, Protocol]] = []
    for candidate in candidates(operation, library, topology):
        protocol = library.protocol_on(accelerator, candidate.protocol_name)
        timed.append((estimate(candidate.load, size_bytes, protocol, wires), candidate, protocol))
    best, candidate, protocol = min(timed, key=lambda each: round(each[0].time_ps))
    launch_ps = library.launch_ps + best.setup_ps
    paced = bool(protocol.copy_rate_Bps) and wires[0].packs and not candidate.load.network_steps
    issue_ps = moving_ps = 0
    if paced:
        sent_bytes = size_bytes * candidate.load.total.port
        issue_ps = round(sent_bytes * PS_PER_S / (protocol.copy_rate_Bps or math.inf))
        moving_ps = round(sent_bytes / protocol.efficiency * wires[0].port_ps)
    library_ps = launch_ps + best.sync_ps + best.tail_ps
    time_ps = round(library.launch_ps + best.time_ps)
    return Choice(
        candidate.algorithm,
        candidate.protocol_name,
        protocol,
        best.chunks,
        launch_ps,
        best.floor_ps,
        best.tail_ps,
        library_ps,
        time_ps,
        paced,
        issue_ps,
        moving_ps,
        wires[0].port_ps,
        _limit(best, f"library.protocols.{candidate.protocol_name}", protocol, wires, candidate.load),
    )


def _limit(best: Estimate, key: str, protocol: Protocol, wires: tuple[Wire, Wire], load: PortLoad) -> str:
    if best.copying_ps > _NOTABLE_SHARE * best.time_ps:
        rate = format_decimal_bytes(protocol.copy_rate_Bps or 0, 3)
        return f"{key}.copy_rate: the kernel's {rate}/s, not the link, is the limit"
    if best.waiting_ps <= _NOTABLE_SHARE * best.time_ps:
        return ""
    number = int(load.network_steps > 0 and wires[1].limit_bytes(protocol, load.peers) < math.inf)
    limit_bytes = wires[number].limit_bytes(protocol, load.peers)
    if limit_bytes < wires[number].outstanding_bytes:
        return f"{key}.in_flight: the kernel's {format_bytes(limit_bytes)} a round trip, not the link, is the limit"
    return outstanding_warning(("fabric", "scale_out")[number], limit_bytes)
