"""One run of an operation at the fast fidelity: its time alone, stretched by the flows that it meets."""

import math
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.faults import Epoch
from fabricsim.network.fast.sharing import Flow, Queueing
from fabricsim.network.fast.timing import FastTiming
from fabricsim.network.fast.transients import report_loss
from fabricsim.network.interface import OnLoss, Series
from fabricsim.spec.errors import SimulationError
from fabricsim.topology.plane import Ints

if TYPE_CHECKING:
    from fabricsim.network.fast.network import FastNetwork

# Up to this many rounds take the wire one by one. More are bursts, spread evenly over the operation's time.
_SEPARATE_ROUNDS = 4
_ROOTED = ("broadcast", "reduce", "gather", "scatter")

_Process = Generator[simpy.Event, Any, None]


class FastCall:
    """It starts when all that send have arrived."""

    def __init__(self, network: "FastNetwork", operation: Operation, series: Series) -> None:
        self._network, self._env, self._operation, self._series = network, network.env, operation, series
        self._fault_free = network.fault_free_timing(series)
        self._profile, members = self._fault_free.profiles[0], np.arange(len(operation.gpus))
        self.algorithm, self.library_ps = self._profile.choice.algorithm, int(self._fault_free.library_ps.max())
        plan = self._profile.point.plan
        self._sends, self._receives = (np.isin(members, each).tolist() for each in (plan.senders, plan.receivers))
        self._arrivals_ps: dict[int, int] = {}
        self._awaited = sum(self._sends)
        self._finished = [self._env.event() for _ in members]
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
        flows: list[Flow] = []
        wire = self._env.process(self._on_wire(timing, epoch, int(finish_ps.max()), flows))
        for member in np.argsort(finish_ps, kind="stable").tolist():
            due_ps = int(finish_ps[member])
            if due_ps > self._env.now:
                yield self._env.timeout(due_ps - int(self._env.now))
            if any(flow.delay_ps for flow in flows):
                yield wire
                yield self._env.timeout(max(0, due_ps + round(sum(f.delay_ps for f in flows)) - int(self._env.now)))
            self._finished[member].succeed()

    def _on_wire(self, timing: FastTiming, epoch: Epoch, end_ps: int, flows: list[Flow]) -> _Process:
        """Loads its links for as long as its bytes take, round by round."""
        env, choice, point, operation = self._env, self._profile.choice, timing.profiles[0].point, self._operation
        yield env.timeout(choice.launch_ps)
        rounds, chunks = max(1, point.plan.steps), point.plan.chunks
        busy_ps = timing.loads[:, 0] * epoch.ps_per_byte
        time_ps = max(1, min(end_ps - choice.tail_ps - int(env.now), round(timing.profiles[0].time_ps.max())))
        wire_ps = most_ps = min(time_ps, float(busy_ps.max()))
        stages, duty = rounds if rounds <= _SEPARATE_ROUNDS and chunks == 1 else 1, 1.0
        if rounds > _SEPARATE_ROUNDS:
            wire_ps = time_ps - (time_ps - most_ps) / rounds
            # Halfway between bursts at line rate and an even stream: packets take turns, and members drift apart.
            duty = math.sqrt(most_ps / max(1.0, wire_ps))
        to_everyone = point.fan == len(operation.gpus) - 1 > 1
        queue = (operation.gpus, operation.traffic_class, to_everyone or (point.fan, len(point.plan.senders)))
        pulled = choice.protocol.direction == "pull"
        inline = stages == rounds and chunks == 1 and choice.protocol.signal == "inline" and not pulled
        burst_ps = max(1.0, most_ps / (rounds if chunks == 1 else chunks))
        queueing = Queueing(
            operation.traffic_class, point.fan, queue, burst_ps, inline, duty, frozenset(operation.gpus), pulled
        )
        ends_ps: Ints = np.array([int(wire_ps / stages)])
        for stage in range(stages):
            if stage:
                yield env.timeout(int((time_ps - wire_ps) / stages))
            flows.append(Flow(self._network.sharing, ends_ps, busy_ps, np.array([duty]), np.array([duty]), queueing))
            yield flows[-1].done
