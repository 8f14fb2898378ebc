"""Choosing how much of a meeting to run in packets, and reading speeds off what ran."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fabricsim.network.cost import OPERATION_HOPS, CostEstimator
from fabricsim.network.fast.contention.episode import BINS, Record, Setup, lowered, run_alone, run_episode
from fabricsim.network.fast.contention.sources import Placed, Source, canonical
from fabricsim.network.fast.tables import Tables
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats

# For one episode: about a second, and five where rates are cut. For all those of a run, cached or not: two minutes.
EPISODE_HOPS, RATE_CUT_HOPS, RUN_HOPS = 3_000_000, 15_000_000, 360_000_000
# Queues have settled once a link has carried a switch's buffer or so, and rates after this many periods of increase.
_SETTLING_BYTES, _SETTLING_PERIODS = 100e6, 128
_LEAST_CYCLES, _LEAST_FLOWS = 12, 32
# Where fewer cycles than this get through, at under this speed, an episode is run again, so many times as long.
_ENOUGH_CYCLES, _HELD_UP_SPEED, _LONGER = 48, 0.9, 8
_EVENTS_PER_HOP = 20
_MOST_SOURCES = 32
# Bins whose speeds are within this share of each other count as one. So do all of a transfer shorter than this.
_ALIKE, _BINNED_PS = 0.15, 2_000_000_000
# The bins that stand for the middle of a transfer longer than its episode, and for a meeting with no transfer.
_STEADY, SETTLED = (BINS // 2, BINS * 3 // 4), (BINS // 4, BINS, math.inf)
# Of the delay that an episode gives, the part that may be wrong; and if it was cut short, or rests on a few ECMP paths.
_DOUBT, ROUGH_DOUBT = 0.05, 0.4


class Scene(NamedTuple):
    """The transfers and loads of a meeting, as `Courses.of` takes them."""

    sources: tuple[Source, ...]
    life_ps: int
    crowding: int


class Course:
    """How fast each source of an episode goes on the wire, as a share of its pace alone.

    A transfer's pace alone is its line rate. The others' is that of an episode of their own.
    """

    def __init__(self, sources: Sequence[Source], setup: Setup, record: Record, alone: Floats, doubt: float) -> None:
        self.span_ps, self.record, self.doubt = setup.span_ps, record, doubt
        self._scales, self._cuts_rates = setup.scales, bool(setup.recovery_ps)
        self._kinds = np.array([source.kind for source in sources])
        self._periods_ps, self._wire_ps = alone[:, 0], np.maximum(1, alone[:, 0] - alone[:, 1])
        self.speeds = functools.cache(self._speeds)

    def _speed(self, periods_ps: Floats) -> Floats:
        return np.asarray(self._wire_ps / (self._wire_ps + np.maximum(0, periods_ps - self._periods_ps)))

    def _speeds(self, first: int = 0, last: int = BINS) -> list[float]:
        """Between these edges."""
        progress, times_ps = self.record.progress, self.record.times_ps
        rates = (progress[:, last] - progress[:, first]) / max(1.0, times_ps[last] - times_ps[first])
        with np.errstate(divide="ignore"):
            speeds = np.where(self._kinds == "bulk", rates * self.span_ps, self._speed(1 / rates))
        return list(np.where(self._kinds == "load", 1.0, speeds).tolist())

    def has_too_few_cycles(self) -> bool:
        cycles, repeats = self.record.progress[:, -1], np.isin(self._kinds, ("cycle", "burst"))
        return bool((repeats & (cycles > 1) & (cycles < _ENOUGH_CYCLES) & np.less(self.speeds(), _HELD_UP_SPEED)).any())

    def _are_alike(self, first: int, last: int) -> bool:
        """Whether the bin after these edges has their speeds."""
        pairs = zip(self.speeds(last, last + 1), self.speeds(first, last), strict=True)
        return all(abs(speed - before) <= _ALIKE * before for speed, before in pairs)

    @functools.cached_property
    def stretches(self) -> list[tuple[int, int]]:
        """For each bin, the edges of the bins in a row in which all go much as they do in it."""
        found, first = list[tuple[int, int]](), 0
        for last in range(1, BINS + 1):
            if last == BINS or not self._are_alike(first, last):
                found, first = found + [(first, last)] * (last - first), last
        return found

    def bins_at(self, length_ps: int, progress_ps: float) -> tuple[int, int, float]:
        """The bins that hold when the longest transfer has come so far, and its progress at which others do."""
        done, spans = progress_ps / length_ps, length_ps / self.span_ps
        if spans < 0.5 or (length_ps < _BINNED_PS and not self._cuts_rates):
            return 0, BINS, math.inf
        # Queues scale with a transfer, but rate cuts take their own time: only the middle of a long one is stretched.
        if spans <= 2 or not self._cuts_rates:
            first, last = self.stretches[min(BINS - 1, math.floor(done * BINS + 1e-6))]
            return first, last, last / BINS * length_ps if last < BINS else math.inf
        width = 1 / BINS / spans
        tail = 1 - (BINS - _STEADY[1]) * width
        if (number := math.floor(done / width + 1e-6)) < _STEADY[1]:
            return number, number + 1, (number + 1) * width * length_ps
        if (number := math.floor((done - tail) / width + 1e-6)) < 0:
            return *_STEADY, tail * length_ps
        first = min(BINS - 1, _STEADY[1] + number)
        return first, first + 1, (tail + (number + 1) * width) * length_ps if first + 1 < BINS else math.inf

    def falls_behind(self, number: int) -> bool:
        """Whether a load's flows take so much of the episode that its queue would grow on in a longer one."""
        return bool(np.median(self.record.took_ps[number]) * self._scales[number] > self.record.times_ps[-1] / 8)

    @functools.cached_property
    def memory_ps(self) -> float:
        """How long the transfers' rate cuts outlast them."""
        return float(self.record.probes_ps.max())

    def speed_after(self, number: int, since_ps: float) -> float:
        """Of a cycle, so long after the transfers have ended."""
        probed = self.record.probes_ps[number] > 0
        if not probed.any() or since_ps > self.memory_ps:
            return 1.0
        period_ps = np.interp(since_ps, self.record.probes_ps[number, probed], self.record.periods_ps[number, probed])
        return float(self._speed(np.full(len(self._kinds), period_ps))[number])


