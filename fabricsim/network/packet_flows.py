"""Bare flows at the packet fidelity, beside the operations of other jobs."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import simpy

from fabricsim.network.flows import Delivery, FlowSet, Load
from fabricsim.packet.graph import MessageGraph
from fabricsim.topology.plane import Ints

if TYPE_CHECKING:
    from fabricsim.network.packet_network import PacketNetwork

_Process = Generator[simpy.Event, Any, Delivery]


class PacketFlows:
    """Flows in the core. Each entry starts some of them, and the exit of the same number opens when those are done."""

    def __init__(self, network: "PacketNetwork", lowered: tuple[MessageGraph, Ints, Ints], traffic_class: str) -> None:
        self._engine, self.flight = network.engine, network.submit(lowered, traffic_class)
        self.unfinished, self._finish_ps = len(self.flight.exits), np.zeros(0, np.int64)

    @property
    def finish_ps(self) -> Ints:
        if self.unfinished:
            return np.array(self._engine.messages(self.flight)["finish_ps"], np.int64)
        return self._finish_ps

    def close(self) -> None:
        self._finish_ps = np.array(self._engine.messages(self.flight)["finish_ps"], np.int64)
        self._engine.release(self.flight)


def send(network: "PacketNetwork", flows: FlowSet) -> _Process:
    start_ps, (graph, end) = int(network.env.now), flows.graph()
    entry = graph.gates(1)
    graph.then(entry, end)
    sent = PacketFlows(network, (graph, entry, end), flows.traffic_class)
    yield network.arrive(sent, 0)
    return Delivery(flows._replace(start_ps=start_ps + flows.start_ps), sent.finish_ps, len(flows.src))


def offer(network: "PacketNetwork", load: Load, duration_ps: float, until: simpy.Event) -> _Process:
    env, start_ps = network.env, int(network.env.now)
    windows: list[tuple[FlowSet, PacketFlows]] = []
    arrivals: list[simpy.Event] = []
    for flows in load.windows(duration_ps):
        graph, count = MessageGraph(), 0
        entries, exits = graph.gates((2, len(flows.src)))
        flows.add_to(graph, entries, exits)
        sent = PacketFlows(network, (graph, entries, exits), flows.traffic_class)
        for at_ps in (start_ps + flows.start_ps).tolist():
            yield env.timeout(at_ps - int(env.now))
            if until.triggered:
                break
            arrivals.append(network.arrive(sent, count))
            count += 1
        network.payload_bytes -= int(flows.size_bytes[count:].sum())
        windows.append((flows.rows(slice(count)), sent))
        arrivals = [each for each in arrivals if not each.triggered]
        if until.triggered:
            break
    yield env.all_of(arrivals)
    begun = FlowSet.joined([flows for flows, _ in windows])
    finish_ps = np.concatenate([sent.finish_ps[: len(flows.src)] for flows, sent in windows])
    return Delivery(begun._replace(start_ps=start_ps + begun.start_ps), finish_ps, len(finish_ps))
