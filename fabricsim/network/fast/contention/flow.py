"""Work that loads links, and stretches while other traffic slows it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import simpy

from fabricsim.network.fast.contention.overlaps import Shot
from fabricsim.network.fast.contention.sources import Source, Variant
from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.topology.plane import Floats, Ints

if TYPE_CHECKING:
    from fabricsim.network.fast.contention.sharing import Sharing


@dataclass(eq=False, slots=True)
class Demand:
    """What a flow asks of the fabric. Most flows meet no other, so what only a meeting needs is worked out late."""

    # Steps in a row, a single operation or burst of flows, a bulk transfer, or a load that goes on until it is stopped.
    kind: Literal["steps", "single", "bulk", "load"]
    # On each link group, its time in its first period; and its operations' time, which other traffic stretches.
    busy_ps: Floats
    time_ps: float
    job: int
    traffic_class: str
    source: Callable[[], Source]
    # What its first period gains if its operations take longer by this share. By default, all of that.
    gained_ps: Callable[[float], float] | None = None
    # Given the share of its time that an episode of its source takes from it.
    variants: Callable[[float], Iterable[Variant]] = lambda _: ()
    # For one that is worth a packet run of its own, given its start.
    shot: Callable[[int], Shot] | None = None
    # Bare flows have no tables. Their length is their time at line rate, and even alone an episode tells their pace.
    is_bare: bool = False


class Flow:
    """Periods of work in a row. Alone they end at `ends_ps` from now; once done, those are when they really did."""

    def __init__(self, sharing: "Sharing", ends_ps: Ints, demand: Demand) -> None:
        self._sharing, self._env, self.ends_ps, self.demand = sharing, sharing.env, ends_ps, demand
        self.mask, self.done, self.start_ps = LinkGroups.mask(demand.busy_ps), self._env.event(), int(self._env.now)
        self.period_ps = max(1, int(ends_ps[0]))
        # Whether it keeps its links busy without a pause.
        self.is_long = demand.kind in ("bulk", "load")
        # The time that it does in a unit of real time, and the part of what it loses that may be wrong.
        self.rate, self._doubt, self.uncertain_ps = 1.0, 0.0, 0.0
        # Each time at which its rate changed, from its start, and how much of its time alone it had then done.
        self._changes_ps, self._progress_ps = [0], [0.0]
        # And how much of its time so far may be wrong.
        self._uncertainties_ps = [0.0]
        self._timer: simpy.Event | None = None
        self._review_ps = math.inf
        self._set_timer()
        sharing.add(self)

    @cached_property
    def source(self) -> Source:
        return self.demand.source()

    @cached_property
    def shot(self) -> Shot | None:
        return self.demand.shot(self.start_ps) if self.demand.shot else None

    @cached_property
    def use(self) -> Floats:
        """Of each link group, the share that it takes in the mean."""
        return np.minimum(1, self.demand.busy_ps / max(self.period_ps, self.demand.time_ps))

    @cached_property
    def peak(self) -> Floats:
        """The same while it is on the wire."""
        return self.use if self.demand.kind == "bulk" else self.demand.busy_ps / self.demand.busy_ps.max()

    @property
    def progress_ps(self) -> float:
        return self._progress_ps[-1] + (int(self._env.now) - self.start_ps - self._changes_ps[-1]) * self.rate

    @property
    def left_ps(self) -> float:
        return max(0.0, int(self.ends_ps[-1]) - self.progress_ps)

    @property
    def delay_ps(self) -> float:
        if self.done.triggered:
            return self._changes_ps[-1] - self._progress_ps[-1]
        return int(self._env.now) - self.start_ps - self.progress_ps

    def rate_at(self, speed: float) -> float:
        """If its operations go at this share of their pace alone."""
        if speed >= 1 or speed <= 0:
            return min(1.0, max(0.0, speed))
        longer, gained_ps = 1 / speed - 1, self.demand.gained_ps
        if gained_ps is None:
            return self.period_ps / (self.period_ps + longer * self.demand.time_ps)
        # What overlap hides changes slowly with the delay and with the step, so a few evaluations will do.
        time_ps, shown, step = max(1.0, self.demand.time_ps), self._sharing.shown, round(4 * math.log2(longer))
        sizes = round(8 * math.log2(time_ps)), round(8 * math.log2(self.period_ps)), self.mask.bit_count()
        if (key := (self.demand.job, *sizes, step)) not in shown:
            shown[key] = max(0.0, gained_ps(2 ** (step / 4))) / 2 ** (step / 4) / time_ps
        return self.period_ps / (self.period_ps + longer * shown[key] * time_ps)

    def lost_share(self, speed: float) -> float:
        """The most of its time that it loses at this speed, which is if overlap hides nothing."""
        lost_ps = (1 - speed) * self.demand.time_ps
        return lost_ps / max(1.0, speed * self.period_ps + lost_ps)

    def doubtful_periods(self, share: float) -> int:
        """Once done: how many have more than this share of their time uncertain."""
        if self.uncertain_ps <= share * self.period_ps / 2:
            return 0
        uncertain_ps = np.diff(np.interp(self.ends_ps, self._changes_ps, self._uncertainties_ps), prepend=0)
        return int(np.count_nonzero(uncertain_ps > share * np.diff(self.ends_ps, prepend=0)))

    def pace(self, rate: float, doubt: float = 0.0, review_ps: float = math.inf) -> None:
        """It asks to be paced again at `review_ps`, if it has not ended by then."""
        if (rate, review_ps) != (self.rate, self._review_ps) or (doubt != self._doubt and rate < 1):
            self._mark()
            self.rate, self._doubt, self._review_ps = rate, doubt, review_ps
            self._set_timer()

    def stop(self, more: int = 0) -> None:
        """Make the period under way the last, or so many `more` after it. A load ends at once."""
        if self.done.triggered:
            return
        if self.demand.kind == "load":
            self.ends_ps = np.array([round(self.progress_ps)])
        elif (period := int(self.ends_ps.searchsorted(round(self.progress_ps))) + more) + 1 < len(self.ends_ps):
            self.ends_ps = self.ends_ps[: period + 1]
        else:
            return
        self._set_timer()

    def _mark(self) -> None:
        now_ps, progress_ps = int(self._env.now) - self.start_ps, self.progress_ps
        self.uncertain_ps += self._doubt * (now_ps - self._changes_ps[-1]) * (1 - self.rate)
        self._changes_ps.append(now_ps)
        self._progress_ps.append(progress_ps)
        self._uncertainties_ps.append(self.uncertain_ps)

    def _set_timer(self) -> None:
        """SimPy cannot cancel a timeout, so one that was replaced does nothing."""
        self._timer, now_ps = None, int(self._env.now)
        if len(self._changes_ps) == 1:
            wait_ps: float = int(self.ends_ps[-1]) - (now_ps - self.start_ps)
        else:
            wait_ps = self.left_ps / self.rate if self.rate else math.inf if self.left_ps else 0
        if self._review_ps - now_ps < wait_ps:
            self._timer = self._env.timeout(max(1, math.ceil(self._review_ps - now_ps)))
            self._timer.callbacks.append(self._review)
        elif wait_ps < (2**62 if self.demand.kind == "load" else math.inf):
            # A load has no end until it is stopped.
            self._timer = self._env.timeout(max(0, round(wait_ps)))
            self._timer.callbacks.append(self._end)

    def _review(self, timer: simpy.Event) -> None:
        if timer is self._timer:
            self.pace(self.rate, self._doubt)
            self._sharing.touch(self.mask)

    def _end(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        if len(self._changes_ps) > 1:
            self._mark()
            self._changes_ps[-1] += self._sharing.last_frame_wait_ps(self)
            real_ps = np.rint(np.interp(self.ends_ps[:-1], self._progress_ps, self._changes_ps)).astype(np.int64)
            self.ends_ps = np.append(
                np.maximum(real_ps, self.ends_ps[:-1]), max(self._changes_ps[-1], self.ends_ps[-1])
            )
        self.done.succeed()
        self._sharing.remove(self)
