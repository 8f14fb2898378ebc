"""Packet runs of operations alone: a sample point for one plan, and interpolation tables for a kind at any size."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from fabricsim.collectives.choice import Choice, choose
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.plan import Plan
from fabricsim.collectives.planner import make_plan
from fabricsim.cores import cores, side_by_side
from fabricsim.loops.ports import raise_to_table
from fabricsim.network.fast.cache import digest
from fabricsim.network.fast.microbenchmark import RETRANSMITS, Microbenchmark, Sample
from fabricsim.network.fast.port_times import PortTimes
from fabricsim.network.fast.queues import Queues
from fabricsim.network.fast.shortening import Shortened
from fabricsim.packet.native.loops import compiled
from fabricsim.spec.errors import InputError, SimulationError
from fabricsim.spec.library import Library
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats

_REMEMBERED = 8192
_MOST_SPARE_POINTS = 3
_NO_BUDGET_HOPS = 2**60
# Of the time in which a whole run leaves its links idle, the part that another seed may change.
_SEED_SHARE = 0.25


class SamplePoint:
    """One operation that is run through the packet core, without its launch, copies and tail."""

    def __init__(self, tables: "Tables", operation: Operation, choice: Choice, may_run_whole: bool = False) -> None:
        self._tables, self.operation, self.choice, self._may_run_whole = tables, operation, choice, may_run_whole
        listed = any(operation.traffic_class in fabric.classes for fabric in tables.topology.fabrics.values())
        self._traffic_class = operation.traffic_class if listed else ""
        self._sample: Sample | None = None

    @cached_property
    def plan(self) -> Plan:
        plan = make_plan(self.operation, self._tables.library, self._tables.topology, self.choice)
        return replace(plan, algorithm="", launch_ps=0, floor_ps=0, tail_ps=0, issuing_ps=0)

    @cached_property
    def roles(self) -> list[list[bool]]:
        """Whether each member sends, and whether each receives."""
        return [np.isin(range(self.plan.members), each).tolist() for each in (self.plan.senders, self.plan.receivers)]

    @cached_property
    def fan(self) -> int:
        """The most members that one sends to at a time."""
        return max((int(np.bincount(phase.src).max()) for phase in self.plan.phases), default=1)

    @cached_property
    def port_times(self) -> PortTimes:
        members, ps_per_byte = self.plan.members, self._tables.port_ps_per_byte
        src, dst, size_bytes = self.plan.traffic()
        domains = np.array(self.operation.gpus) // self._tables.topology.domain_gpus
        row = np.where((domains[src] != domains[dst]) | self.plan.scale_out, members, 0)
        loads = (np.bincount(row + end, size_bytes, len(ps_per_byte) * members) for end in (src, dst))
        sent, received = (load.reshape(-1, 1, 1, members).astype(np.float64) for load in loads)
        return PortTimes(sent, received, ps_per_byte)

    @cached_property
    def runs_whole(self) -> bool:
        return self._may_run_whole and self._tables.queues.needs_whole_run(self.port_times, self.fan)

    @property
    def _budget_hops(self) -> int:
        return _NO_BUDGET_HOPS if self.runs_whole else self._tables.budget_hops

    @cached_property
    def _key(self) -> str:
        return digest(self.plan, np.array(self.operation.gpus), self._traffic_class, self._budget_hops)

    @property
    def needs_run(self) -> bool:
        return self._sample is None and not self._tables.benchmark.has(self._key)

    @property
    def sample(self) -> Sample:
        # Python 3.11's cached_property would let only one thread at a time run any point.
        if self._sample is None:
            benchmark, gpus = self._tables.benchmark, self.operation.gpus
            self._sample = benchmark.remember(
                len(gpus), self._key, lambda: self.shortened(benchmark, gpus, self._budget_hops, False).measure()
            )
        return self._sample

    @cached_property
    def uncertain_share(self) -> float:
        """Of its time: what another seed, or the part that did not run, may change."""
        tables, sample = self._tables, self.sample
        groups, time_ps = tables.benchmark.link_groups, max(1.0, sample.time_ps)
        busy_ps = sample.group_bytes * groups.ps_per_byte(groups.link_rate_Bps)
        # ECMP's collisions even out over more connections.
        share = float(busy_ps[groups.hashed].max(initial=0)) / time_ps / math.sqrt(self.fan)
        idle_share = max(0.0, 1 - float(busy_ps.max()) / time_ps)
        if (sample.peak_queue_bytes > tables.queues.shallow_bytes).any():
            # Rate cuts or drops have struck, and may explain all the time in which no link was full.
            share += idle_share * (_SEED_SHARE if self.runs_whole else 1)
            # A rate that was cut stays so into the next operation, which no sample point sees.
            share += _SEED_SHARE * min(1.0, (tables.queues.recovery_ps or 0) / time_ps)
        elif share and self.plan.chunks > 1:
            # Other paths change the order in which a pipeline's chunks take a port.
            share += idle_share * _SEED_SHARE
        if tables.queues.slow_to_receive:
            share += _SEED_SHARE * idle_share
        if tables.queues.hair_trigger and self.fan > 1:
            share += _SEED_SHARE * (1 - idle_share)
        if sample.counts[RETRANSMITS]:
            # Drops or reordering keep links full of repeats, whose number is a matter of chance.
            share += _SEED_SHARE * max(0.0, 1 - float(self.port_times.busiest_ps.max()) / time_ps)
        return share

    def shortened(self, system: Microbenchmark, gpus: tuple[int, ...], budget_hops: int, all_planes: bool) -> Shortened:
        return Shortened(system, self.plan, gpus, self._traffic_class, budget_hops, all_planes)

    def redrawn(self, seed: int) -> "SamplePoint":
        """The same with other senders for its experts' rows, as the next layer's would have."""
        if not (routing := self.operation.routing):
            return self
        operation = replace(self.operation, routing=replace(routing, seed=routing.seed + seed))
        return SamplePoint(self._tables, operation, self.choice)


class InterpolationTable:
    """A kind of operation at size 0 and at every power of `ratio`. A point is run when it is first needed."""

    def __init__(self, point_of_size: Callable[[int], SamplePoint], ratio: int, uses_threads: bool) -> None:
        self.point, self._ratio, self._uses_threads = functools.cache(point_of_size), ratio, uses_threads
        self._sizes = [0, *(ratio**power for power in range(64))]
        self._known = np.array(self._sizes, np.float64), np.full(len(self._sizes), np.nan)

    def sizes(self, least: float, most: float) -> list[int]:
        """The fewest that span this range."""
        return self._sizes[bisect.bisect_right(self._sizes, least) - 1 : bisect.bisect_left(self._sizes, most) + 1]

    def _nearest_size(self, size: float) -> int:
        return int(self._ratio ** round(math.log(max(1, size), self._ratio))) if size else 0

    def nearest(self, size: float) -> SamplePoint:
        return self.point(self._nearest_size(size))

    def nearest_sample(self, size: float) -> Sample:
        return self.samples([self._nearest_size(size)])[0]

    def samples(self, sizes: Sequence[int]) -> list[Sample]:
        """Those that are not yet known run side by side."""
        missing = [size for size in sizes if self.point(size).needs_run]
        if missing and self._uses_threads and cores() > 1:
            # Idle cores take the next smaller sizes, which cost no more and which a serving run tends to need later.
            smaller = self._sizes[1 : self._sizes.index(missing[0])][::-1][:_MOST_SPARE_POINTS]
            spare = [size for size in smaller if self.point(size).needs_run][: -len(missing) % cores()]
            side_by_side(self._try, [*missing[::-1], *spare])
        return [self.point(size).sample for size in sizes]

    def _try(self, size: int) -> None:
        """A point that fails does so again if it is needed."""
        with suppress(InputError, SimulationError):
            _ = self.point(size).sample

    def raise_to(self, times_ps: Floats, at: Floats, scale: float) -> None:
        """Makes each of [draws, repeats] at least the time at `scale` times that size."""
        if not compiled(raise_to_table)(*self._known, at, scale, times_ps):
            sizes = self.sizes(float(at.min()) * scale, float(at.max()) * scale)
            for size, sample in zip(sizes, self.samples(sizes), strict=True):
                self._known[1][self._sizes.index(size)] = sample.time_ps
            compiled(raise_to_table)(*self._known, at, scale, times_ps)

    def weights(self, at: Floats) -> tuple[list[Sample], Floats]:
        """Samples, and along a new last axis the weight that each has at these sizes."""
        sizes = self.sizes(float(at.min()), float(at.max()))
        places = np.interp(at, sizes, range(len(sizes)))
        weights = np.maximum(0, 1 - np.abs(places[..., None] - np.arange(len(sizes))))
        return self.samples(sizes), weights


class Tables:
    """The operations of one library on one system. What is found never depends on what was looked up before."""

    def __init__(self, benchmark: Microbenchmark, library: Library, budget_hops: int) -> None:
        self.benchmark, self.library, self.budget_hops = benchmark, library, budget_hops
        self.topology, self.queues = benchmark.topology, Queues(benchmark.hardware)
        rates_Bps = np.maximum(1, [network.gpu_bandwidth_Bps for network in benchmark.hardware.wiring.networks])
        formats = [sizing.fabric.format for sizing in benchmark.hardware.sizings]
        self.port_ps_per_byte = PS_PER_S / rates_Bps * [each.wire_bytes / each.payload_bytes for each in formats]
        self.canonical = functools.cache(
            lambda gpus: gpus if self.topology.faults else benchmark.link_groups.canonical(gpus)
        )
        self.choose = functools.lru_cache(_REMEMBERED)(lambda operation: choose(operation, library, self.topology))
        self.own_point = functools.lru_cache(256)(lambda op: SamplePoint(self, op, self.choose(op), may_run_whole=True))
        self._tables: dict[object, InterpolationTable] = {}
        self.even = functools.lru_cache(_REMEMBERED)(self._even)
        self.one_port = functools.lru_cache(_REMEMBERED)(self._one_port)

    def _table(
        self, shape: object, choice: Choice, ratio: int, sized: Callable[[int], Operation]
    ) -> InterpolationTable:
        if (key := (shape, choice.key)) not in self._tables:
            # The user's own congestion control is never called from two threads.
            uses_threads = not self.benchmark.hardware.calls_python
            self._tables[key] = InterpolationTable(
                lambda size: SamplePoint(self, sized(size), choice), ratio, uses_threads
            )
        return self._tables[key]

    def _even(self, operation: Operation) -> InterpolationTable:
        """By its bytes; for experts, by the tokens on each rank, with as many rows for each."""
        routing, members = operation.routing, len(operation.gpus)

        def sized(size: int) -> Operation:
            if not routing:
                return replace(operation, size_bytes=size, bytes_between=None)
            drawn = {"rank_tokens": (size,) * members, "rank_rows": (1,) * members}
            return replace(operation, routing=replace(routing, tokens=size, skew=0.0, seed=0, **drawn))  # type: ignore[arg-type]

        return self._table(sized(0), self.choose(operation), 2, sized)

    def _one_port(self, operation: Operation, sends: bool) -> InterpolationTable:
        """An exchange in which only the first member sends, or receives, by its bytes with each other member."""
        members, bare = len(operation.gpus), replace(operation, size_bytes=0, routing=None, bytes_between=None)

        def sized(size: int) -> Operation:
            rows = ((size,) * members, *[(0,) * members] * (members - 1))
            return replace(bare, bytes_between=rows if sends else tuple(zip(*rows, strict=True)))

        # A single port's time is so nearly linear that few points will do. Its kernel's rate is in the floor.
        return self._table((bare, sends), replace(self.choose(operation), paced=False), 8, sized)
