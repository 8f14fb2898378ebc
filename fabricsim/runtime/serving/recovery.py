"""Failure as an outcome: a replica that loses a GPU or data stops, and comes back after `restart`."""

import math
import re
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.interface import Network
from fabricsim.runtime.serving.exposure import Exposure, fatal_window_ps
from fabricsim.runtime.serving.guard import Guard
from fabricsim.runtime.serving.offload import Offloading
from fabricsim.runtime.serving.pool import ReplicaPool
from fabricsim.runtime.serving.requests import Outage
from fabricsim.runtime.serving.roster import Roster, gpus_of, restarting
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.serving import Serving
from fabricsim.spec.topology import Fault, Topology
from fabricsim.spec.units import PS_PER_S, format_time
from fabricsim.topology.plane import Ints
from fabricsim.topology.reach import Reach, Strike

# A chance this near to 0 or 1 draws no warning.
_CERTAIN = 0.005


def may_fail(workload: Serving, topology: Topology) -> bool:
    return bool(topology.faults or topology.failures) or workload.restart_ps is not None


class _Down(NamedTuple):
    fault: Fault
    links: Ints
    strike: Strike
    end_ps: float

    @property
    def is_noticed(self) -> bool:
        return self.fault.crash or self.end_ps - self.fault.at_ps > self.fault.detection_ps


class _Risk(NamedTuple):
    """A fault that would lose the data on its links, and the replicas that were running and use them."""

    down: _Down
    window_ps: int
    replicas: dict[int, tuple[int, ...]]


