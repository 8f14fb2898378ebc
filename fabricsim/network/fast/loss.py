"""What random link errors add to operations: the loss penalty, sampled from packet runs with errors in them.

An operation runs many times in a row, since whether a lost packet costs a round trip or a timeout depends on what
follows it. Errors that are too rare to be met that way are made more frequent, and then drawn that much less often.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fabricsim.loops.chance import may_be_struck
from fabricsim.network.cost import OPERATION_HOPS, CostEstimator
from fabricsim.network.fast.faults import Epoch, FaultSchedule
from fabricsim.network.fast.microbenchmark import (
    COUNTS,
    DELIVERED,
    FRAME_ERRORS,
    PAYLOAD,
    TIMEOUTS,
    Microbenchmark,
    PacketJob,
    counts_of,
    run_job,
)
from fabricsim.network.fast.tables import SamplePoint
from fabricsim.network.fast.timing import FastTiming
from fabricsim.network.interface import FatalDraw, Series
from fabricsim.packet.engine import Engine
from fabricsim.packet.graph import MessageGraph
from fabricsim.packet.link_errors import worst_frame_loss
from fabricsim.packet.native.loops import compiled
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.fabric import Fabric, Reliable
from fabricsim.spec.failures import DETECTION_PS
from fabricsim.spec.units import PS_PER_S, ceil_div
from fabricsim.topology.plane import Floats, Ints

# An operation is cut to the first size, and repeated as often as the second allows.
_RUN_HOPS, _CHAIN_HOPS = 100_000, 2_000_000
_FEWEST_REPEATS, _MOST_REPEATS = 16, 2048
# Rare errors are raised to this many in a run of the operation, but not until resent frames are often lost again.
_SAMPLED_ERRORS, _MOST_RAISED_LOSS = 0.25, 0.01
_HOPELESS_LOSS = 0.5
_ROUTINGS = 4
# The shares of the penalty that may be wrong: of timeouts, which are few and long, and of quicker recoveries.
_UNCERTAIN_TIMEOUTS, _UNCERTAIN_RECOVERY = 0.75, 0.5
# The share of errors that may end in a timeout unseen: a sample is short, and a successor may use other connections.
_UNSEEN_TIMEOUTS = 0.01
_MIXERS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_SPARE_BITS = np.uint64(11)


class _Chain(NamedTuple):
    """How much later each run in a row ended for its errors, longest first."""

    delays_ps: Floats
    # In a run, and what each of them adds to the counts.
    errors: float
    counts: Floats


class _Penalty(NamedTuple):
    recovery: _Chain
    timeouts: _Chain
    # How much more often than in truth they were met.
    timeouts_raised: float
    # Connections that time out, for each picosecond of delay. Those of one operation overlap.
    timeouts_per_ps: float
    # The chance that an error is followed by so many more that a link or a connection gives up.
    gives_up: float


class _Struck(NamedTuple):
    """Some repeats of one group. Times are [draws, repeats], and counts have a row for each draw."""

    repeats: slice
    group: int
    delays_ps: Floats
    uncertain_ps: Floats
    counts: Floats


@functools.lru_cache(256)
def _offsets(count: int, salt: int) -> np.ndarray:
    return np.arange(salt * count + 1, (salt + 1) * count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _uniform(chances: Ints, shape: tuple[int, ...], salt: int) -> Floats:
    """For each of `chances`, numbers from 0 to 1 that depend on nothing else: the SplitMix64 generator."""
    bits = chances.astype(np.uint64)[:, None] + _offsets(math.prod(shape), salt)
    for shift, factor in _MIXERS:
        bits ^= bits >> shift
        bits *= factor
    return np.reshape((bits >> _SPARE_BITS).view(np.int64) * 2.0**-53, (-1, *shape))


def _drawn_ps(delays_ps: Floats, uniform: Floats, probability: Floats | float) -> Floats:
    """One of the delays with this `probability`, which beyond 1 is a factor on it. A higher one never draws less."""
    places = np.minimum(uniform / np.clip(probability, 1e-300, 1), 1) * len(delays_ps)
    return np.asarray(np.append(delays_ps, 0)[places.astype(np.intp)] * np.maximum(1, probability))


def _in_a_row(jobs: list[PacketJob], repeats: int, silence_ps: int | None) -> PacketJob:
    """Each member starts a job `silence_ps` after it has finished the one before, or with None once all have.

    An exit marks the end of each.
    """
    graph, ends = MessageGraph(), []
    entries = free = graph.gates(len(jobs[0].entries))
    for repeat in range(repeats):
        job = jobs[repeat % len(jobs)]
        first = graph.include(job.graph)
        graph.then(free, first + job.entries)
        ends.append(graph.gates(1))
        graph.then(first + job.exits, ends[-1])
        free = ends[-1]
        if silence_ps is not None:
            free = graph.gates(len(entries), silence_ps)
            graph.then(first + job.exits, free)
    return PacketJob(graph, entries, np.concatenate(ends), jobs[0].traffic_class)


def _patient(fabric: Fabric) -> dict[str, object]:
    """A sample meets more errors than the run may, so it must not give up where the run would not."""
    changes: dict[str, object] = {"link_retry": fabric.link_retry.model_copy(update={"max_replays": 10**6})}
    if isinstance(fabric.transport, Reliable):
        changes["transport"] = fabric.transport.model_copy(update={"max_retries": 30_000})
    return changes


class LossPenalties:
    def __init__(self, schedule: FaultSchedule) -> None:
        self._schedule, self.expected_give_ups = schedule, 0.0
        # Those after which nothing resends the data.
        self.expected_fatal = 0.0
        self._penalty = functools.cache(self._sample_or_stall)

    def add(self, timing: FastTiming, series: Series, epoch: Epoch) -> FastTiming:
        """The timing with the errors that fall into these draws. They hold up every member of their group."""
        shape, found = (series.repeats, len(timing.profiles)), list[_Struck]()
        for network in range(len(epoch.hazards)):
            if compiled(may_be_struck)(timing.loads, epoch.hazards[network], series.chances, *shape, network):
                found += self._strike(timing, series, epoch, network, _uniform(series.chances, shape, network))
        if epoch.loses_lock:
            found += self._unlock(timing, series, epoch, _uniform(series.chances, shape, len(epoch.hazards)))
        if not found:
            return timing
        late_ps, uncertain_ps = np.zeros((2, len(series.chances), *shape))
        for each in found:
            late_ps[:, each.repeats, each.group] += each.delays_ps
            uncertain_ps[:, each.repeats, each.group] += each.uncertain_ps
        return replace(
            timing,
            after_ps=timing.after_ps + np.rint(late_ps[..., None]).astype(np.int64),
            counts=timing.counts + np.sum([each.counts for each in found], axis=0),
            uncertain_ps=timing.uncertain_ps + uncertain_ps.sum(axis=1).max(axis=1),
        )

    def _strike(
        self, timing: FastTiming, series: Series, epoch: Epoch, network: int, uniform: Floats
    ) -> Iterator[_Struck]:
        silences_ps, fatal = [(slice(None), series.usage.silence_ps)], []
        if series.ends_in_silence:
            silences_ps = [(slice(-1), series.usage.silence_ps), (slice(-1, None), None)]
        for group, (profile, operation) in enumerate(zip(timing.profiles, series.operations, strict=True)):
            expected = (profile.loads * epoch.hazards[network]).sum(axis=(1, 2))[:, None]
            gpus = operation.gpus if epoch.faults else profile.point.operation.gpus
            for repeats, silence_ps in silences_ps:
                drawn = uniform[:, repeats, group]
                if not (struck := drawn < expected).any():
                    continue
                silence_ps = _rounded_silence_ps(silence_ps, profile.point, self._timeout_ps(network))
                penalty = self._penalty(profile.point, gpus, epoch, network, silence_ps)
                if isinstance(penalty, str):
                    fatal.append(FatalDraw(penalty, int(struck.any(axis=1).argmax()), timing))
                    continue
                recovery, errors = penalty.recovery, np.where(struck, np.maximum(1, expected), 0)
                recovery_ps = struck * _drawn_ps(recovery.delays_ps, drawn, expected / recovery.errors)
                timeouts_ps = struck * _drawn_ps(penalty.timeouts.delays_ps, drawn, 1 / penalty.timeouts_raised)
                counts = errors.sum(axis=1, keepdims=True) * recovery.counts
                counts[:, TIMEOUTS] = np.ceil(timeouts_ps * penalty.timeouts_per_ps).sum(axis=1)
                uncertain_ps = _UNCERTAIN_TIMEOUTS * timeouts_ps + _UNCERTAIN_RECOVERY * recovery_ps
                uncertain_ps += np.minimum(1, _UNSEEN_TIMEOUTS * errors) * (self._timeout_ps(network) or 0)
                self.expected_give_ups += float(errors.sum()) * penalty.gives_up
                if not self._schedule.hardware.sizings[network].fabric.transport:
                    self.expected_fatal += float(errors.sum()) * penalty.gives_up
                yield _Struck(repeats, group, recovery_ps + timeouts_ps, uncertain_ps, counts)
        if fatal:
            raise min(fatal, key=lambda each: each.draw)

    def _unlock(self, timing: FastTiming, series: Series, epoch: Epoch, uniform: Floats) -> Iterator[_Struck]:
        """An operation waits for a link that has lost its lock under it, or in the silence before it."""
        for group, profile in enumerate(timing.profiles):
            rates_per_s = epoch.lock_losses_per_s * (profile.loads[0, 0] > 0)
            worst = int(rates_per_s.argmax())
            relock_ps, silence_ps = epoch.relock_ps[worst], series.usage.silence_ps
            before_ps = relock_ps if silence_ps is None else min(relock_ps, silence_ps + profile.choice.launch_ps)
            expected = rates_per_s.sum() * (before_ps + profile.time_ps.mean()) / PS_PER_S
            if not (struck := uniform[:, :, group] < expected).any():
                continue
            sizing = self._schedule.hardware.sizings[self._schedule.link_groups.network[worst]]
            wait_ps = relock_ps - before_ps / 2
            if not sizing.fabric.link_retry:
                wait_ps = ceil_div(math.ceil(wait_ps), sizing.fabric.timeout_ps) * sizing.fabric.timeout_ps
            elif sizing.fabric.transport and sizing.give_up_ps < wait_ps:
                wait_ps = min(wait_ps, sizing.give_up_ps + DETECTION_PS)
            if not sizing.fabric.transport and not sizing.fabric.link_retry:
                self.expected_give_ups += float(struck.sum())
                continue
            delays_ps = struck * max(1.0, expected) * wait_ps
            yield _Struck(slice(None), group, delays_ps, delays_ps, np.zeros((len(struck), len(COUNTS))))

    def _timeout_ps(self, network: int) -> int | None:
        """None where links resend, so that no loss ever reaches the transport."""
        fabric = self._schedule.hardware.sizings[network].fabric
        return None if fabric.link_retry else fabric.timeout_ps

    def _sample_or_stall(self, *sample: Any) -> _Penalty | str:
        """A stall is remembered too, since a replica that restarts meets it again."""
        try:
            return self._sample(*sample)
        except SimulationError as error:
            return str(error)

    def _sample(
        self, point: SamplePoint, gpus: tuple[int, ...], epoch: Epoch, network: int, silence_ps: int | None
    ) -> _Penalty:
        system, clean = epoch.with_errors, epoch.profiles.tables.benchmark
        whole_loads = self._schedule.link_groups.moved(np.array(point.sample[2:4]), point.operation.gpus, gpus)
        whole_errors = float(np.vdot(whole_loads, epoch.hazards[network]))
        redrawn = dict.fromkeys(point.redrawn(seed) for seed in range(_ROUTINGS))
        cuts = [each.shortened(system, gpus, _RUN_HOPS, all_planes=True) for each in redrawn]
        # A lone error that its link resends touches no other plane, so a large operation is sampled on one.
        is_local = self._timeout_ps(network) is None and whole_errors < _SAMPLED_ERRORS and not epoch.faults
        if is_local and CostEstimator(system.hardware).hops(cuts[0].job.graph) * _FEWEST_REPEATS > _CHAIN_HOPS:
            thin = [each.shortened(system, gpus, _RUN_HOPS, all_planes=False) for each in redrawn]
            if all(each.is_single_plane for each in thin):
                cuts, system, clean = thin, system.one_plane, clean.one_plane
        jobs = [each.job for each in cuts]
        errors = max(1e-300, float(np.vdot(clean.run(jobs[0])[2:4], epoch.hazards[network])))
        sizing = self._schedule.hardware.sizings[network]
        loss = worst_frame_loss(sizing.network, sizing.spec.framing.max_payload_bytes, epoch.faults)
        fabric = sizing.fabric
        # While a replay waits for its port, the timer may run out and count further ones.
        replays = fabric.max_replays / (1 + fabric.packet_ps // max(1, fabric.replay_timer_ps))
        gives_up = loss ** (replays if fabric.link_retry else fabric.max_retries)
        system = system.variant(_patient) if loss < _HOPELESS_LOSS else system

        def chain(wanted_errors: float) -> tuple[_Chain, float]:
            raised = max(1.0, min(wanted_errors / errors, _MOST_RAISED_LOSS / loss))
            delays_ps, counts = _run_chain(system, jobs, silence_ps, network, raised)
            return _Chain(delays_ps, errors * raised, counts), raised

        # Quick recoveries grow with the packets, so the shortened operation is given as many errors as the whole one.
        # Timeouts grow with the connections, of which it already has as many.
        recovery, _ = chain(max(_SAMPLED_ERRORS, whole_errors))
        if (timeout_ps := self._timeout_ps(network)) is None:
            return _Penalty(recovery, recovery._replace(delays_ps=np.zeros(0)), 1, 0, gives_up)
        timeouts, raised = chain(_SAMPLED_ERRORS)
        quick_ps = recovery.delays_ps[recovery.delays_ps < timeout_ps / 2]
        timeouts_ps = np.where(timeouts.delays_ps < timeout_ps / 2, 0, timeouts.delays_ps)
        per_ps = timeouts.counts[TIMEOUTS] * timeouts.errors / max(1.0, timeouts_ps.mean())
        return _Penalty(
            recovery._replace(delays_ps=quick_ps), timeouts._replace(delays_ps=timeouts_ps), raised, per_ps, gives_up
        )


def _rounded_silence_ps(silence_ps: int | None, point: SamplePoint, timeout_ps: int | None) -> int | None:
    """To a power of two, so that runs are shared. A sender that receives nothing would run ahead without end."""
    if silence_ps is None or silence_ps >= (timeout_ps or math.inf) or len(point.plan.receivers) < point.plan.members:
        return None
    return int(2 ** round(math.log2(max(1, silence_ps))))


def _run_chain(
    system: Microbenchmark, jobs: list[PacketJob], silence_ps: int | None, network: int, raised: float
) -> tuple[Floats, Floats]:
    """Each run's delay, longest first, and the counts for each error. Only `network` has errors."""
    hops = CostEstimator(system.hardware).hops(jobs[0].graph) + OPERATION_HOPS * (0.2 + len(jobs[0].graph.trees))
    repeats = int(np.clip(_CHAIN_HOPS / hops, _FEWEST_REPEATS, _MOST_REPEATS))

    def run(repeats: int, factor: float) -> tuple[Floats, Floats]:
        hardware = system.hardware
        engine, links = Engine(hardware), np.arange(hardware.wiring.links)[hardware.wiring.networks[network].links]
        engine.advance(0)
        for column in ("per_frame", "per_byte"):
            hazards = engine.memory["errors"][column]
            hazards[:] = np.where(np.isin(np.arange(len(hazards)), links), hazards * factor, 0)
        # Losses of lock are drawn apart, since they come with time and not with frames.
        engine.memory["errors"]["lock_period_ps"] = 0
        hardware.make_lossy(engine.memory, links)
        job = _in_a_row(jobs, repeats, silence_ps)
        return np.diff(run_job(engine, job, [0] * len(job.entries))), counts_of(engine) / repeats

    def measure() -> Floats:
        clean_ps, clean_counts = run(2 * len(jobs), 0)
        try:
            periods_ps, counts = run(repeats + 2, raised)
        except SimulationError as error:
            raise SimulationError(f"a link error struck an operation; in a sample of such runs, {error}") from None
        # The first run has none before it and the last none after, unlike most.
        delays_ps = periods_ps[:-1] - np.resize(np.roll(clean_ps[-len(jobs) :], -1), repeats)
        counts = np.maximum(0, counts - clean_counts) / max(counts[FRAME_ERRORS], 1e-300)
        counts[[PAYLOAD, DELIVERED]], counts[FRAME_ERRORS] = 0, 1
        # A run that follows a delay makes some of it up, which is taken off the delays in proportion.
        late_ps = np.maximum(0, delays_ps)
        return np.hstack([counts, np.sort(late_ps)[::-1] * max(0, delays_ps.sum()) / max(1, late_ps.sum())])

    values = system.cached(([job.content for job in jobs], silence_ps, network, float(f"{raised:.6g}")), measure)
    return values[len(COUNTS) :], values[: len(COUNTS)]
