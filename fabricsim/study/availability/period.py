"""One seed's period, failure by failure: which replicas are out, held up or slowed, and for how long."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fabricsim.runtime.serving.roster import Roster, gpus_of
from fabricsim.study.availability.incidents import FAR_SPARES, Cause, Damaged, Incident
from fabricsim.study.availability.pod import Pod, Slowing, users_of


class Condition(NamedTuple):
    """Of a replica. It is out, or waits for a link; or it runs, slowed by these."""

    pool: int
    out: Cause | None = None
    waiting: Cause | None = None
    slowed: frozenset[tuple[Slowing, Cause]] = frozenset()


# How many replicas are in each condition but a healthy one.
State = frozenset[tuple[Condition, int]]


@dataclass
class Interruption:
    """A replica's outage; or its wait for a link, or for routes to leave one."""

    replica: int
    cause: Cause
    start_ps: float
    # How many of its pool ran just before.
    running: int
    # How long it had run.
    ran_ps: float
    stops: bool
    end_ps: float = math.inf
    # Until a replica of its pool ran again, if it left none.
    blackout_ps: float = 0.0


@dataclass
class Period:
    # The state from each of these times on.
    times_ps: list[float] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    outages: list[Interruption] = field(default_factory=list)
    # By pool, cause, length and the replicas that ran: pauses while routes leave a dead link.
    pauses: Counter[tuple[int, Cause, float, int]] = field(default_factory=Counter)
    # Planned restarts, each over the replicas that ran.
    planned_ps: float = 0.0
    events: Counter[Cause] = field(default_factory=Counter)
    # The events that stopped a replica or cut one off, and the GPUs of the replicas that events slowed.
    disruptive: Counter[Cause] = field(default_factory=Counter)
    slowed_gpus: Counter[Cause] = field(default_factory=Counter)
    # Each chance that a replica ran of losing data.
    chances: dict[Cause, list[float]] = field(default_factory=lambda: defaultdict(list))


