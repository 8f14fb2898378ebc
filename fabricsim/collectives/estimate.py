"""An algorithm's time by formula, on an idle fabric. It picks algorithms and steers fits; results come from packets."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabricsim.collectives.algorithms import Schedule
from fabricsim.collectives.group import Group
from fabricsim.collectives.plan import QUEUED_CHUNKS, Floats, Ints, Phase
from fabricsim.packet.formats import make_format, wire_per_payload
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.layout import FullMesh, Graph, LeafSpine, Torus
from fabricsim.spec.library import Protocol
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import PS_PER_S

# A pipeline has about this many messages at most, which keeps its packet run short.
PIPELINE_MESSAGES = 32768
MIN_CHUNK_LIMIT, MAX_CHUNK_LIMIT = 8, 128
# One-way trips from a step's first byte leaving to its receiver knowing, beside the bytes' own time.
_TRIPS = {"inline": 1, "flag": 1, "fence": 3}
# The flag, the request and the data.
_PULL_TRIPS = 3


class Wire(NamedTuple):
    """One network as a group sees it. Costs are per payload byte, on a GPU's ports and to a single peer."""

    latency_ps: float = 0.0
    port_ps: float = 0.0
    pair_ps: float = 0.0
    endpoint_ps: float = 0.0
    # What a byte that is pulled costs over one that is pushed, and one that the switches add.
    pull_factor: float = 1.0
    adder_ps: float = 0.0
    # The endpoint's limit on bytes that are not answered, and whether it holds for stores as well as loads.
    outstanding_bytes: float = math.inf
    answers_stores: bool = False
    packs: bool = False

    def limit_bytes(self, protocol: Protocol, peers: int) -> float:
        if protocol.direction == "pull":
            return min(self.outstanding_bytes, protocol.in_flight_from(peers))
        return self.outstanding_bytes if self.answers_stores else math.inf


