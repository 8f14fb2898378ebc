"""An operation to a Plan: the chosen algorithm's phases, sized and timed by the chosen protocol."""

from dataclasses import replace

import numpy as np

from fabricsim.collectives.choice import Choice, choose, schedule_of, unit_bytes
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.plan import Phase, Plan
from fabricsim.spec.library import Library, Protocol
from fabricsim.spec.topology import Topology


def make_plan(operation: Operation, library: Library, topology: Topology, choice: Choice | None = None) -> Plan:
    """`choice` holds the algorithm, protocol and chunks to those of another size."""
    choice = choice or choose(operation, library, topology)
    group, phases = Group.of(operation.gpus, topology), []
    if group.size > 1:
        chunk_bytes = unit_bytes(operation) / choice.chunks
        moves = [phase for phase in schedule_of(operation, choice.algorithm, group).phases if len(phase.src)]
        phases = [_with_protocol(phase, choice.protocol, group, chunk_bytes) for phase in moves]
        if choice.protocol.handshake:
            phases = [*_handshake(moves), *phases]
    times_ps = choice.tail_ps, choice.floor_ps
    return Plan(choice.algorithm, group.size, choice.launch_ps, tuple(phases), choice.chunks, *times_ps)


def _with_protocol(phase: Phase, protocol: Protocol, group: Group, chunk_bytes: float) -> Phase:
    crosses = np.zeros(1, dtype=bool) if phase.switched else group.domain_ids[phase.src] != group.domain_ids[phase.dst]
    share = phase.share / np.where(crosses, protocol.network_efficiency or protocol.efficiency, protocol.efficiency)
    delay_ps = protocol.sync_ps + protocol.network_sync_ps * bool(crosses.any())
    return replace(phase, share=share, unit_bytes=chunk_bytes, delay_ps=delay_ps, signal=protocol.signal)


def _handshake(phases: list[Phase]) -> list[Phase]:
    """Empty messages against the direction of the first step."""
    count = next((number for number, phase in enumerate(phases) if number and not phase.beside), len(phases))
    return [
        Phase(phase.dst, phase.src, np.zeros_like(phase.share), switched=phase.switched, beside=phase.beside)
        for phase in phases[:count]
    ]
