"""A few single operations that overlap, run through the packet core as they are and as far apart as they started."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricsim.network.cost import OPERATION_HOPS, CostEstimator
from fabricsim.network.fast.contention.episode import lowered
from fabricsim.network.fast.contention.sources import Placed
from fabricsim.network.fast.tables import Tables
from fabricsim.packet.engine import Engine
from fabricsim.spec.errors import SimulationError
from fabricsim.topology.plane import Floats

MOST_SHOTS = 8
# For one overlap, about two seconds. For all those of a run, cached or not, half a minute.
OVERLAP_HOPS, RUN_HOPS = 6_000_000, 90_000_000
# Setting up the core takes as long as this many hops.
_START_HOPS = 30_000
_OFFSET_PS = 20_000


@dataclass(frozen=True, eq=False)
class Shot:
    placed: Placed
    traffic_class: str
    job: int
    start_ps: int


class Overlaps:
    def __init__(self, tables: Tables, seed: int) -> None:
        self._tables, self._system, self._left_hops = tables, tables.benchmark, float(RUN_HOPS)
        self._estimator = CostEstimator(self._system.hardware)
        # An overlap is one draw of the rate cuts and paths, as it is in a packet run with this seed.
        by_chance = tables.queues.recovery_ps is not None or self._system.link_groups.hashed.any()
        self._seed = seed if by_chance else 0
        self._known: dict[object, Floats | None] = {}
        self._plan_hops: dict[object, float] = {}

    @cached_property
    def _one_plane(self) -> CostEstimator:
        return CostEstimator(self._system.one_plane.hardware)

    def _hops(self, shots: Sequence[Shot], single_plane: bool) -> float:
        estimator, thinning = (self._one_plane, self._estimator) if single_plane else (self._estimator, None)
        for placed in (shot.placed for shot in shots):
            if (placed.key, single_plane) not in self._plan_hops:
                self._plan_hops[placed.key, single_plane] = estimator.hops(lowered(placed, 1, thinning)[0])
        return _START_HOPS + sum(OPERATION_HOPS + self._plan_hops[shot.placed.key, single_plane] for shot in shots)

    def _simulate(self, shots: Sequence[Shot], single_plane: bool) -> Floats:
        engine = Engine((self._system.one_plane if single_plane else self._system).hardware, self._seed)
        waiting, took_ps = dict[int, int](), np.zeros(len(shots))
        for number, shot in enumerate(shots):
            graph, entries, exits = lowered(shot.placed, 1, self._estimator if single_plane else None)
            flight = engine.submit(graph, entries, exits, shot.traffic_class, shot.job)
            waiting |= dict.fromkeys(flight.exits.tolist(), number)
            for entry in flight.entries.tolist():
                engine.signal(entry, shot.start_ps)
        while waiting:
            if not (opened := engine.advance()):
                raise engine.stall()
            for number in map(waiting.pop, opened):
                took_ps[number] = engine.now_ps - shots[number].start_ps
        return took_ps

    def _took_ps(self, shots: Sequence[Shot], single_plane: bool) -> Floats | None:
        gpus, jobs = tuple(sorted({gpu for shot in shots for gpu in shot.placed.gpus})), [shot.job for shot in shots]
        to, first_ps = dict(zip(gpus, self._tables.canonical(gpus), strict=True)), shots[0].start_ps
        offsets_ps = (round((shot.start_ps - first_ps) / _OFFSET_PS) * _OFFSET_PS for shot in shots)
        shots = [Shot(s.placed.moved(to), s.traffic_class, jobs.index(s.job), next(offsets_ps)) for s in shots]
        parts = tuple((s.placed.key, s.placed.gpus, s.traffic_class, s.job, s.start_ps) for s in shots)
        if (key := (parts, single_plane, self._seed)) not in self._known:
            if (hops := self._hops(shots, single_plane)) > min(OVERLAP_HOPS, self._left_hops):
                return None
            self._left_hops -= hops
            try:
                self._known[key] = self._system.cached(key, lambda: self._simulate(shots, single_plane))
            except SimulationError:
                self._known[key] = None
        return self._known[key]

    def delays_ps(self, shots: Sequence[Shot]) -> list[float] | None:
        """How much later than alone each one ends, given in the order of their starts. None if that costs too much."""
        single_plane = self._hops(shots, False) > OVERLAP_HOPS
        if (together_ps := self._took_ps(shots, single_plane)) is None:
            return None
        alone_ps = [each[0] for shot in shots if (each := self._took_ps([shot], single_plane)) is not None]
        return list(np.maximum(0, together_ps - alone_ps).tolist()) if len(alone_ps) == len(shots) else None
