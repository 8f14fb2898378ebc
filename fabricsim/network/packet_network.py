"""The `packet` fidelity: all operations meet in the queues of one packet core."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import simpy

from fabricsim.collectives.choice import choose
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.network.cost import OPERATION_HOPS, CostEstimator
from fabricsim.network.interface import OnLoss, Series, Timing, Usage
from fabricsim.network.lowering import lower
from fabricsim.network.packet_losses import PacketLosses
from fabricsim.packet.core.state import NEVER
from fabricsim.packet.counters import link_table, totals
from fabricsim.packet.engine import Engine, Flight
from fabricsim.packet.graph import MessageGraph
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.spec.library import Library
from fabricsim.topology.plane import Floats, Ints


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
        self.flight = network.submit(lower(plan, operation.gpus), operation.traffic_class)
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


class PacketNetwork:
    def __init__(
        self, env: simpy.Environment, hardware: Hardware, library: Library, seed: int, budget_hops: float | None = None
    ) -> None:
        """With a budget it stands in for `fast`, and raises OverBudget once that is spent."""
        self.env, self.library, self.fidelity = env, library, "packet" if budget_hops is None else "fast"
        self.engine, self._estimator, self._left_hops = Engine(hardware, seed), CostEstimator(hardware), budget_hops
        self._waiting: dict[int, tuple[PacketCall, simpy.Event]] = {}
        self.hardware, self.losses = hardware, PacketLosses(env, self.engine)
        self._has_work = env.event()
        # Each operation's `Choice.limit`, once.
        self.limits: dict[str, None] = {}
        env.process(self._keep_pace())

    @property
    def frame_errors(self) -> float:
        return float(self.engine.memory["stats"]["lost_frames"].sum())

    def timing(self, series: Series) -> None:
        return None

    def occupy(self, timings: Sequence[Timing], ends_ps: Ints, exposed_ps: Floats) -> None:
        return None

    def sections(self) -> dict[str, Any]:
        return {} if self._left_hops is None else {"fast": {"method": "packets", "uncertain_share": 0.0}}

    def open(self, operation: Operation, usage: Usage) -> PacketCall:
        # The core may have been left behind while nothing was in flight; faults since then apply first.
        while not self._waiting:
            self.engine.advance(int(self.env.now))
            if self.engine.now_ps >= self.env.now:
                break
        return PacketCall(self, operation)

    def submit(self, lowered: tuple[MessageGraph, Ints, Ints], traffic_class: str) -> Flight:
        if self._left_hops is not None:
            self._left_hops -= OPERATION_HOPS + self._estimator.hops(lowered[0])
            if self._left_hops < 0:
                raise OverBudget
        return self.engine.submit(*lowered, traffic_class)

    def arrive(self, call: PacketCall, member: int) -> simpy.Event:
        finished = self.env.event()
        self._waiting[int(call.flight.exits[member])] = (call, finished)
        self.engine.signal(int(call.flight.entries[member]), int(self.env.now))
        if not self._has_work.triggered:
            self._has_work.succeed()
        return finished

    def cancel(self, flight: Flight) -> None:
        self.losses.cancel(flight)
        for gate in flight.exits.tolist():
            self._waiting.pop(gate, None)

    def _keep_pace(self) -> Generator[simpy.Event, None, None]:
        """Advance the core to SimPy's next event or its own next completion, whichever comes first."""
        env = self.env
        while True:
            yield self._has_work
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
            self._has_work = env.event()

    def finish(self, time_ps: int, busy_ps: int | Ints) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        engine = self.engine
        if self._waiting and len(engine.unfinished_messages()):
            raise engine.stall()
        engine.settle()
        tables = {"links": link_table(engine.hardware, engine.memory, time_ps)}
        return totals(engine.memory), tables, [*engine.faults.warnings, *filter(None, self.limits)]
