"""An operation to a Plan: the chosen algorithm's phases, sized and timed by the chosen protocol."""

from dataclasses import replace

import numpy as np

from fabricsim.collectives.choice import Choice, choose, schedule_of, unit_bytes
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.plan import Phase, Plan
from fabricsim.spec.library import Library, Protocol
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import PS_PER_S


def make_plan(operation: Operation, library: Library, topology: Topology, choice: Choice | None = None) -> Plan:
    """`choice` holds the algorithm, protocol and chunks to those of another size."""
    choice = choice or choose(operation, library, topology)
    group, phases = Group.of(operation.gpus, topology, operation.scale_out), []
    if group.size > 1:
        chunk_bytes = unit_bytes(operation) / choice.chunks
        moves = [phase for phase in schedule_of(operation, choice.algorithm, group).phases if len(phase.src)]
        phases = [_with_protocol(phase, choice.protocol, group, chunk_bytes) for phase in moves]
        if choice.paced:
            phases = [
                _paced(phase, move, choice.protocol, operation) for phase, move in zip(phases, moves, strict=True)
            ]
        if choice.protocol.handshake and moves:
            phases = [*phases, *_closing(moves)] if phases[-1].pulled else [*_handshake(moves), *phases]
    plan = Plan(
        choice.algorithm,
        group.size,
        choice.launch_ps,
        tuple(phases),
        choice.chunks,
        choice.tail_ps,
        choice.floor_ps,
        scale_out=operation.scale_out,
    )
    if not choice.paced:
        return plan
    src, dst, size_bytes = plan.traffic()
    busiest_bytes = max(np.bincount(end, size_bytes).max(initial=0) for end in (src, dst))
    return replace(plan, issuing_ps=max(0, round(choice.issue_ps - busiest_bytes * choice.port_ps)))


def _with_protocol(phase: Phase, protocol: Protocol, group: Group, chunk_bytes: float) -> Phase:
    crosses = np.zeros(1, dtype=bool) if phase.switched else group.domain_ids[phase.src] != group.domain_ids[phase.dst]
    share = phase.share / np.where(crosses, protocol.network_efficiency or protocol.efficiency, protocol.efficiency)
    delay_ps = protocol.sync_ps + protocol.network_sync_ps * bool(crosses.any())
    phase = replace(phase, share=share, unit_bytes=chunk_bytes, delay_ps=delay_ps, signal=protocol.signal)
    if protocol.direction == "push":
        return phase
    if phase.switched:
        # The switches' own flags stand for the barriers around loads that they sum.
        return replace(phase, signal="fence")
    limit_bytes = protocol.in_flight_from(int(np.bincount(phase.dst).max()))
    return replace(phase, pulled=True, in_flight_bytes=int(limit_bytes) if np.isfinite(limit_bytes) else 0)


def _paced(phase: Phase, move: Phase, protocol: Protocol, operation: Operation) -> Phase:
    """A kernel works on all its peers at once, at its `copy_rate`. `move` is the phase with its data alone."""
    if phase.switched or not protocol.copy_rate_Bps:
        return phase
    issuer = phase.dst if phase.pulled else phase.src
    shares = np.bincount(issuer, move.share)
    if (routing := operation.routing) and operation.bytes_between is None:
        # The rate was fitted to the mean load of a token, so a hot expert must not pay it again on one kind of fabric.
        tokens = sum(routing.rank_tokens) or routing.tokens * len(operation.gpus)
        shares = np.minimum(shares, shares.sum() * routing.tokens / max(1, tokens))
    return replace(phase, issue_ps_per_byte=shares[issuer] * PS_PER_S / protocol.copy_rate_Bps)


def _against(phase: Phase) -> Phase:
    """Empty messages from its receivers to its senders."""
    return Phase(phase.dst, phase.src, np.zeros_like(phase.share), switched=phase.switched, beside=phase.beside)


def _handshake(phases: list[Phase]) -> list[Phase]:
    count = next((number for number, phase in enumerate(phases) if number and not phase.beside), len(phases))
    return [_against(phase) for phase in phases[:count]]


def _closing(phases: list[Phase]) -> list[Phase]:
    last = max(number for number, phase in enumerate(phases) if not number or not phase.beside)
    return [_against(phase) for phase in phases[last:]]
