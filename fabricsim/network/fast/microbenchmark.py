"""One graph of messages, run alone on an idle fabric through the packet core and cached."""

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fabricsim.network.fast.cache import cached, digest, is_cached
from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.network.planes import one_plane_of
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
FRAME_ERRORS, TIMEOUTS, RETRANSMITS = (COUNTS.index(name) for name in ("frame_errors", "timeouts", "retransmits"))


class PacketJob(NamedTuple):
    """A lowered plan, with each member's entry and exit gate."""

    graph: MessageGraph
    entries: Ints
    exits: Ints
    traffic_class: str

    @property
    def content(self) -> object:
        """All that decides its run, for a cache key."""
        return self.graph.messages, self.graph.edges, self.graph.delays_ps, self.graph.trees, self[1:]


class Sample(NamedTuple):
    """What a packet run found. Every part grows linearly with the work, so samples can be blended."""

    time_ps: float
    finish_ps: Floats
    group_bytes: Floats
    group_frames: Floats
    # On each network.
    peak_queue_bytes: Floats
    # The fields of NetworkTotals.
    counts: Floats

    @classmethod
    def blend(cls, samples: Sequence[Self], weights: Sequence[float]) -> Self:
        if len(samples) == 1:
            return samples[0]
        time_ps, *rest = (np.maximum(0, np.dot(weights, part)) for part in zip(*samples, strict=True))
        return cls(float(time_ps), *rest)


class Microbenchmark:
    """Runs have a fixed seed, so a warm cache and a cold one agree."""

    def __init__(self, system: System) -> None:
        self.system, self.topology = system, system.topology

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.system)

    @cached_property
    def link_groups(self) -> LinkGroups:
        return LinkGroups(self.hardware.wiring)

    def variant(self, change: Callable[[Fabric], dict[str, Any]] = lambda _: {}, **keys: Any) -> "Microbenchmark":
        """The same system with these keys of the topology changed, and those that `change` gives of each fabric."""
        keys |= {name: fabric.model_copy(update=change(fabric)) for name, fabric in self.topology.fabrics.items()}
        return Microbenchmark(replace(self.system, topology=self.topology.model_copy(update=keys)))

    @cached_property
    def one_plane(self) -> "Microbenchmark":
        return self.variant(one_plane_of)

    @cached_property
    def _key(self) -> str:
        topology = self.topology
        planes = [network.plane for network in self.hardware.wiring.networks]
        wires = [(p.tail, p.head, p.reverse, p.rate_Bps, p.latency_ps, p.node_latency_ps, p.forwards) for p in planes]
        return digest(topology.gpus, topology.domain_gpus, topology.fabrics, topology.faults, wires)

    def cached(self, key: object, compute: Callable[[], Floats]) -> Floats:
        """What `key` stands for on this system, from the cache if it is there."""
        return cached(digest(self._key, key), compute)

    def has(self, key: object) -> bool:
        return is_cached(digest(self._key, key))

    def remember(self, members: int, key: object, measure: Callable[[], Sample]) -> Sample:
        values, count = self.cached(key, lambda: np.hstack(measure())), self.link_groups.count
        time_ps, *rest = np.split(values, np.cumsum([1, members, count, count, len(self.hardware.sizings)]))
        return Sample(float(time_ps[0]), *rest)

    def run(self, job: PacketJob) -> Sample:
        return self.remember(len(job.exits), job.content, lambda: self._simulate(job))

    def _simulate(self, job: PacketJob) -> Sample:
        engine, links = Engine(self.hardware), self.hardware.wiring.links
        engine.advance(0)
        try:
            finish_ps = run_job(engine, job, [0] * len(job.entries))
        except SimulationError as error:
            # This run's clock is not the user's.
            raise SimulationError(
                re.sub(r"stalled at ([^:]+):", r"stalled \1 into an operation:", str(error))
            ) from None
        engine.settle()
        memory, link_groups = engine.memory, self.link_groups
        frames = memory["link_frames"][:links].astype(np.float64)
        loads = link_groups.total(memory["links"]["wire_bytes"][:links]), link_groups.total(frames)
        queues_bytes = memory["vcs"]["peak_bytes"].reshape(-1, 1 << self.hardware.vc_shift)
        peaks_bytes = np.array(
            [queues_bytes[each.links].max(initial=0) for each in self.hardware.wiring.networks], float
        )
        return Sample(finish_ps.max(), finish_ps, *loads, peaks_bytes, counts_of(engine))


def counts_of(engine: Engine) -> Floats:
    return np.array(astuple(totals(engine.memory)), dtype=np.float64)


def run_job(engine: Engine, job: PacketJob, arrivals_ps: Sequence[int]) -> Floats:
    """Returns when each exit opens."""
    flight = engine.submit(*job)
    for entry, arrival_ps in zip(flight.entries.tolist(), arrivals_ps, strict=True):
        engine.signal(entry, arrival_ps)
    exits = flight.exits.tolist()
    finish_ps: dict[int, int] = {}
    while len(finish_ps) < len(exits):
        opened = engine.advance()
        if not opened:
            raise engine.stall()
        finish_ps.update(dict.fromkeys(opened, engine.now_ps))
    return np.array([finish_ps[gate] for gate in exits], dtype=np.float64)
