"""The `packet` fidelity: all operations meet in the queues of one packet core."""

import math
from collections.abc import Generator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import simpy

from fabricsim.collectives.choice import choose
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.network import packet_flows
from fabricsim.network.cost import OPERATION_HOPS, CostEstimator
from fabricsim.network.flows import FlowSet, Load
from fabricsim.network.interface import LengthWith, OnLoss, Series, Timing, Usage, class_of
from fabricsim.network.lowering import lower
from fabricsim.network.packet_flows import PacketFlows
from fabricsim.network.packet_losses import PacketLosses
from fabricsim.packet.core.state import NEVER
from fabricsim.packet.counters import link_table, totals
from fabricsim.packet.engine import Engine, Flight
from fabricsim.packet.graph import MessageGraph
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.spec.library import Library
from fabricsim.topology.plane import Ints


class OverBudget(Exception):
    """The run needs more packet hops than it was given."""


class PacketCall:
    def __init__(self, network: "PacketNetwork", operation: Operation) -> None:
        topology = network.engine.hardware.topology
        choice = choose(operation, network.library, topology)
        plan = make_plan(operation, network.library, topology, choice)
        network.limits[choice.limit] = None
        self.algorithm, self.library_ps = plan.algorithm, plan.library_ps
        self.network, self.unfinished, self._gpus = network, plan.members, operation.gpus
        self.flight = network.submit(lower(plan, operation.gpus), class_of(operation, network.job_class, topology))
        self._last_delays_ps = plan.phases[-1].delay_ps + plan.tail_ps if plan.floor_ps else None

    def arrive(self, member: int) -> simpy.Event:
        return self.network.arrive(self, member)

    def watch(self, on_loss: OnLoss) -> None:
        self.network.losses.watch(self.flight, self._gpus, on_loss)

    def cancel(self) -> None:
        self.network.cancel(self.flight)

    def close(self) -> None:
        """Copies that outlasted the wire are the library's time."""
        engine = self.network.engine
        if self._last_delays_ps is not None:
            landed_ps = int(engine.messages(self.flight)["finish_ps"].max())
            self.library_ps += max(0, engine.now_ps - self._last_delays_ps - landed_ps)
        engine.release(self.flight)
        self.network.losses.forget(self.flight)


@dataclass
class _Pace:
    """What changes as the jobs on one core run."""

    has_work: simpy.Event
    left_hops: float | None


class PacketNetwork:
    def __init__(
        self, env: simpy.Environment, hardware: Hardware, library: Library, seed: int, budget_hops: float | None = None
    ) -> None:
        """With a budget it stands in for `fast`, and raises OverBudget once that is spent."""
        self.env, self.library, self.fidelity = env, library, "packet" if budget_hops is None else "fast"
        self.engine, self._estimator = Engine(hardware, seed), CostEstimator(hardware)
        self._waiting: dict[int, tuple[PacketCall | PacketFlows, simpy.Event]] = {}
        self._pace = _Pace(env.event(), budget_hops)
        self.job_class: str | None = None
        self._job = self.payload_bytes = 0
        self.hardware, self.losses = hardware, PacketLosses(env, self.engine)
        # Each operation's `Choice.limit`, once.
        self.limits: dict[str, None] = {}
        env.process(self._keep_pace())

    @property
    def frame_errors(self) -> float:
        return float(self.engine.memory["stats"]["lost_frames"].sum())

    def timing(self, series: Series) -> None:
        return None

    def occupy(self, timings: Sequence[Timing], ends_ps: Ints, length_with: LengthWith) -> None:
        return None

    def sections(self) -> dict[str, Any]:
        return {} if self._pace.left_hops is None else {"fast": {"method": "packets", "uncertain_share": 0.0}}

    def for_job(self, library: Library, traffic_class: str | None, job: int) -> "PacketNetwork":
        own = copy(self)
        own.library, own.job_class, own._job, own.payload_bytes = library, traffic_class, job, 0
        return own

    def send(self, flows: FlowSet) -> simpy.Event:
        return self.env.process(packet_flows.send(self, flows))

    def offer(self, load: Load, duration_ps: float, until: simpy.Event) -> simpy.Event:
        return self.env.process(packet_flows.offer(self, load, duration_ps, until))

    def open(self, operation: Operation, usage: Usage) -> PacketCall:
        return PacketCall(self, operation)

    def _catch_up(self) -> None:
        # The core may have been left behind while nothing was in flight; faults since then apply first.
        while not self._waiting:
            self.engine.advance(int(self.env.now))
            if self.engine.now_ps >= self.env.now:
                break

    def submit(self, lowered: tuple[MessageGraph, Ints, Ints], traffic_class: str) -> Flight:
        if self._pace.left_hops is not None:
            self._pace.left_hops -= OPERATION_HOPS + self._estimator.hops(lowered[0])
            if self._pace.left_hops < 0:
                raise OverBudget
        self._catch_up()
        flight = self.engine.submit(*lowered, traffic_class, self._job)
        messages = self.engine.messages(flight)
        self.payload_bytes += int(messages["size_bytes"][messages["src"] >= 0].sum())
        return flight

    def arrive(self, call: PacketCall | PacketFlows, member: int) -> simpy.Event:
        finished = self.env.event()
        self._waiting[int(call.flight.exits[member])] = (call, finished)
        self.engine.signal(int(call.flight.entries[member]), int(self.env.now))
        if not self._pace.has_work.triggered:
            self._pace.has_work.succeed()
        return finished

    def cancel(self, flight: Flight) -> None:
        self.losses.cancel(flight)
        for gate in flight.exits.tolist():
            self._waiting.pop(gate, None)

    def _keep_pace(self) -> Generator[simpy.Event, None, None]:
        """Advance the core to SimPy's next event or its own next completion, whichever comes first."""
        env = self.env
        while True:
            yield self._pace.has_work
            while self._waiting:
                next_ps = env.peek()
                opened = self.engine.advance(NEVER if next_ps == math.inf else int(next_ps))
                if not opened and env.peek() == math.inf:
                    return
                yield env.timeout(self.engine.now_ps - env.now)
                for gate in filter(self._waiting.__contains__, opened):
                    call, finished = self._waiting.pop(gate)
                    finished.succeed()
                    call.unfinished -= 1
                    if not call.unfinished:
                        call.close()
            self._pace.has_work = env.event()

    def finish(self, time_ps: int, busy_ps: int | Ints) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        engine = self.engine
        if self._waiting and len(engine.unfinished_messages()):
            raise engine.stall()
        engine.settle()
        return self.counted(time_ps)

    def counted(self, time_ps: int) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        """So far, whatever is still in flight."""
        engine = self.engine
        tables = {"links": link_table(engine.hardware, engine.memory, time_ps)}
        return totals(engine.memory), tables, [*engine.faults.warnings, *filter(None, self.limits)]
