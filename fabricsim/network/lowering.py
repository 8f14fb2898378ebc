"""A Plan on its GPUs, as the graph of messages that the packet core runs. Flags and fences are empty messages."""

import numpy as np

from fabricsim.collectives.plan import QUEUED_CHUNKS, Ints, Phase, Plan
from fabricsim.packet.graph import PULLED, MessageGraph

# A pipeline's own chunks already keep the switches busy.
SWITCH_CHUNKS, PIPELINED_SWITCH_CHUNKS = 64, 2


def lower(plan: Plan, gpus: tuple[int, ...]) -> tuple[MessageGraph, Ints, Ints]:
    """The graph, with each member's entry and exit gate."""
    graph, place = MessageGraph(), np.array(gpus)
    entries, exits = graph.gates(plan.members, plan.launch_ps), graph.gates(plan.members, plan.tail_ps)
    # Gates have an axis for steps, one for chunks and one for members.
    ready = np.tile(entries, (plan.chunks, 1))
    for phase in plan.phases:
        members = phase.members
        finished = graph.gates((phase.repeat, plan.chunks, len(members)), phase.delay_ps)
        started = np.concatenate([ready[None, :, members], finished[:-1]])
        if plan.chunks > 1:
            waiting, started = started, graph.gates(started.shape)
            graph.then(waiting, started)
        graph.then(started, finished)
        src, dst = np.searchsorted(members, phase.src), np.searchsorted(members, phase.dst)
        add = _through_switches if phase.switched else _pulled if phase.pulled else _between_members
        left = add(graph, phase, place[members], src, dst, started, finished)
        graph.then(left[:, :-QUEUED_CHUNKS], started[:, QUEUED_CHUNKS:])
        ready[:, members] = finished[-1]
    graph.then(ready, exits)
    if plan.floor_ps:
        copied, all_copied = graph.gates(len(plan.senders), plan.floor_ps), graph.gates(1)
        graph.then(entries[plan.senders], copied)
        graph.then(copied, all_copied)
        graph.then(copied, exits[plan.senders])
        graph.then(all_copied, exits[plan.receivers])
    if plan.scale_out:
        graph.keep_to_scale_out()
    return graph, entries, exits


def _between_members(
    graph: MessageGraph, phase: Phase, gpus: Ints, src: Ints, dst: Ints, started: Ints, finished: Ints
) -> Ints:
    """Returns the gates that open once each member's data has left."""
    left = finished
    if phase.signal != "inline" or started.shape[1] > 1:
        left = graph.gates(started.shape)
        graph.then(started, left)
        graph.then(left, finished)
    if phase.signal == "inline":
        gates = started[..., src], finished[..., dst], left[..., src]
        graph.send(gpus[src], gpus[dst], phase.size_bytes, *gates, issue_ps=phase.issue_ps)
        return left
    # Where there is no data the flag alone says so.
    full = phase.size_bytes > 0
    senders, receivers = src[full], dst[full]
    flagged, done = left, finished[..., receivers]
    if phase.signal == "fence":
        landed, flagged = graph.gates(started.shape), graph.gates(started.shape)
        graph.then(left, landed)
        graph.then(landed, flagged)
        done = landed[..., senders]
        # One answer stands for those of all a sender's peers: the one from halfway round the group.
        order = np.argsort(np.abs((receivers - senders) % len(gpus) - len(gpus) / 2), kind="stable")
        fencing, first = np.unique(senders[order], return_index=True)
        graph.send(gpus[receivers[order[first]]], gpus[fencing], 0, landed[..., fencing], flagged[..., fencing])
    gates = started[..., senders], done, left[..., senders]
    graph.send(gpus[senders], gpus[receivers], phase.size_bytes[full], *gates, issue_ps=phase.issue_ps[full])
    graph.send(gpus[src], gpus[dst], 0, flagged[..., src], finished[..., dst], finished[..., src])
    return left


def _pulled(graph: MessageGraph, phase: Phase, gpus: Ints, src: Ints, dst: Ints, started: Ints, finished: Ints) -> Ints:
    """A receiver loads once all its senders have flagged. Returns the gates that open once its requests have left."""
    flagged, asked = graph.gates(started.shape), graph.gates(started.shape)
    graph.then(started, flagged)
    graph.then(flagged, asked)
    graph.then(asked, finished)
    graph.send(gpus[src], gpus[dst], 0, started[..., src], flagged[..., dst], finished[..., src])
    full = phase.size_bytes > 0
    senders, receivers, how = src[full], dst[full], (PULLED, phase.issue_ps[full], phase.in_flight_bytes)
    gates = flagged[..., receivers], finished[..., receivers], asked[..., receivers]
    graph.send(gpus[senders], gpus[receivers], phase.size_bytes[full], *gates, -1, *how)
    return asked


def _through_switches(
    graph: MessageGraph, phase: Phase, gpus: Ints, src: Ints, dst: Ints, started: Ints, finished: Ints
) -> Ints:
    """Returns the gates that open once each member's part of a chunk is over. A flag is a barrier in the switch."""
    size_bytes, chunks = int(phase.size_bytes[0]), started.shape[1]
    landed = graph.gates(started.shape)
    graph.then(started, landed)
    graph.then(landed, finished)
    pieces = SWITCH_CHUNKS if chunks == 1 else PIPELINED_SWITCH_CHUNKS
    for start, land, finish in zip(started[0], landed[0], finished[0], strict=True):
        graph.send_through_switches(gpus[src], gpus[dst], size_bytes, start[src], land[dst], phase.split, pieces)
        # A source is not free to go before its data has passed.
        graph.then(land[dst[0]], land[np.setdiff1d(src, dst)])
        if phase.signal != "inline":
            graph.send_through_switches(gpus, gpus, 0, land, finish)
    return landed