class _Walk:
    def __init__(self, pod: Pod, seed: int) -> None:
        self._pod, self._random, self.period = pod, np.random.default_rng([seed, 2**32 - 4]), Period()
        self._roster = Roster(pod.reach, pod.placed, pod.gpus, pod.workload)
        self._used, self._gpus = [each.copy() for each in pod.used], list(pod.first_gpus)
        self._in_force: dict[int, Incident] = {}
        # For each replica, the incidents on its routes.
        self._on_routes: list[dict[int, Damaged]] = [{} for _ in pod.placed]
        self._conditions = [Condition(pool) for pool in pod.pool_of]
        self._counts, self._running = Counter[Condition](), Counter(pod.pool_of)
        self._since_ps = [-math.inf] * len(pod.placed)
        self._spreads: dict[int, Slowing | None] = {}
        self._out: dict[int, Interruption] = {}
        self._waiting: dict[int, Interruption] = {}
        # By pool: the outages that have left it no replica.
        self._blacked_out: dict[int, list[Interruption]] = {}

    def run(self, incidents: list[Incident], over_ps: int) -> Period:
        ends: list[tuple[float, int]] = []
        number, now_ps, back_ps = 0, 0.0, self._roster.back_ps
        while now_ps < over_ps:
            self.period.times_ps.append(now_ps)
            self.period.states.append(frozenset(self._counts.items()))
            start_ps = incidents[number].start_ps if number < len(incidents) else math.inf
            end_ps, restart_ps = ends[0][0] if ends else math.inf, min(back_ps.values(), default=math.inf)
            if (now_ps := min(start_ps, end_ps, restart_ps)) >= over_ps:
                break
            if now_ps == restart_ps:
                self._come_back(now_ps)
            elif now_ps == end_ps:
                self._end(heapq.heappop(ends)[1], now_ps)
            else:
                heapq.heappush(ends, (incidents[number].end_ps, number))
                self._start(number, incidents[number])
                number += 1
        for each in (*self._out.values(), *self._waiting.values()):
            each.end_ps = over_ps
        return self.period

    def _set(self, replica: int, condition: Condition) -> None:
        before, self._conditions[replica] = self._conditions[replica], condition
        for each, change in ((before, -1), (condition, 1)):
            if each.out or each.waiting or each.slowed:
                self._counts[each] += change
                if not self._counts[each]:
                    del self._counts[each]

    def _update(self, replica: int) -> None:
        """Of one that is not out."""
        pool, places = self._pod.pool_of[replica], defaultdict[tuple[Hashable, int | None], list[Damaged]](list)
        if replica in self._waiting:
            self._set(replica, Condition(pool, waiting=self._waiting[replica].cause))
            return
        for part in self._on_routes[replica].values():
            places[part.kind, part.place].append(part)
        worst = {kind: parts for (kind, _), parts in sorted(places.items(), key=lambda item: len(item[1]))}
        slowed = [(spread, FAR_SPARES)] if (spread := self._spreads.get(replica)) else []
        for kind, parts in worst.items():
            for count in {1, len(parts)}:
                if (slowing := Slowing(kind, pool, count)) not in self._pod.examples:
                    self._pod.examples[slowing] = self._pod.example(replica, self._gpus[replica], parts[:count])
            slowed.append((Slowing(kind, pool, len(parts)), parts[0].cause))
        self._set(replica, Condition(pool, slowed=frozenset(slowed)))

    def _start(self, number: int, incident: Incident) -> None:
        part, period, now_ps = incident.part, self.period, incident.start_ps
        running, outages = self._running.copy(), len(period.outages)
        self._in_force[number] = incident
        period.events[part.cause] += 1
        for replica in self._out.keys() & {self._roster.owner.get(gpu, -1) for gpu in part.strike.gpus}:
            self._set(replica, Condition(self._pod.pool_of[replica], out=part.cause))
        self._review(now_ps, part.cause, running)
        users = [each for each in users_of(self._used, part) if each not in self._out]
        sending = [each for each in users if each not in self._waiting or self._waiting[each].start_ps == now_ps]
        lost = self._lose_data(incident, sending, running)
        for replica in users:
            if replica in lost:
                self._roster.stop(replica)
                self._stop(replica, part.cause, now_ps, running)
            else:
                self._on_routes[replica][number] = part
                self._update(replica)
                period.slowed_gpus[part.cause] += 0 if replica in self._waiting else len(self._gpus[replica])
        if lost:
            self._review(now_ps, part.cause, running)
        period.disruptive[part.cause] += len(period.outages) > outages

    def _lose_data(self, incident: Incident, users: list[int], running: Counter[int]) -> set[int]:
        """The replicas that do. The others pause until routes have left the dead links."""
        pod, part, lost = self._pod, incident.part, set[int]()
        if not users or not part.strike.is_down or part.strike.gpus:
            return lost
        window_ps, blind_ps = pod.windows_ps(part, incident.end_ps - incident.start_ps)
        for replica in users:
            pool = pod.pool_of[replica]
            if window_ps:
                chance = pod.chance(replica, self._gpus[replica], part, window_ps)
                self.period.chances[part.cause].append(chance)
                if self._random.random() < chance:
                    lost.add(replica)
            if replica not in lost and replica not in self._waiting:
                self.period.pauses[pool, part.cause, float(f"{blind_ps:.2g}"), running[pool]] += 1
        return lost

    def _end(self, number: int, now_ps: float) -> None:
        part = self._in_force.pop(number).part
        for replica in users_of(self._used, part):
            if self._on_routes[replica].pop(number, None):
                self._update(replica)
        self._review(now_ps, part.cause, self._running)
        if part.strike.gpus:
            self._regroup()

    def _review(self, now_ps: float, cause: Cause, running: Counter[int]) -> None:
        stopped, damage = self._roster.review(
            now_ps, [(each.part.strike, each.end_ps) for each in self._in_force.values()]
        )
        for replica in stopped:
            self._stop(replica, cause, now_ps, running)
        cut_off = self._roster.hit(damage).keys() - self._out.keys() if damage.suspects else set()
        for replica in sorted(cut_off ^ self._waiting.keys()):
            if replica in cut_off:
                self._waiting[replica] = Interruption(
                    replica, cause, now_ps, running[self._pod.pool_of[replica]], now_ps - self._since_ps[replica], False
                )
                self.period.outages.append(self._waiting[replica])
            else:
                self._waiting.pop(replica).end_ps = now_ps
            self._update(replica)

    def _stop(self, replica: int, cause: Cause, now_ps: float, running: Counter[int]) -> None:
        pool = self._pod.pool_of[replica]
        if waited := self._waiting.pop(replica, None):
            waited.end_ps = now_ps
        self._out[replica] = Interruption(replica, cause, now_ps, running[pool], now_ps - self._since_ps[replica], True)
        self.period.outages.append(self._out[replica])
        self._on_routes[replica].clear()
        self._set(replica, Condition(pool, out=cause))
        self._running[pool] -= 1
        if not self._running[pool]:
            at_once = [each for each in self._out.values() if each.start_ps == now_ps]
            self._blacked_out[pool] = [each for each in at_once if self._pod.pool_of[each.replica] == pool]

    def _come_back(self, now_ps: float) -> None:
        cause = None
        for replica in self._roster.come_back(now_ps):
            pool, outage = self._pod.pool_of[replica], self._out.pop(replica)
            outage.end_ps, cause = now_ps, outage.cause
            self._running[pool] += 1
            self._since_ps[replica] = now_ps
            for each in self._blacked_out.pop(pool, ()):
                each.blackout_ps = now_ps - each.start_ps
            self._settle(replica)
        assert cause
        self._review(now_ps, cause, self._running)

    def _settle(self, replica: int) -> None:
        """It starts on the GPUs that the roster has for it."""
        if (gpus := gpus_of(self._roster.stages[replica])) != self._gpus[replica]:
            self._gpus[replica], self._spreads[replica] = gpus, self._pod.spread(replica, gpus)
            for used, own in zip(self._used, self._pod.reach.links_used(gpus), strict=True):
                used[replica] = own
        self._on_routes[replica] = {
            number: each.part
            for number, each in self._in_force.items()
            if any(self._used[network][replica, links].any() for network, links in each.part.links.items())
        }
        self._update(replica)

    def _regroup(self) -> None:
        """Repaired GPUs take over from far spares. That is planned, so it costs a restart and no request."""
        damage = self._pod.reach.under(each.part.strike for each in self._in_force.values())
        for replica in [number for number, spread in self._spreads.items() if spread and number not in self._out]:
            if self._roster.regroup(replica, self._pod.first_gpus[replica], damage):
                self.period.planned_ps += self._roster.restart_ps / self._running[self._pod.pool_of[replica]]
                self._settle(replica)


def walk(pod: Pod, incidents: list[Incident], over_ps: int, seed: int) -> Period:
    return _Walk(pod, seed).run(incidents, over_ps)