class Recovery:
    def __init__(self, env: simpy.Environment, network: Network, workload: Serving) -> None:
        self._env, self._hardware = env, network.hardware
        self._workload = restarting(workload) if network.hardware.topology.failures else workload
        self.guard, self._reach = Guard(env, network, self._lose_data), Reach(network.hardware.wiring)
        self._downs = [
            _Down(each, links, Strike.of(self._reach.wiring, [each]), each.at_ps + (each.duration_ps or math.inf))
            for each, links in self._hardware.faults
            if each.kind == "down"
        ]
        self.outages: list[Outage] = []
        self._risks: list[_Risk] = []
        self.restarts = self._workload.restart_ps is not None
        # When the last request ended. Outages that are under way then still get their ends, but no more start.
        self._over_ps = math.inf
        # It fires when a pool has no replica left, and none will be back.
        self.hopeless = env.event()

    def end(self, _: simpy.Event) -> None:
        self._over_ps = self._env.now

    def watch(self, pools: Sequence[ReplicaPool], gpus: Sequence[int], offloading: Offloading | None) -> None:
        """`gpus` are all that the job may compute on."""
        self._offloading, self.guard.store_ports = offloading, frozenset(offloading.ports if offloading else ())
        self._places = [(pool, number) for pool in pools for number in range(len(pool.replicas))]
        placed = [pool.replicas[number].stages for pool, number in self._places]
        self._pools, self._roster = pools, Roster(self._reach, placed, gpus, self._workload)
        self._env.process(self._follow_faults())

    def _follow_faults(self) -> Generator[simpy.Event, None, None]:
        start_ps = int(self._env.now)
        changes_ps = {time_ps for each in self._downs for time_ps in (each.fault.at_ps, each.end_ps)} - {math.inf}
        times_ps = sorted({max(start_ps, int(time_ps)) for time_ps in changes_ps})
        # All are set now, so that a replica stops for a fault before it hears of the data that the fault has cost it.
        timers = [self._env.timeout(time_ps - start_ps) for time_ps in times_ps]
        for time_ps, timer in zip(times_ps, timers, strict=True):
            if time_ps > start_ps:
                yield timer
            self._review()
            for down in self._downs if time_ps < self._over_ps else ():
                if down.fault.at_ps == time_ps and (window_ps := fatal_window_ps(self._hardware, down.fault)):
                    self._risks.append(_Risk(down, window_ps, self._users(down.strike)))

    def _users(self, strike: Strike) -> dict[int, tuple[int, ...]]:
        running = {n: gpus_of(each) for n, each in enumerate(self._roster.stages) if n not in self._roster.back_ps}
        return {
            number: gpus
            for number, gpus in running.items()
            if any(self._reach.links_used(gpus)[key[0]][list(links)].any() for key, links in strike.links.items())
        }

    def _review(self) -> None:
        now_ps, roster = int(self._env.now), self._roster
        downs = [
            each for each in self._downs if each.fault.at_ps <= min(now_ps, self._over_ps) and now_ps < each.end_ps
        ]
        due_ps = dict(roster.back_ps)
        stopped, _ = roster.review(now_ps, [(each.strike, each.end_ps) for each in downs])
        self._review_store(downs)
        for number, gpus in stopped.items():
            if crash := next((each.fault for each in downs if each.strike.gpus & gpus), None):
                self._stop(number, "gpu", crash.title, crash.title)
            else:
                cause = f"GPU {min(gpus)} (gpu{min(gpus)}) is cut off: {self._cutter(number, min(gpus), downs).title}"
                self._stop(number, "cut off", cause, cause)
        for number, back_ps in roster.back_ps.items():
            if back_ps < math.inf and back_ps != due_ps.get(number):
                self._env.timeout(int(back_ps) - now_ps).callbacks.append(self._come_back)
        if not (self.hopeless.triggered or (self.restarts and any(each.end_ps < math.inf for each in downs))):
            left = {pool for n, (pool, _) in enumerate(self._places) if roster.back_ps.get(n, 0) < math.inf}
            if len(left) < len(self._pools):
                self.hopeless.succeed()

    def _cutter(self, number: int, gpu: int, downs: list[_Down]) -> Fault:
        """The fault that took the last path from this GPU of a replica."""
        pool, place = self._places[number]
        gpus, roster = gpus_of(pool.replicas[place].stages), self._roster
        lasting = [each for each in downs if roster.lasts(each.strike, each.end_ps, self._env.now)]
        lasting.sort(key=lambda each: each.fault.at_ps)
        for count, down in enumerate(lasting, 1):
            if down.strike.links and gpu in roster.lost(gpus, self._reach.under(d.strike for d in lasting[:count])):
                return down.fault
        return lasting[-1].fault

    def _review_store(self, downs: list[_Down]) -> None:
        if self._offloading and (ports := self.guard.store_ports):
            damage = self._reach.under(each.strike for each in downs if each.is_noticed)
            joins = partial(damage.joins, scale_out=self._workload.cache_network == "scale-out")
            self._offloading.review_ports(ports & damage.crashed, joins)
            self.guard.resume(ports - damage.crashed)
            self.guard.stop(ports & damage.crashed)
            self.guard.sever(joins)

    def _lose_data(self, gpus: tuple[int, ...], reason: str) -> None:
        found = re.search(r"stalled [^:]*: ([^;\n]*)", reason)
        for number in sorted({self._roster.owner[gpu] for gpu in gpus if gpu in self._roster.owner}):
            if number not in self._roster.back_ps and self._over_ps == math.inf:
                self._roster.stop(number)
                self._stop(number, "data lost", found[1] if found else reason, reason)
        self._review()

    def _stop(self, number: int, kind: str, cause: str, details: str) -> None:
        pool, place = self._places[number]
        replica = pool.replicas[place]
        self.outages.append(Outage(replica.pipeline.name, int(self._env.now), kind, cause, details))
        pool.stop(place, self.outages[-1])
        self.guard.stop(gpus_of(replica.stages))
        if self._offloading:
            self._offloading.lose_hosts(replica.ranks)

    def _come_back(self, _: simpy.Event) -> None:
        for number in self._roster.come_back(self._env.now):
            (pool, place), stages = self._places[number], self._roster.stages[number]
            old = pool.replicas[place]
            assert old.stopped
            old.stopped.end_ps = int(self._env.now)
            old.stopped.spares = sorted(set(gpus_of(stages)) - set(gpus_of(old.stages)))
            self.guard.resume(gpus_of(stages))
            pool.restart(place, stages)

    def check(self, unserved: bool, start_ps: int, end_ps: int) -> None:
        """Raises if the requests needed replicas that will never be back."""
        for pool in sorted(self._pools, key=lambda pool: not all(each.stopped for each in pool.replicas)):
            if not (outages := [each.stopped for each in pool.replicas if each.stopped]):
                continue
            last, is_gone = max(outages, key=lambda each: each.start_ps), len(outages) == len(pool.replicas)
            if unserved or (is_gone and last.failed):
                fix = (
                    "leave GPUs idle as spares (in a mix, among the job's `gpus`)" if self.restarts else "set `restart`"
                )
                lines = [
                    f"{last.replica} stopped at {format_time(last.start_ps)} and is never back, and the requests have "
                    f"no other; {fix}, or add replicas",
                    last.details,
                    *self.warnings(self.risks(start_ps, end_ps))[:1],
                ]
                raise SimulationError("\n  ".join(lines))

    def risks(self, start_ps: int, end_ps: int) -> list[dict[str, Any]]:
        """For each fault that replicas survive only by luck: the chance that one loses data, and how many did."""
        if not (risks := [each for each in self._risks if each.replicas]):
            return []
        schedule, exposures, rows = FaultSchedule(self._hardware, self._workload.library), {}, []
        for pool in self._pools:
            up_ps = len(pool.replicas) * (end_ps - start_ps)
            for outage in (each.stopped for each in pool.all_replicas if each.stopped):
                up_ps -= max(0, min(end_ps, outage.end_ps or end_ps) - outage.start_ps)
            busy_share = min(pool.pool.pp, pool.samples.total_ps / max(1, up_ps))
            exposures[pool] = Exposure(schedule, pool.samples, busy_share)
        for down, window_ps, replicas in risks:
            chances = [
                exposures[self._places[n][0]].chance(gpus, down.links, window_ps) for n, gpus in replicas.items()
            ]
            names = {self._places[n][0].replicas[self._places[n][1]].pipeline.name for n in replicas}
            # Link retry gives up its frames only when the fault is noticed.
            until_ps = down.fault.at_ps + 2 * down.fault.detection_ps
            lost = [o for o in self.outages if o.kind == "data lost" and down.fault.at_ps <= o.start_ps <= until_ps]
            row = {"fault": down.fault.title, "at_s": down.fault.at_ps / PS_PER_S, "replicas": len(replicas)}
            rows.append(row | {"chance": float(np.mean(chances)), "lost": len(names & {o.replica for o in lost})})
        return rows

    def warnings(self, risks: list[dict[str, Any]]) -> list[str]:
        """Of the first that could have gone either way."""
        unsure = [each for each in risks if _CERTAIN < each["chance"] < 1 - _CERTAIN]
        return [
            f"surviving is a matter of chance: when {each['fault']} at {each['at_s']:.6g} s, a replica had a "
            f"{each['chance']:.0%} chance of losing data that nothing resends, and {each['lost']} of "
            f"{each['replicas']} did" + (f"; `risks` has {len(unsure) - 1} more such faults" if len(unsure) > 1 else "")
            for each in unsure[:1]
        ]
