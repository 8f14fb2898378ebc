"""Which replicas a failure stops, which GPUs they restart on, and when. It keeps no clock of its own.

Left out: the healthy GPUs of a replica that waits for a repair are lent to no other.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from fabricsim.runtime.serving.placement import Stages
from fabricsim.spec.serving import Serving
from fabricsim.spec.strategy import nested
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.reach import Damage, Reach, Strike

# Assumed: to notice, load the weights from a local disk and capture graphs.
USUAL_RESTART_PS = 90 * PS_PER_S

# Each strike that is in force, with its end.
InForce = Sequence[tuple[Strike, float]]


def restarting(workload: Serving) -> Serving:
    """With the usual `restart` if it gives none, for where failures keep coming."""
    return workload.model_copy(update={"restart_ps": USUAL_RESTART_PS}) if workload.restart_ps is None else workload


def gpus_of(stages: Stages) -> tuple[int, ...]:
    return sum(stages, ())


def _sends_between_replicas(workload: Serving) -> tuple[bool, bool]:
    """Whether they do on the network that their domains choose, and on the scale-out one whatever their domains."""
    strategies, pool = [strategy for _, strategy in nested(workload.strategy)], workload.parallel
    moves = pool.replicas * pool.dp > 1 and any(each.context == "move" for each in strategies)
    caches, teams = bool(workload.prefill) or moves, any(getattr(each, "replicas", 1) > 1 for each in strategies)
    return (teams, caches) if workload.cache_network == "scale-out" else (teams or caches, False)


class Roster:
    """Replicas are numbered through all pools. Times are in picoseconds."""

    def __init__(self, reach: Reach, placed: Sequence[Stages], gpus: Sequence[int], workload: Serving) -> None:
        topology = reach.wiring.topology
        self.stages, self.restart_ps = list(placed), math.inf if workload.restart_ps is None else workload.restart_ps
        self._reach, self._domain_gpus = reach, topology.domain_gpus
        self._linked, self._linked_by_scale_out = _sends_between_replicas(workload)
        self.owner = {gpu: number for number, stages in enumerate(placed) for gpu in gpus_of(stages)}
        self._idle = {gpu for gpu in gpus if gpu not in self.owner} if workload.spares else set()
        # For each replica that is out, when it will be back: never, while it lacks a GPU.
        self.back_ps: dict[int, float] = {}
        self._tried: frozenset[int] | None = None

    def lost(self, gpus: tuple[int, ...], damage: Damage) -> set[int]:
        """Those of a replica's GPUs that it cannot use."""
        found = set(damage.crashed.intersection(gpus))
        if not damage.suspects.isdisjoint(gpus):
            found |= damage.cut_off({*self.owner, *gpus} if self._linked else gpus).intersection(gpus)
            if self._linked_by_scale_out:
                found |= damage.cut_off({*self.owner, *gpus}, scale_out=True).intersection(gpus)
        return found

    def hit(self, damage: Damage) -> dict[int, set[int]]:
        """The replicas that cannot run, with the GPUs that they lack."""
        numbers = sorted({self.owner[gpu] for gpu in damage.crashed | damage.suspects if gpu in self.owner})
        return {number: gpus for number in numbers if (gpus := self.lost(gpus_of(self.stages[number]), damage))}

    def stop(self, number: int) -> None:
        """Call `review` next."""
        self.back_ps[number], self._tried = math.inf, None

    def lasts(self, strike: Strike, end_ps: float, now_ps: float) -> bool:
        """Whether it is not worth waiting for."""
        return bool(strike.gpus) or end_ps > now_ps + self.restart_ps or end_ps == math.inf

    def review(self, now_ps: float, in_force: InForce) -> tuple[dict[int, set[int]], Damage]:
        """Returns the replicas that stop now, with the GPUs that they have lost; and the state of the fabric.

        One that is cut off waits if its links will be back before a restart would be over.
        """
        lasting = damage = self._reach.under(strike for strike, _ in in_force)
        if not damage.suspects and damage.crashed == self._tried:
            return {}, damage
        if damage.suspects:
            lasting = self._reach.under(each for each, end_ps in in_force if self.lasts(each, end_ps, now_ps))
        hit = self.hit(lasting)
        stopped = {number: gpus for number, gpus in hit.items() if number not in self.back_ps}
        self.back_ps |= dict.fromkeys(hit, math.inf)
        for number, back_ps in self.back_ps.items() if self.restart_ps < math.inf else ():
            if back_ps == math.inf and self._rehouse(number, damage):
                self.back_ps[number] = now_ps + self.restart_ps
        self._tried = None if damage.suspects else damage.crashed
        return stopped, damage

    def come_back(self, now_ps: float) -> list[int]:
        """The replicas whose restart is over."""
        numbers = [number for number, back_ps in self.back_ps.items() if back_ps <= now_ps]
        for number in numbers:
            del self.back_ps[number]
        return numbers

    def _rehouse(self, number: int, damage: Damage) -> bool:
        """Whether the replica has all its GPUs, once spares have taken the place of those that it has lost."""
        gpus = gpus_of(self.stages[number])
        if not (lost := self.lost(gpus, damage)):
            return True
        swaps = self._spares_for(gpus, lost, damage)
        return swaps is not None and self._swap(number, swaps, damage)

    def regroup(self, number: int, first: tuple[int, ...], damage: Damage) -> bool:
        """Whether idle GPUs under the switches of its `first` ones take the place of all that it has elsewhere."""
        switches = self._reach.first_hops
        home = set(switches[list(first)].tolist())
        near = sorted(gpu for gpu in self._idle - damage.crashed - damage.suspects if switches[gpu] in home)
        far = [gpu for gpu in gpus_of(self.stages[number]) if switches[gpu] not in home]
        swaps = dict(zip(far, near, strict=False))
        in_place = all(old // self._domain_gpus == new // self._domain_gpus for old, new in swaps.items())
        return len(near) >= len(far) > 0 and in_place and self._swap(number, swaps, damage)

    def _swap(self, number: int, swaps: dict[int, int], damage: Damage) -> bool:
        stages = tuple(tuple(swaps.get(gpu, gpu) for gpu in stage) for stage in self.stages[number])
        if self.lost(gpus_of(stages), damage):
            return False
        self.stages[number] = stages
        self._idle = self._idle - set(swaps.values()) | swaps.keys()
        for old, new in swaps.items():
            self.owner[new] = self.owner.pop(old)
        return True

    def _spares_for(self, gpus: tuple[int, ...], lost: set[int], damage: Damage) -> dict[int, int] | None:
        """From the same switches, or else domain. If that has too few, all the replica's GPUs there move to another."""
        spares, own = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        switches = self._reach.first_hops
        near_by = {switches[gpu] for gpu in gpus if gpu not in lost} if self._idle else set()
        order = {
            gpu: (gpu in damage.suspects, switches[gpu] not in near_by, gpu) for gpu in self._idle - damage.crashed
        }
        for gpu in sorted(order, key=order.__getitem__):
            spares[gpu // self._domain_gpus].append(gpu)
        for gpu in gpus if spares else ():
            own[gpu // self._domain_gpus].append(gpu)
        swaps: dict[int, int] = {}
        for domain in sorted({gpu // self._domain_gpus for gpu in lost}):
            leaving, near = sorted(gpu for gpu in lost if gpu // self._domain_gpus == domain), spares.pop(domain, [])
            if len(near) < len(leaving) or not damage.suspects.isdisjoint(near[: len(leaving)]):
                roomy = [each for each, free in spares.items() if each not in own and len(free) >= len(own[domain])]
                if roomy:
                    leaving, near = own[domain], spares.pop(roomy[0])
            if len(near) < len(leaving):
                return None
            swaps |= zip(leaving, near, strict=False)
        return swaps
