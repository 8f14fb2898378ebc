"""One run of an operation at the fast fidelity: its time alone, stretched by the flows that it meets."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.contention.flow import Demand, Flow
from fabricsim.network.fast.contention.overlaps import Shot
from fabricsim.network.fast.contention.sources import BULK_PS
from fabricsim.network.fast.faults import Epoch
from fabricsim.network.fast.timing import FastTiming
from fabricsim.network.fast.transients import report_loss
from fabricsim.network.interface import OnLoss, Series
from fabricsim.spec.errors import SimulationError

if TYPE_CHECKING:
    from fabricsim.network.fast.network import FastNetwork

# What a transfer puts on a link group, beside its busiest, if that is only acknowledgements and requests.
_ANSWERS_SHARE = 0.02
_ROOTED = ("broadcast", "reduce", "gather", "scatter")

_Process = Generator[simpy.Event, Any, None]


class FastCall:
    """It starts when all that send have arrived."""

    def __init__(self, network: "FastNetwork", operation: Operation, series: Series) -> None:
        self._network, self._env, self._operation, self._series = network, network.env, operation, series
        self._fault_free = network.fault_free_timing(series)
        self._profile = self._fault_free.profiles[0]
        self.algorithm, self.library_ps = self._profile.choice.algorithm, int(self._fault_free.library_ps.max())
        self._sends, self._receives = self._profile.point.roles
        self._arrivals_ps: dict[int, int] = {}
        self._awaited = sum(self._sends)
        self._finished = [self._env.event() for _ in operation.gpus]
        self._flow: Flow | None = None
        self._on_loss: OnLoss | None = None

    def watch(self, on_loss: OnLoss) -> None:
        self._on_loss = on_loss

    def cancel(self) -> None:
        """It holds nothing beyond its own time."""

    def arrive(self, member: int) -> simpy.Event:
        if not self._sends[member]:
            own = self._env.timeout(self._profile.choice.library_ps)
            return own & self._finished[member] if self._receives[member] else own
        self._arrivals_ps[member] = int(self._env.now)
        if len(self._arrivals_ps) == self._awaited:
            self._env.process(self._run())
        elif not self._receives[member]:
            return self._env.timeout(int(self._fault_free.after_ps.take(member, mode="clip")))
        return self._finished[member]

    def _run(self) -> _Process:
        network, now_ps, first_ps = self._network, int(self._env.now), min(self._arrivals_ps.values())
        arrivals_ps = np.array([self._arrivals_ps.get(member, first_ps) for member in range(len(self._sends))])
        try:
            timing, finish_ps, epoch = network.settle(self._operation, self._series, self._fault_free, arrivals_ps)
        except SimulationError as error:
            yield from report_loss(self._env, error, self._operation, self._on_loss)
            return
        self.library_ps = int(timing.library_ps.max())
        if self._operation.name in _ROOTED:
            # Part of its tree or chain may have gone ahead without the member that came last.
            network.doubt(min(now_ps - first_ps, int(finish_ps.max()) - now_ps), timing.loads[0, 0])
        wire = self._env.process(self._on_wire(timing, epoch, int(finish_ps.max())))
        for due_ps, members in groupby(sorted(range(len(finish_ps)), key=finish_ps.item), finish_ps.item):
            if due_ps > self._env.now:
                yield self._env.timeout(due_ps - int(self._env.now))
            if self._flow and self._flow.delay_ps >= 1:
                delay_ps = yield wire
                yield self._env.timeout(max(0, due_ps + delay_ps - int(self._env.now)))
            for member in members:
                self._finished[member].succeed()

    def _on_wire(self, timing: FastTiming, epoch: Epoch, end_ps: int) -> Generator[simpy.Event, Any, int]:
        """Loads its links until its last round's bytes have left. Returns what other traffic has cost it."""
        env, choice, operation, usage = self._env, self._profile.choice, self._operation, self._series.usage
        yield env.timeout(choice.launch_ps)
        busy_ps, catalogue = timing.loads[0, 0] * epoch.ps_per_byte, self._network.catalogue
        time_ps = max(1.0, min(end_ps - choice.tail_ps - int(env.now), timing.time_ps))
        wire_ps = time_ps - max(0, time_ps - busy_ps.max()) / max(1, timing.profiles[0].point.plan.steps)
        traffic_class = catalogue.class_of(operation)

        def shot(start_ps: int) -> Shot:
            return Shot(catalogue.exact(operation), traffic_class, catalogue.job, start_ps)

        single = catalogue.of_single(operation, usage.silence_ps)
        demand = Demand("single", busy_ps, time_ps, catalogue.job, traffic_class, single.source, None, single.variants)
        if operation.name == "send_recv" and busy_ps.max() >= BULK_PS:
            data_ps = np.where(busy_ps > _ANSWERS_SHARE * busy_ps.max(), busy_ps, 0)
            demand = replace(demand, kind="bulk", busy_ps=data_ps, source=partial(catalogue.of_transfer, operation))
        demand = replace(demand, shot=shot) if usage.exact else demand
        self._flow = Flow(self._network.sharing, np.array([max(1, int(wire_ps))]), demand)
        yield self._flow.done
        self._network.doubt_under_faults(self._flow)
        # Its kernel's copies go on meanwhile, and may outlast the wire even so.
        return max(0, round(self._flow.delay_ps - max(0, choice.floor_ps - time_ps)))
