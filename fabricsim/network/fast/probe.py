"""One graph of messages, run alone on an idle fabric through the packet core and cached."""

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fabricsim.network.fast.bundles import Bundles
from fabricsim.network.fast.cache import cached, digest
from fabricsim.packet.counters import totals
from fabricsim.packet.engine import Engine
from fabricsim.packet.graph import MessageGraph
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import NetworkTotals
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.scenario import System
from fabricsim.topology.plane import Floats, Ints

COUNTS = [field.name for field in fields(NetworkTotals)]
PAYLOAD, DELIVERED, WIRE = (COUNTS.index(name) for name in ("payload_bytes", "delivered_bytes", "wire_bytes"))
TIMEOUTS = COUNTS.index("timeouts")
ONE_TIMEOUT = np.array([float(name == "timeouts") for name in COUNTS])
# A forced error this many frames away never comes, and what is left of the countdown counts a link's frames.
_COUNTDOWN = 2**50


class Job(NamedTuple):
    """A lowered plan, with each member's entry and exit gate."""

    graph: MessageGraph
    entries: Ints
    exits: Ints
    traffic_class: str


class Sample(NamedTuple):
    """What a packet run found. Every part grows linearly with the work, so samples can be blended."""

    time_ps: float
    finish_ps: Floats
    bundle_bytes: Floats
    bundle_frames: Floats
    # The fields of NetworkTotals.
    counts: Floats
    # Per network.
    connections: Floats

    @classmethod
    def blend(cls, samples: Sequence[Self], weights: Sequence[float]) -> Self:
        if len(samples) == 1:
            return samples[0]
        time_ps, *rest = (np.maximum(0, np.dot(weights, part)) for part in zip(*samples, strict=True))
        return cls(float(time_ps), *rest)


class Probe:
    """Runs have a fixed seed, so a warm cache and a cold one agree."""

    def __init__(self, system: System) -> None:
        self.system, self.topology = system, system.topology

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.system)

    @cached_property
    def bundles(self) -> Bundles:
        return Bundles(self.hardware.wiring)

    def variant(self, change: Callable[[Fabric], dict[str, Any]] = lambda _: {}, **keys: Any) -> "Probe":
        """The same system with these keys of the topology changed, and those that `change` gives of each fabric."""
        keys |= {name: fabric.model_copy(update=change(fabric)) for name, fabric in self.topology.fabrics.items()}
        return Probe(replace(self.system, topology=self.topology.model_copy(update=keys)))

    @cached_property
    def planes_differ(self) -> bool:
        """By faults or by errors. The unluckiest plane then decides the time."""
        links = [fabric.link for fabric in self.topology.fabrics.values()]
        return bool(self.topology.faults) or any(link.frame_loss or link.ber for link in links)

    @cached_property
    def one_plane(self) -> "Probe":
        return self.variant(lambda fabric: {"layout": fabric.layout.model_copy(update={"planes": 1})})

    @cached_property
    def _key(self) -> str:
        topology = self.topology
        planes = [network.plane for network in self.hardware.wiring.networks]
        wires = [(p.tail, p.head, p.reverse, p.rate_Bps, p.latency_ps, p.node_latency_ps, p.forwards) for p in planes]
        return digest(topology.gpus, topology.domain_gpus, topology.fabrics, topology.faults, wires)

    def remember(self, members: int, key: object, measure: Callable[[], Sample]) -> Sample:
        """The sample that `key` stands for on this system, from the cache if it is there."""
        values = cached(digest(self._key, key), lambda: np.hstack(measure()))
        count = self.bundles.count
        time_ps, *rest = np.split(values, np.cumsum([1, members, count, count, len(COUNTS)]))
        return Sample(float(time_ps[0]), *rest)

    def run(self, job: Job, damage: tuple[int, int] | None = None) -> Sample:
        """`damage` is a link on which one frame is lost, and how many frames pass first."""
        graph = job.graph
        content = (graph.messages, graph.edges, graph.delays_ps, graph.trees, job[1:], damage)
        return self.remember(len(job.exits), content, lambda: self._simulate(job, damage)[0])

    def link_frames(self, job: Job) -> Floats:
        """How many frames cross each link."""
        graph = job.graph
        key = digest(self._key, graph.messages, graph.edges, graph.delays_ps, graph.trees, job[1:])
        return cached(key, lambda: self._simulate(job, None)[1])

    def _simulate(self, job: Job, damage: tuple[int, int] | None) -> tuple[Sample, Floats]:
        engine, links = Engine(self.hardware), self.hardware.wiring.links
        engine.faults.corrupt(np.arange(links), _COUNTDOWN - 1)
        if damage:
            engine.faults.corrupt(np.array(damage[:1]), damage[1])
        engine.advance(0)
        try:
            finish_ps = run_alone(engine, job).astype(np.float64)
        except SimulationError as error:
            # This run's clock is not the user's.
            raise SimulationError(
                re.sub(r"stalled at ([^:]+):", r"stalled \1 into an operation:", str(error))
            ) from None
        engine.settle()
        memory, bundles = engine.memory, self.bundles
        left = memory["errors"]["forced_in"][:links]
        frames = np.where(left > _COUNTDOWN // 2, _COUNTDOWN - left, 0).astype(np.float64)
        first_links = memory["connections"]["link"][1 : engine.core.connection_pool.used]
        connections = np.bincount(bundles.network[bundles.of_link[first_links]], minlength=len(self.hardware.sizings))
        loads = bundles.total(memory["links"]["wire_bytes"][:links]), bundles.total(frames)
        counts = np.array(astuple(totals(memory)), dtype=np.float64)
        return Sample(finish_ps.max(), finish_ps, *loads, counts, connections.astype(float)), frames


def run_alone(engine: Engine, job: Job) -> Ints:
    """All members arrive now. Returns how long each takes."""
    start_ps = engine.now_ps
    flight = engine.submit(*job)
    for entry in flight.entries.tolist():
        engine.signal(entry, start_ps)
    exits = flight.exits.tolist()
    finish_ps: dict[int, int] = {}
    while len(finish_ps) < len(exits):
        opened = engine.advance()
        if not opened:
            raise engine.stall()
        finish_ps.update(dict.fromkeys(opened, engine.now_ps - start_ps))
    return np.array([finish_ps[gate] for gate in exits])