class Courses:
    """The episodes of one run."""

    def __init__(self, tables: Tables) -> None:
        self._system, self._left_hops = tables.benchmark, float(RUN_HOPS)
        self.recovery_ps, self._is_controlled = tables.queues.recovery_ps or 0, tables.queues.recovery_ps is not None
        self._estimator = CostEstimator(self._system.hardware)
        self._known: dict[object, Course | None] = {}
        self._plan_hops: dict[object, float] = {}
        self._alone: dict[object, Floats] = {}
        self.of = functools.lru_cache(2**14)(self._of)

    def _hops(self, source: Source, single_plane: bool, scale: float = 1.0) -> float:
        """Of its stages once, or of one flow of a load."""

        def count(placed: Placed) -> Floats:
            estimator = CostEstimator(self._system.one_plane.hardware) if single_plane else self._estimator
            return np.array([estimator.hops(lowered(placed, scale, self._estimator if single_plane else None)[0])])

        def of_plan(placed: Placed) -> float:
            if (key := (placed.key, placed.gpus, single_plane, scale)) not in self._plan_hops:
                self._plan_hops[key] = float(self._system.cached(("hops", key), lambda: count(placed))[0])
            return self._plan_hops[key]

        hops = sum(of_plan(placed) for stage in source.stages for placed in stage)
        if source.kind == "load":
            return hops / len(source.stages[0][0].plan.phases[0].src)
        return hops + OPERATION_HOPS * source.repeats

    def _fills_planes(self, source: Source) -> bool:
        """Whether its senders have a stripe for every plane, so that one plane can stand for all."""
        least_bytes = int((self._estimator.planes * self._estimator.stripe_bytes).max())
        phases = [phase for stage in source.stages for placed in stage for phase in placed.plan.phases]
        phase = max(phases, key=lambda phase: phase.size_bytes.sum() * phase.repeat)
        senders = len(phase.src) if source.kind == "load" or phase.switched else len(np.unique(phase.src))
        return source.kind == "bulk" or bool(phase.size_bytes.sum() >= least_bytes * senders)

    def _setup(self, sources: Sequence[Source], life_ps: int, crowding: int, longer: int) -> tuple[Setup, float, bool]:
        """With its cost in hops, and whether it is too little to trust."""
        hardware, has_bulk = self._system.hardware, any(source.kind == "bulk" for source in sources)
        slowest_Bps = min(sizing.fabric.line_Bps for sizing in hardware.sizings)
        settled_ps = max(longer * _SETTLING_BYTES / slowest_Bps * PS_PER_S, _SETTLING_PERIODS * self.recovery_ps)
        if all(source.repeats for source in sources):
            settled_ps /= 4
        least_ps = [
            _LEAST_CYCLES * each.period_ps if each.repeats else _LEAST_FLOWS * each.time_ps * (each.kind == "load")
            for each in sources
        ]
        settled_ps = min(life_ps or math.inf, settled_ps / crowding)
        wanted_ps, budget_hops = max(settled_ps, *least_ps), RATE_CUT_HOPS if self.recovery_ps else EPISODE_HOPS

        def scales_at(span_ps: float) -> tuple[float, ...]:
            return tuple(
                span_ps / each.time_ps if each.kind == "bulk" else min(1.0, 2.0 ** round(math.log2(span_ps / least)))
                for each, least in zip(sources, least_ps, strict=True)
            )

        def hops_at(span_ps: float, single_plane: bool) -> float:
            total = 0.0
            for each, scale in zip(sources, scales_at(span_ps), strict=True):
                if each.kind == "bulk":
                    total += self._hops(each, single_plane) * scale
                else:
                    every_ps = scale * (each.period_ps if each.repeats else each.gap_ps)
                    total += self._hops(each, single_plane, scale) * span_ps * crowding / every_ps
            return total

        # Where chance has a say, the unluckiest plane decides.
        by_chance = bool(self._is_controlled or self._system.link_groups.hashed.any())
        single_plane = self._estimator.planes.max() > 1 and all(map(self._fills_planes, sources))
        single_plane = bool(single_plane and (not by_chance or hops_at(wanted_ps, False) > 8 * budget_hops))
        span_ps = min(wanted_ps, wanted_ps * budget_hops / hops_at(wanted_ps, single_plane))
        scales, hops = scales_at(span_ps), hops_at(span_ps, single_plane)
        is_rough = (single_plane and by_chance) or span_ps < settled_ps / 8 or span_ps < max(least_ps) / 8
        recovery_ps = self.recovery_ps * has_bulk
        return Setup(round(span_ps), single_plane, scales, _EVENTS_PER_HOP * budget_hops, recovery_ps), hops, is_rough

    def alone_ps(self, source: Source, single_plane: bool = False, scale: float = 1.0) -> Floats:
        """The period of a source that repeats, and the part of that which is gaps."""
        (own,) = canonical([source], self._system.link_groups)
        if (key := (own.key, single_plane, scale)) not in self._alone:
            setup = Setup(round(source.period_ps), single_plane, (scale,), 2**62, 0)
            self._alone[key] = self._system.cached(("alone", key), lambda: run_alone(self._system, own, setup))
        return self._alone[key]

    def _course(self, sources: list[Source], life_ps: int, crowding: int, longer: int) -> Course | None:
        setup, hops, is_rough = self._setup(sources, life_ps, crowding, longer)
        if (key := (*(source.key for source in sources), setup)) in self._known:
            return self._known[key]
        if hops > self._left_hops or hops * _EVENTS_PER_HOP > 4 * setup.most_events:
            return None
        self._left_hops -= hops
        try:
            alone = np.array(
                [
                    self.alone_ps(source, setup.single_plane, scale) if source.repeats else (0.0, 0.0)
                    for source, scale in zip(sources, setup.scales, strict=True)
                ]
            )
            values = self._system.cached(key, lambda: run_episode(self._system, sources, setup, alone[:, 0].tolist()))
        except SimulationError:
            # The real meeting may be milder, and the run's own packets will tell.
            self._known[key] = None
            return None
        record = Record.of(values, len(sources))
        has_bulk = any(source.kind == "bulk" for source in sources)
        is_rough |= bool(has_bulk and record.progress[[each.kind == "bulk" for each in sources], -1].max() < 1)
        self._known[key] = Course(sources, setup, record, alone, ROUGH_DOUBT if is_rough else _DOUBT)
        return self._known[key]

    def beside(self, repeating: Sequence[Source], scene: Scene) -> Course | None:
        if len(repeating) + len(scene.sources) > _MOST_SOURCES:
            return None
        return self.of((*repeating, *scene.sources), scene.life_ps, scene.crowding)

    def _of(self, sources: tuple[Source, ...], life_ps: int, crowding: int) -> Course | None:
        """None if no packet run can be afforded.

        `life_ps` is the longest transfer's time alone, or 0. `crowding` is about how many of them share a link.
        """
        placed = canonical(sources, self._system.link_groups)
        if (key := (*(source.key for source in placed), life_ps, crowding)) not in self._known:
            course = self._course(placed, life_ps, crowding, 1)
            if course and course.has_too_few_cycles():
                course = self._course(placed, life_ps, crowding, _LONGER) or course
            self._known[key] = course
        return self._known[key]
