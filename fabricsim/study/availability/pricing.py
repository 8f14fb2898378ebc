"""What states and interruptions cost, as shares and seconds of the fault-free goodput, and whose fault that is."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from fabricsim.spec.units import PS_PER_S
from fabricsim.study.availability.capacity import Capacity
from fabricsim.study.availability.incidents import FAR_SPARES, Cause
from fabricsim.study.availability.period import Condition, Interruption, Period, State
from fabricsim.study.availability.pod import Pod, Slowing

# The states with replicas out that make up this share of the replica time lost get episodes. The rest lie between them.
_SIMULATED_SHARE = 0.99
# Several failed parts at one place get an episode if they last this share of the time that one does.
_NOTABLE_SHARE = 0.05

Losses = dict[Cause, float]


def _shared(loss: float, weights: Mapping[Cause, float]) -> Losses:
    total = sum(weights.values())
    return {cause: loss * weight / total for cause, weight in weights.items()} if total else {}


class Pricing:
    def __init__(self, pod: Pod, capacity: Capacity, durations_ps: Mapping[State, float]) -> None:
        """`durations_ps` are over all seeds, and decide what is worth an episode."""
        self._pod, self._capacity, self._whole = pod, capacity, capacity.replicas
        self._names = ("decode", "prefill") if len(self._whole) > 1 else ("replica",)
        lost_ps, self._slowed_ps = defaultdict[tuple[int, ...], float](float), defaultdict[Slowing, float](float)
        for state, time_ps in durations_ps.items():
            running = self.running(state)
            lost_ps[running] += time_ps * (1 - self._share(running))
            for condition, count in state:
                for slowing, _ in condition.slowed:
                    self._slowed_ps[slowing] += count * time_ps
        self._simulated, left_ps = {self._whole}, _SIMULATED_SHARE * sum(lost_ps.values())
        for running in sorted(lost_ps, key=lambda each: -lost_ps[each]):
            if left_ps > 0:
                self._simulated.add(running)
            left_ps -= lost_ps[running]
        self._known = sorted({(0.0, 0.0), *((self._share(each), self._goodput(each, 1.0)) for each in self._simulated)})
        self.slowdown, self.of_state = functools.cache(self._slowdown), functools.cache(self._of_state)
        self._delaying_s = functools.cache(capacity.base.delaying_s)
        self._failing_s, self._queueing_s = (
            functools.cache(capacity.base.failing_s),
            functools.cache(capacity.base.queueing_s),
        )

    def running(self, state: State) -> tuple[int, ...]:
        out = Counter[int]()
        for condition, count in state:
            out[condition.pool] += count if condition.out else 0
        return tuple(whole - out[pool] for pool, whole in enumerate(self._whole))

    def _share(self, running: tuple[float, ...]) -> float:
        return min(count / whole for count, whole in zip(running, self._whole, strict=True))

    def _goodput(self, running: tuple[float, ...], slowdown: float) -> float:
        return min(1.0, self._capacity.tokens_per_s(running, slowdown) / self._capacity.fault_free_tokens_per_s)

    def _slowdown(self, slowing: Slowing) -> float:
        one = slowing._replace(parts=1)
        if slowing != one and self._slowed_ps[slowing] < _NOTABLE_SHARE * self._slowed_ps[one]:
            return 1 + slowing.parts * (self.slowdown(one) - 1)
        return self._pod.degradation.slowdown(self._pod.examples[slowing])

    def _delays(self, condition: Condition) -> Losses:
        """How much longer its steps take for each cause, as a share."""
        found = defaultdict[Cause, float](float, {condition.waiting: np.inf} if condition.waiting else {})
        for slowing, cause in condition.slowed:
            found[cause] += self.slowdown(slowing) - 1
        return found

    def _of_state(self, state: State) -> Losses:
        running, out, slow = self.running(state), defaultdict[Cause, float](float), defaultdict[Cause, float](float)
        decoding, prefilling = Counter({1.0: running[0]}), list(map(float, running[1:]))
        for condition, count in state:
            share = count / self._whole[condition.pool]
            if condition.out:
                out[condition.out] += share
                continue
            delays = self._delays(condition)
            slowdown = 1 + sum(delays.values())
            for cause, delay in delays.items():
                slow[cause] += share * (1 - 1 / (1 + delay))
            if condition.pool:
                prefilling[0] -= count * (1 - 1 / slowdown)
            else:
                decoding.update({1.0: -count})
                decoding.update({slowdown: count})
        if running in self._simulated:
            level, around = self._goodput(running, 1.0), running
        else:
            level, around = float(np.interp(self._share(running), *np.array(self._known).T)), self._whole
        if not (level and slow):
            return _shared(1 - level, out)
        pools = (around[0], *(each * around[1] / running[1] for each in prefilling))
        kept = sum(count * self._goodput(pools, slowdown) for slowdown, count in decoding.items() if count)
        losses = _shared(level * max(0.0, 1 - kept / running[0] / self._goodput(around, 1.0)), slow)
        return losses | {cause: loss + losses.get(cause, 0.0) for cause, loss in _shared(1 - level, out).items()}

    def _of_outage_s(self, outage: Interruption) -> float:
        """What it costs beyond its own length: the requests that were under way, and those that it makes late."""
        pool, blackout_s = self._names[self._pod.pool_of[outage.replica]], float(f"{outage.blackout_ps / PS_PER_S:.2g}")
        if not outage.stops:
            lost_s = self._delaying_s(pool, float(f"{(outage.end_ps - outage.start_ps) / PS_PER_S:.2g}"), False)
        elif self._pod.workload.retries:
            lost_s = self._delaying_s(pool, blackout_s, True)
        else:
            lost_s = self._failing_s(pool) + self._queueing_s(blackout_s)
        # A replica that is stopped again before its requests have got that far loses no more than it has done.
        return min(lost_s, outage.ran_ps / PS_PER_S) / outage.running

    def of_interruptions_s(self, period: Period) -> Losses:
        found = defaultdict[Cause, float](float, {FAR_SPARES: period.planned_ps / PS_PER_S})
        for outage in period.outages:
            found[outage.cause] += self._of_outage_s(outage)
        for (pool, cause, length_ps, running), count in period.pauses.items():
            length_s = length_ps / PS_PER_S
            found[cause] += count * (length_s + self._delaying_s(self._names[pool], length_s, False)) / running
        return found
