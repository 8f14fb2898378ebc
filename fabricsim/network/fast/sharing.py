"""Operations that are on the same links at the same time share them, weighted max-min fairly."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.topology.plane import Floats, Ints, Mask

# A flow that takes less of a link group, as with its acknowledgements, is in nobody's way there.
BUSY_SHARE = 0.5

Doubt = Callable[[float, Floats], None]


class Queueing(NamedTuple):
    """How a flow takes its turns on a link."""

    traffic_class: str
    # Links take their connections in turn, so a flow's weight in its class is how many it has on a link.
    connections: int
    # Flows with the same queue send over the same connections, a burst of one after a burst of the other.
    queue: object = None
    burst_ps: float = 1.0
    # With all its data in one burst and no flag to follow, it is done before later flows of its queue begin.
    goes_first: bool = False
    # The share of its busiest link that it takes while it is on the wire.
    intensity: float = 1.0
    gpus: frozenset[int] = frozenset()
    # Its loads start with flags, which wait behind the stores that came before on the same connections.
    pulled: bool = False

    def holds_up(self, later: "Queueing") -> bool:
        return self.goes_first or (later.pulled and not self.pulled)

    def may_wait_behind(self, other: "Queueing") -> bool:
        """Two GPUs have one connection for each class, whichever of their groups a message is for."""
        return (
            self.traffic_class == other.traffic_class and self.queue != other.queue and len(self.gpus & other.gpus) > 1
        )


class Flow:
    """Periods of work in a row, which load links and stretch while they share them.

    Alone they end at `ends_ps` from now. `busy_ps` has a row for each, or one for all: its time on each link group. A
    period is on the wire for the share `duty` of its time, in bursts that are not followed one by one, and the share
    `exposed` of it stretches when those are slowed. A flow that has to share ends with the period under way.
    """

    def __init__(
        self, sharing: "Sharing", ends_ps: Ints, busy_ps: Floats, duty: Floats, exposed: Floats, queueing: Queueing
    ) -> None:
        self._sharing, self._env, self.ends_ps, self.queueing = sharing, sharing.env, ends_ps, queueing
        self._busy_ps, self._duty, self._exposed = busy_ps, duty, exposed
        self.mask, self.done = LinkGroups.mask(busy_ps[0]), self._env.event()
        # The share of its pace alone that it gets on the wire, and the time that it has lost.
        self.speed, self._delay_ps = 1.0, 0.0
        self._start_ps = self._since_ps = int(self._env.now)
        self._timer: simpy.Event | None = None
        self._set_timer()
        sharing.add(self)

    @property
    def _period(self) -> int:
        return min(int(self.ends_ps.searchsorted(int(self._env.now) - self._start_ps)), len(self.ends_ps) - 1)

    @property
    def duty(self) -> float:
        return float(self._duty[self._period])

    @property
    def _rate(self) -> float:
        if self.speed in (0, 1):
            return self.speed
        return 1 / (1 + float(self._exposed[self._period]) * (1 / self.speed - 1))

    @property
    def delay_ps(self) -> float:
        return self._delay_ps + (self._env.now - self._since_ps) * (1 - self._rate)

    @property
    def left_ps(self) -> float:
        return int(self.ends_ps[-1]) - (int(self._env.now) - self._start_ps) + self.delay_ps

    def load(self) -> Floats:
        """The share of each link group that it takes while it is on the wire at full speed."""
        busy_ps = self._busy_ps[min(self._period, len(self._busy_ps) - 1)]
        return np.asarray(busy_ps * (self.queueing.intensity / max(1.0, busy_ps.max())))

    def pace(self, speed: float) -> None:
        self._delay_ps, self._since_ps, self.speed = self.delay_ps, int(self._env.now), speed
        self._set_timer()

    def stop(self) -> None:
        if not self.done.triggered and self._period + 1 < len(self.ends_ps):
            self.ends_ps = self.ends_ps[: self._period + 1]
            self._set_timer()

    def _set_timer(self) -> None:
        """SimPy cannot cancel a timeout, so one that was replaced does nothing."""
        self._timer = None
        if rate := self._rate:
            self._timer = self._env.timeout(max(0, round(self.left_ps / rate)))
            self._timer.callbacks.append(self._ring)

    def _ring(self, timer: simpy.Event) -> None:
        if timer is self._timer:
            self._delay_ps, self._since_ps, self.speed = self.delay_ps, int(self._env.now), 1.0
            self.ends_ps = np.append(self.ends_ps[:-1], int(self._env.now) - self._start_ps)
            self._sharing.remove(self)
            self.done.succeed()


def max_min(loads: Floats, rises: Floats, active: Mask) -> Floats:
    """Speeds of at most 1. Each is a common level times its `rises`, until one of its links is full."""
    speeds, rising, uses = np.zeros(len(loads)), active.copy(), loads > 0
    while rising.any():
        link_levels = np.maximum(0, 1 - speeds @ loads) / np.maximum((rises * rising) @ loads, 1e-200)
        levels = np.minimum(1 / rises, np.where(uses, link_levels, np.inf).min(axis=1))
        # A link is a bottleneck once none of its flows is held lower by another.
        lowest = np.where(uses & rising[:, None], levels[:, None], np.inf).min(axis=0)
        full = (uses & (link_levels <= lowest * (1 + 1e-9))).any(axis=1)
        settled = rising & (full | (levels == 1 / rises))
        speeds[settled] = (levels * rises)[settled]
        rising &= ~settled
    return np.where(speeds > 1 - 1e-9, 1.0, speeds)


class Sharing:
    def __init__(
        self,
        env: simpy.Environment,
        link_groups: int,
        class_weights: dict[str, float],
        doubt: Doubt,
        delay_share: float,
    ) -> None:
        """`doubt` is told of each flow's load and uncertain time: this share of its delay, and its possible waits."""
        self.env, self._class_weights, self._doubt, self._delay_share = env, class_weights, doubt, delay_share
        # For each, whether a later flow may have had to wait behind it.
        self._flows: dict[Flow, bool] = {}
        # When each link group was last left by a flow.
        self.left_at_ps = np.zeros(link_groups, np.int64)

    def add(self, flow: Flow) -> None:
        if flow.mask:
            for other, counted in self._flows.items():
                if not counted and other.mask & flow.mask and flow.queueing.may_wait_behind(other.queueing):
                    self._flows[other] = True
                    self._doubt(min(other.queueing.burst_ps, other.left_ps), flow.load())
            self._flows[flow] = False
            self._share(flow.mask)

    def remove(self, flow: Flow) -> None:
        if flow.mask:
            del self._flows[flow]
            self.left_at_ps[flow.load() > BUSY_SHARE] = self.env.now
            self._share(flow.mask)
        if flow.delay_ps:
            self._doubt(self._delay_share * flow.delay_ps, flow.load())

    def _share(self, mask: int) -> None:
        """Pace again every flow that these link groups reach, directly or through other flows."""
        while True:
            flows, reached = [flow for flow in self._flows if flow.mask & mask], mask
            for flow in flows:
                mask |= flow.mask
            if mask == reached:
                break
        speeds = self._speeds(flows).tolist() if len(flows) > 1 else [1.0] * len(flows)
        for flow, speed in zip(flows, speeds, strict=True):
            if speed != flow.speed:
                flow.pace(speed)

    def _speeds(self, flows: list[Flow]) -> Floats:
        heads: dict[object, Flow] = {}
        firsts = [heads.setdefault(flow.queueing.queue or flow, flow) for flow in flows]
        active = np.array(
            [
                first is flow or not first.queueing.holds_up(flow.queueing)
                for first, flow in zip(firsts, flows, strict=True)
            ]
        )
        loads = np.array([flow.load() for flow in flows])
        contended = active @ loads > 1 + 1e-9
        if not contended.any():
            return active.astype(np.float64)
        for flow in flows:
            flow.stop()
        # Weights are shares of a flow's busiest link.
        rises = self._weights(flows, firsts) / np.maximum(loads.max(axis=1), 1e-12)
        loads, duties = loads[:, contended], np.array([flow.duty for flow in flows])
        crowded, steady = max_min(loads, rises, active), duties >= 1
        if steady.all():
            return crowded
        # A flow meets the bursts of its neighbours only while they last, which is longer when they are slowed.
        uses = (loads > 0) * 1.0
        neighbours = (uses @ uses.T > 0) & ~np.eye(len(flows), dtype=bool)
        meets = np.minimum(1, neighbours @ np.where(steady, 0, duties / (duties + (1 - duties) * crowded + 1e-200)))
        quiet = max_min(loads, rises, active & steady)
        for place in np.flatnonzero(~steady):
            if not (neighbours[place] & steady).any():
                quiet[place] = 1.0
            elif meets[place]:
                quiet[place] = max_min(loads, rises, active & (steady | (np.arange(len(flows)) == place)))[place]
            else:
                quiet[place] = crowded[place]
        return np.asarray(quiet + meets * (crowded - quiet))

    def _weights(self, flows: list[Flow], firsts: list[Flow]) -> Floats:
        """A class's weight is split among its queues by connections, and a queue's among its flows by bursts."""
        default = next(iter(self._class_weights))
        classes = [
            name if name in self._class_weights else default for name in (f.queueing.traffic_class for f in flows)
        ]
        bursts_ps = [flow.queueing.burst_ps for flow in flows]
        connections: Counter[str] = Counter()
        queued_ps = dict.fromkeys(firsts, 0.0)
        for flow, first, name, burst_ps in zip(flows, firsts, classes, bursts_ps, strict=True):
            connections[name] += flow.queueing.connections * (flow is first)
            queued_ps[first] += burst_ps * (flow is first or not first.queueing.holds_up(flow.queueing))
        return np.array(
            [
                self._class_weights[name] * first.queueing.connections / connections[name] * burst_ps / queued_ps[first]
                for first, name, burst_ps in zip(firsts, classes, bursts_ps, strict=True)
            ]
        )
