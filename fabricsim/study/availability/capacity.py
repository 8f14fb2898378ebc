"""The goodput of a pod that has lost some replicas, or whose replicas are slowed, from a few episodes.

Replicas that share no requests are alike, so a few of them under their part of the load stand for all. One that is
slowed runs as before on a slower clock. An open loop sheds the load that it cannot serve within its targets.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fabricsim.spec.strategy import nested
from fabricsim.study.availability.episodes import Episode, Episodes

# With more replicas than this, episodes lie on a ladder of loads. Closer ones would differ by little more than noise.
_EXACT_REPLICAS = 8
_LADDER = (*(2 ** (step / 4) for step in range(4)), *(2 ** (step / 2) for step in range(2, 40)))
# An episode takes more replicas until it has this many users, or in an open loop this many GPUs.
_USERS, _GPUS = 32, 32
_SHED_STEP, _SATURATED = 2**0.25, 0.98


class _Knot(NamedTuple):
    """An episode, and the factor from its goodput to the pod's."""

    replicas: tuple[int, ...]
    load: float
    scale: float


def _around(knots: Sequence[float], at: float) -> list[tuple[float, float]]:
    """The knots on each side, with their weights. They rise."""
    place = bisect.bisect_left(knots, at * (1 - 1e-12))
    if place in (0, len(knots)) or math.isclose(knots[place], at):
        return [(knots[min(place, len(knots) - 1)], 1.0)]
    low, high = knots[place - 1 : place + 1]
    return [(low, (high - at) / (high - low)), (high, (at - low) / (high - low))]


class Capacity:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes, self._users, workload = episodes, episodes.users, episodes.job.workload
        self.replicas = tuple(pool.replicas for pool in episodes.job.layouts.values())
        # Replicas that train together stand or fall together.
        self._team = max([1, *(getattr(each, "replicas", 1) for _, each in nested(workload.strategy))])
        wanted = (
            _GPUS / workload.parallel.replica_gpus if self._users is None else _USERS * self.replicas[0] / self._users
        )
        teams = math.ceil(min(wanted, _EXACT_REPLICAS) / self._team)
        self._few = min(self.replicas[0], teams * self._team)
        self._best = functools.cache(self._shedding)
        self.base = episodes.run(*max(self._knots(self.replicas), key=lambda pair: pair[1])[0][:2])
        self.fault_free_tokens_per_s = self.tokens_per_s(self.replicas, 1.0)

    def _knots(self, replicas: Sequence[float]) -> list[tuple[_Knot, float]]:
        if len(replicas) > 1:
            return self._disaggregated(replicas)
        return self._open_loop(replicas[0]) if self._users is None else self._closed_loop(replicas[0], self._users)

    def _open_loop(self, count: float) -> list[tuple[_Knot, float]]:
        whole, found = self.replicas[0], []
        counts = [whole / step for step in _LADDER]
        if whole <= _EXACT_REPLICAS:
            counts = [*range(1, whole + 1), *(1 / step for step in _LADDER[1:])]
        for each, weight in _around(sorted(counts), count):
            size = min(self._few, math.ceil(each / self._team) * self._team)
            found.append((_Knot((size,), size / each, each / size), weight))
        return found

    def _closed_loop(self, count: float, users: int) -> list[tuple[_Knot, float]]:
        """An episode has a whole number of users, and stands for as many replicas as give the pod that load."""
        whole, few = self.replicas[0], self._few
        product = users * few
        wanted = [product / count]
        if whole > _EXACT_REPLICAS:
            wanted = [product / whole, *(round(product / whole * step) for step in _LADDER[1:])]
        loads = {max(1, rounded(each)) for each in wanted for rounded in (math.floor, math.ceil)}
        found = _around(sorted(product / each for each in loads), count)
        return [(_Knot((few,), round(product / each) / users, each / few), weight) for each, weight in found]

    def _disaggregated(self, replicas: Sequence[float]) -> list[tuple[_Knot, float]]:
        """Both pools shrink by one factor, as far as each keeps several replicas."""
        common = math.gcd(self.replicas[0] // self._team, self.replicas[1], self._users or 0)
        factor = max(
            each
            for each in range(1, common + 1)
            if common % each == 0 and (each == 1 or min(self.replicas) >= 4 * each)
        )
        sides = []
        for whole, count, team in zip(self.replicas, replicas, (self._team, 1), strict=True):
            teams = whole // factor // team
            counts = range(teams + 1) if teams <= _EXACT_REPLICAS else {round(teams / step) for step in _LADDER}
            sides.append(_around(sorted(team * each for each in counts), count / factor))
        return [
            (_Knot((int(decode), int(prefill)), 1 / factor, factor), first * second)
            for (decode, first), (prefill, second) in itertools.product(*sides)
            if decode and prefill
        ]

    def _shedding(self, knot: _Knot) -> list[Episode]:
        """Its episode, and in an open loop that cannot serve all of its load, those with less until one can."""
        found, load = [self._episodes.run(knot.replicas, knot.load)], knot.load
        if self._users is None and found[0] is not self.base:
            usual_per_load = self.fault_free_tokens_per_s * _SATURATED
            base_load = min(count / whole for count, whole in zip(knot.replicas, self.replicas, strict=True))
            while found[-1].goodput(1.0) < usual_per_load * load and load > base_load:
                load /= _SHED_STEP
                found.append(self._episodes.run(knot.replicas, load))
        return found

    def tokens_per_s(self, replicas: Sequence[float], slowdown: float) -> float:
        """With this many replicas in each pool, if those that decode take `slowdown` times as long."""
        if not all(replicas) or slowdown == math.inf:
            return 0.0
        # In an open loop, slower replicas under the same load are like fewer on a slower clock.
        is_open = self._users is None
        knots = self._knots([replicas[0] / slowdown, *replicas[1:]] if is_open else replicas)
        total = sum(
            weight * knot.scale * max(each.goodput(slowdown) for each in self._best(knot)) for knot, weight in knots
        )
        return total if is_open else total / slowdown