def _wire(fabric: Fabric, gpus: int, members: int, spans_leaves: bool) -> Wire:
    layout, endpoint, format = fabric.layout, fabric.endpoint, make_format(fabric.framing, fabric.endpoint)
    pushed, pulled = (wire_per_payload(fabric.framing, endpoint, way) for way in (False, True))
    link_ps = max(PS_PER_S * pushed / fabric.link.rate_Bps, endpoint.packet_time_ps / format.payload_bytes)
    links, uplinks, pair_ps = 2.0, 0, link_ps / layout.planes
    port_ps = pair_ps
    if isinstance(layout, FullMesh):
        links, port_ps = 1, pair_ps / max(1, gpus - 1)
    elif isinstance(layout, Torus):
        links = max(1, sum(length // 2 for length in layout.dims) / 2)
        port_ps = pair_ps * links / (2 * len(layout.dims))
    elif isinstance(layout, Graph):
        from fabricsim.topology.graph_files import typical_path

        links, port_links, pair_links = typical_path(layout, fabric.link.rate_Bps)
        port_ps, pair_ps = pair_ps / port_links, pair_ps / pair_links
    elif isinstance(layout, LeafSpine):
        uplinks = 2 * spans_leaves
        port_ps *= layout.gpus_per_nic * (max(1, layout.oversubscription or 1) if spans_leaves else 1)
    latency_ps = links * fabric.link.delay_ps + (links + uplinks - 1) * fabric.switch.latency_ps
    latency_ps += uplinks * fabric.links[-1].delay_ps + 2 * endpoint.latency_ps
    port_ps = max(port_ps, PS_PER_S / (endpoint.drain_rate_Bps or math.inf))
    operands = min(members, getattr(layout, "gpus_per_leaf", members))
    adder_ps = operands * PS_PER_S / (fabric.switch.reduction_rate_Bps or math.inf) / layout.planes
    limits = endpoint.outstanding_bytes or math.inf, fabric.answers_stores
    packs = format.commands > 1 and endpoint.access == "store"
    return Wire(latency_ps, port_ps, pair_ps, endpoint.latency_ps, pulled / pushed, adder_ps, *limits, packs)


def wires_of(gpus: tuple[int, ...], topology: Topology) -> tuple[Wire, Wire]:
    """The scale-up fabric and the scale-out network."""
    wires, span = [Wire(), Wire()], topology.domain_gpus
    for number, fabric in enumerate(topology.fabrics.values()):
        leaf_gpus = getattr(fabric.layout, "gpus_per_leaf", topology.gpus)
        leaf_gpus *= span if fabric.layout.kind == "rail-optimised" else 1
        spans_leaves = min(gpus) // leaf_gpus != max(gpus) // leaf_gpus and (number > 0 or leaf_gpus < span)
        wires[number] = _wire(fabric, topology.gpus if number else span, min(len(gpus), span), spans_leaves)
    return wires[0], wires[1]


class Busiest(NamedTuple):
    """Shares of the operation's size on the busiest port and pair of the fabric, then of the network."""

    port: float
    pair: float
    network_port: float
    network_pair: float


@dataclass(frozen=True)
class PortLoad:
    """All that the formula needs of a schedule."""

    # Steps that are alike, with their count.
    steps: tuple[tuple[Busiest, int], ...]
    total: Busiest
    network_steps: int
    switched_steps: int
    first_crosses: bool
    # The most peers that a member sends to in one step.
    peers: int
    # The most that a member moves in all, and that it receives in the last step.
    handled: float
    last: float
    max_chunks: int


# A group of one.
IDLE = PortLoad((), Busiest(0, 0, 0, 0), 0, 0, False, 1, 0, 0, 1)


class _Flows(NamedTuple):
    """Members count from 1 here, and 0 is the switches."""

    src: Ints
    dst: Ints
    shares: Floats

    @classmethod
    def of(cls, phase: Phase) -> "_Flows":
        if not phase.switched:
            return cls(phase.src + 1, phase.dst + 1, phase.share)
        up, down = len(phase.src), len(phase.dst)
        shares = [1 / up if phase.split == "gather" else 1, 1 / down if phase.split == "scatter" else 1]
        return cls(np.pad(phase.src + 1, (0, down)), np.pad(phase.dst + 1, (up, 0)), np.repeat(shares, [up, down]))

    def crossing(self, group: Group) -> NDArray[np.bool_]:
        crosses: NDArray[np.bool_] = group.domain_ids[self.src - 1] != group.domain_ids[self.dst - 1]
        return crosses & (self.src > 0) & (self.dst > 0)

    def on_ports(self) -> float:
        return float(max(np.bincount(end, self.shares)[1:].max(initial=0) for end in (self.src, self.dst)))

    def busiest(self, group: Group) -> Busiest:
        crosses = self.crossing(group)
        parts = [_Flows(self.src[on], self.dst[on], self.shares[on]) for on in (~crosses, crosses)]
        values = [value for part in parts for value in (part.on_ports(), float(part.shares.max(initial=0)))]
        return Busiest(*(round(value, 12) for value in values))


def load_of(schedule: Schedule, group: Group) -> PortLoad:
    phases = [phase for phase in schedule.phases if len(phase.src)]
    flows = [_Flows.of(phase) for phase in phases]
    crossing = [bool(flow.crossing(group).any()) for flow in flows]
    steps: Counter[Busiest] = Counter()
    for phase, flow in zip(phases, flows, strict=True):
        steps[flow.busiest(group)] += 0 if phase.beside else phase.repeat
    pairs, index = np.unique(np.concatenate([flow.src << 32 | flow.dst for flow in flows]), return_inverse=True)
    shares = np.concatenate([flow.shares * phase.repeat for phase, flow in zip(phases, flows, strict=True)])
    total = _Flows(pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(index, shares).astype(np.float64))
    messages = sum(phase.repeat * len(flow.src) for phase, flow in zip(phases, flows, strict=True))
    most_chunks = min(MAX_CHUNK_LIMIT, max(MIN_CHUNK_LIMIT, PIPELINE_MESSAGES // messages))
    return PortLoad(
        steps=tuple(steps.items()),
        total=total.busiest(group),
        network_steps=sum(phase.repeat for phase, crosses in zip(phases, crossing, strict=True) if crosses),
        switched_steps=sum(phase.switched and not phase.beside for phase in phases),
        first_crosses=crossing[0],
        peers=max(int(np.bincount(flow.src)[1:].max()) for flow in flows),
        handled=total.on_ports() + schedule.own_share,
        last=float(np.bincount(flows[-1].dst, flows[-1].shares)[1:].max()),
        max_chunks=most_chunks if schedule.pipelined else 1,
    )


class Estimate(NamedTuple):
    time_ps: float
    chunks: int
    # The library's own time: before the first step, between steps, the least that its copies allow, and after.
    setup_ps: int
    sync_ps: int
    floor_ps: int
    tail_ps: int
    # How much longer than the links alone the kernel's copies take, and the bytes that it may have in flight.
    copying_ps: int
    waiting_ps: int


def estimate(load: PortLoad, size_bytes: float, protocol: Protocol, wires: tuple[Wire, Wire]) -> Estimate:
    fabric, network = wires
    sent_bytes = size_bytes / protocol.efficiency
    network_bytes = size_bytes / (protocol.network_efficiency or protocol.efficiency)

    pulls = protocol.direction == "pull"
    pays_requests = pulls and not load.switched_steps
    inside_limit_bytes, across_limit_bytes = (wire.limit_bytes(protocol, load.peers) for wire in wires)

    # What the switches sum is back after one crossing of the fabric.
    round_trips = 1 if load.switched_steps else 2

    def link_ps(on: Busiest) -> float:
        port_ps = max(fabric.port_ps, fabric.adder_ps if load.switched_steps else 0)
        inside_ps = sent_bytes * max(on.port * port_ps, on.pair * fabric.pair_ps)
        across_ps = network_bytes * max(on.network_port * network.port_ps, on.network_pair * network.pair_ps)
        return (
            max(inside_ps * fabric.pull_factor, across_ps * network.pull_factor)
            if pays_requests
            else max(inside_ps, across_ps)
        )

    def wire_ps(on: Busiest) -> float:
        """Little's law: after the first round trip, a GPU moves its limit in each."""
        inside = sent_bytes * on.port / inside_limit_bytes
        across = network_bytes * on.network_port / across_limit_bytes
        return max(link_ps(on), round_trips * (inside - 1) * fabric.latency_ps, 2 * (across - 1) * network.latency_ps)

    chunks = 1
    if load.max_chunks > 1:
        step_bytes = size_bytes * max(max(on) for on, _ in load.steps)
        # A chunk that leaves in less than its endpoint's latency cannot hide that of the next.
        endpoint_ps = (network if load.network_steps else fabric).endpoint_ps
        most = min(load.max_chunks, step_bytes / protocol.chunk_bytes, wire_ps(load.total) / max(1, endpoint_ps))
        chunks = 1 << max(1, int(most)).bit_length() - 1
    # The first chunk passes through every step, and the others follow at the busiest link's pace.
    filling_ps = sum(wire_ps(on) * count for on, count in load.steps) / chunks
    moving_ps = filling_ps + (chunks - 1) * wire_ps(load.total) / chunks
    steps, trips = sum(count for _, count in load.steps), _PULL_TRIPS if pulls else _TRIPS[protocol.signal]
    switched_trips = 1 + (pulls or protocol.signal != "inline")
    inside_trips = (steps - load.network_steps - load.switched_steps) * trips + load.switched_steps * switched_trips
    latency_ps = inside_trips * fabric.latency_ps + load.network_steps * trips * network.latency_ps
    latency_ps += (protocol.handshake and steps > 0) * wires[load.first_crosses].latency_ps
    if chunks > 1 and protocol.signal == "fence" and not pulls:
        # Between steps, a chunk's flag waits behind the chunks that were queued meanwhile.
        latency_ps += min(QUEUED_CHUNKS, chunks - 1) * filling_ps * (steps - 1) / steps

    setup_ps = protocol.setup_ps + protocol.peer_ps * (load.peers - 1)
    sync_ps = steps * protocol.sync_ps + load.network_steps * protocol.network_sync_ps
    copy_ps = tail_ps = 0.0
    if protocol.copy_rate_Bps:
        copy_ps = size_bytes * load.handled * PS_PER_S / protocol.copy_rate_Bps
    copying_ps, waiting_ps = max(0.0, copy_ps - moving_ps), 0.0
    if not copying_ps and min(inside_limit_bytes, across_limit_bytes) < math.inf:
        waiting_ps = sum((wire_ps(on) - link_ps(on)) * count for on, count in load.steps)
    if protocol.reduce_rate_Bps:
        last_bytes, byte_ps = size_bytes * load.last, PS_PER_S / protocol.reduce_rate_Bps
        tail_ps = byte_ps * (min(last_bytes, protocol.buffer_bytes) if protocol.buffer_bytes else last_bytes / chunks)
        if not protocol.buffer_bytes:
            # A pipeline puts each chunk in place while the next arrives.
            copy_ps = max(copy_ps, last_bytes * byte_ps - tail_ps)
    # Trees know no limit on what is outstanding, so Little's law is their floor.
    least_ps = max(copy_ps, moving_ps if waiting_ps and load.switched_steps else 0)
    floor_ps = round(sync_ps + latency_ps + least_ps) if least_ps else 0
    time_ps = setup_ps + sync_ps + latency_ps + max(moving_ps, copy_ps) + tail_ps
    return Estimate(time_ps, chunks, setup_ps, sync_ps, floor_ps, round(tail_ps), round(copying_ps), round(waiting_ps))
