"""The network as replicas that may stop see it: lost data is reported, and a stopped replica's operations are void.

A void operation ends at once, so that whatever waited for it runs on and frees what it holds. Its events give VOID.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.interface import Call, FatalDraw, LengthWith, Network, Occupancy, OnLoss, Series, Timing, Usage
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.topology.plane import Ints

VOID = "void"
# Whether some GPUs have paths to some others.
Joins = Callable[[Sequence[int], Sequence[int]], bool]


class _GuardedCall:
    def __init__(self, guard: "Guard", gpus: tuple[int, ...], call: Call | None) -> None:
        self._guard, self.gpus, self._call, self._unfinished = guard, gpus, call, len(gpus)
        self._waiting: dict[simpy.Event, simpy.Event] = {}

    @property
    def algorithm(self) -> str:
        return self._call.algorithm if self._call else ""

    @property
    def library_ps(self) -> int:
        return self._call.library_ps if self._call else 0

    def arrive(self, member: int) -> simpy.Event:
        if self._call is None:
            return self._guard.env.timeout(0, VOID)
        inner = self._call.arrive(member)
        inner.callbacks.append(self._finish)
        finished = self._waiting[inner] = self._guard.env.event()
        return finished

    def _finish(self, inner: simpy.Event) -> None:
        if self._call:
            self._waiting.pop(inner).succeed()
            self._unfinished -= 1
            if not self._unfinished:
                del self._guard.calls[self]

    def watch(self, on_loss: OnLoss) -> None:
        """The guard already does."""

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()
            self._call = None
            del self._guard.calls[self]
            for finished in self._waiting.values():
                finished.succeed(VOID)


class Guard:
    def __init__(self, env: simpy.Environment, network: Network, on_loss: OnLoss) -> None:
        self.env, self._network, self._on_loss = env, network, on_loss
        self.fidelity, self.hardware = network.fidelity, network.hardware
        self.calls: dict[_GuardedCall, None] = {}
        self._stopped: set[int] = set()
        # A copy to or from these that loses data is void, and stops no replica.
        self.store_ports = frozenset[int]()
        self._joins: Joins = lambda senders, receivers: True
        # Of the Program that is being timed: the draws in which it would lose data, with the GPUs and the time.
        self._fatal: list[tuple[FatalDraw, tuple[int, ...], float]] = []

    def stop(self, gpus: Iterable[int]) -> None:
        self._stopped.update(gpus)
        for call in [each for each in self.calls if not self._stopped.isdisjoint(each.gpus)]:
            call.cancel()

    def resume(self, gpus: Iterable[int]) -> None:
        self._stopped.difference_update(gpus)

    def sever(self, joins: Joins) -> None:
        """Copies to or from the store that have no path are void, now and until the next call."""
        self._joins = joins
        for call in [each for each in self.calls if self._is_severed(each.gpus)]:
            call.cancel()

    def _is_severed(self, gpus: tuple[int, ...]) -> bool:
        half = len(gpus) // 2
        return not (self.store_ports.isdisjoint(gpus) or self._joins(gpus[:half], gpus[half:]))

    def _lose(self, gpus: tuple[int, ...], reason: str) -> None:
        if not self.store_ports.isdisjoint(gpus):
            for call in [each for each in self.calls if each.gpus == gpus]:
                call.cancel()
        elif self._stopped.isdisjoint(gpus):
            self._on_loss(gpus, reason)

    def open(self, operation: Operation, usage: Usage) -> Call:
        if not self._stopped.isdisjoint(operation.gpus) or self._is_severed(operation.gpus):
            return _GuardedCall(self, operation.gpus, None)
        call = self._network.open(operation, usage)
        call.watch(self._lose)
        self.calls[guarded := _GuardedCall(self, operation.gpus, call)] = None
        return guarded

    def timing(self, series: Series) -> Timing | None:
        gpus = series.operations[0].gpus
        if gpus[0] in self._stopped:
            return None
        try:
            return self._network.timing(series)
        except FatalDraw as fatal:
            self._fatal.append((fatal, gpus, self.env.now))
            return fatal.timing

    def occupy(self, timings: Sequence[Timing], ends_ps: Ints, length_with: LengthWith) -> Occupancy | None:
        own = [each for each in self._fatal if each[2] == self.env.now and each[0].timing in timings]
        self._fatal.clear()
        if not own:
            return self._network.occupy(timings, ends_ps, length_with)
        fatal, gpus, _ = min(own, key=lambda each: each[0].draw)
        if not fatal.draw:
            self._lose(gpus, str(fatal))
            return None
        return self._network.occupy(timings, ends_ps[: fatal.draw], length_with)

    @property
    def frame_errors(self) -> float:
        return self._network.frame_errors

    def finish(self, time_ps: int, busy_ps: int | Ints) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        return self._network.finish(time_ps, busy_ps)

    def sections(self) -> dict[str, Any]:
        return self._network.sections()
