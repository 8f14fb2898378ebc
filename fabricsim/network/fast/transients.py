"""An operation that a fault transient strikes, run through the packet core at its real time and cached."""

from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.collectives.choice import choose
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.network.fast.faults import FaultSchedule, ForcedErrors
from fabricsim.network.fast.microbenchmark import (
    COUNTS,
    FRAME_ERRORS,
    TIMEOUTS,
    Microbenchmark,
    PacketJob,
    counts_of,
    run_job,
)
from fabricsim.network.fast.shortening import Shortened
from fabricsim.network.interface import OnLoss
from fabricsim.packet.engine import Engine
from fabricsim.spec.errors import SimulationError
from fabricsim.topology.plane import Floats, Ints

# About 2 s.
BUDGET_HOPS = 6_000_000


class Episode(NamedTuple):
    finish_ps: Ints
    # What it added to the counts of an undisturbed run.
    counts: Floats
    uncertain_ps: float


class _Stalled(SimulationError):
    def __init__(self, message: str, at_ps: int = 0) -> None:
        super().__init__(message)
        self.at_ps = at_ps


def report_loss(
    env: simpy.Environment, error: SimulationError, operation: Operation, on_loss: OnLoss | None
) -> Generator[simpy.Event, None, None]:
    """An operation is settled as it starts, but its owner must not hear of a fault before that has come."""
    if on_loss is None:
        raise SimulationError(str(error)) from None
    yield env.timeout(max(0, error.at_ps - int(env.now)) if isinstance(error, _Stalled) else 0)
    on_loss(operation.gpus, str(error))


class Transients:
    def __init__(self, schedule: FaultSchedule, forced: ForcedErrors, seed: int) -> None:
        self._schedule, self._forced, self._seed = schedule, forced, seed
        self._system = Microbenchmark(schedule.hardware.system)

    def _run(self, job: PacketJob, arrivals_ps: Ints, countdown: Floats) -> list[Floats]:
        """When members finish, the counts, the countdowns that are left, and how many links gave up for good."""
        links, start_ps = len(countdown), int(arrivals_ps.min())

        def simulate() -> Floats:
            engine = Engine(self._schedule.hardware, self._seed + start_ps)
            engine.advance(start_ps)
            forced_in = engine.memory["errors"]["forced_in"][:links]
            forced_in[:] = np.ceil(countdown)
            finish_ps = run_job(engine, job, arrivals_ps.tolist())
            return np.hstack([finish_ps - start_ps, counts_of(engine), forced_in, len(engine.faults.warnings)])

        values = self._system.cached((job.content, arrivals_ps, countdown, self._seed), simulate)
        return np.split(values, np.cumsum([len(arrivals_ps), len(COUNTS), links]))

    def episode(self, operation: Operation, arrivals_ps: Ints, fault_ps: float, times_ps: tuple[int, int]) -> Episode:
        """`fault_ps` is when the transient starts, and `times_ps` the operation's time alone before and after it.

        One that is too large runs shortened, around the fault, and its other parts keep their paces.
        """
        schedule, forced, topology = self._schedule, self._forced, self._schedule.hardware.topology
        choice, clean = choose(operation, schedule.library, topology), schedule.fault_free.benchmark
        plan = make_plan(operation, schedule.library, topology, choice)
        short = Shortened(clean, plan, operation.gpus, operation.traffic_class, BUDGET_HOPS, all_planes=True)
        if not short.is_whole:
            plan = replace(plan, floor_ps=0, tail_ps=0)
            short = Shortened(clean, plan, operation.gpus, operation.traffic_class, BUDGET_HOPS, all_planes=True)
        undisturbed, before_ps, after_ps, share = clean.run(short.job), 0, 0, 1.0
        if not short.is_whole:
            whole_ps = schedule.profiles_under(()).of(operation, True).time_ps.max() + choice.launch_ps
            share = min(1.0, undisturbed.time_ps / max(1.0, whole_ps))
            passed = np.clip((fault_ps - arrivals_ps.max()) / times_ps[0] - share / 2, 0, 1 - share)
            before_ps, after_ps = round(passed * times_ps[0]), round((1 - share - passed) * times_ps[1])
        start_ps = int(arrivals_ps.min()) + before_ps
        forced.arm(start_ps)
        try:
            ran = self._run(short.job, arrivals_ps + before_ps, forced.countdown * share)
        except SimulationError as error:
            # A frame that was to be damaged has been.
            forced.countdown = np.zeros_like(forced.countdown)
            raise _Stalled(str(error), int(min(fault_ps, arrivals_ps.max() + times_ps[0]))) from None
        took_ps, counts, countdown, links_lost = ran
        missed = forced.update(countdown / share, start_ps + took_ps.max())
        finish_ps = start_ps + took_ps.astype(np.int64) + after_ps
        # Alone, no later operation reveals a tail loss; nor does a link that gave up stay down for the later ones.
        timeout_ps = max(sizing.fabric.timeout_ps for sizing in schedule.hardware.sizings)
        may_time_out = missed or (
            counts[FRAME_ERRORS] and not all(f.link_retry.enabled for f in topology.fabrics.values())
        )
        uncertain_ps = timeout_ps if may_time_out or counts[TIMEOUTS] else 0.0
        uncertain_ps += (1 - share) * times_ps[1] / 4 + (np.inf if links_lost[0] else 0)
        return Episode(finish_ps, np.maximum(0, counts - undisturbed.counts), float(uncertain_ps))
