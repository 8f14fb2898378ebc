"""Short fault-free runs of a workload on fewer replicas or under more load, and the goodput that each sustains."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import simpy

from fabricsim.network.interface import Network
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Result
from fabricsim.runtime.job import run_job
from fabricsim.runtime.serving.simulation import ServingJob, ServingRun
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Serving, Targets
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats, Mask

# In a closed loop each user asks this often: twice to settle, and twice to be measured.
_WAVES = 4
_FEWEST_REQUESTS, _MOST_REQUESTS = 32, 1024


def users_of(workload: Serving, arrivals_s: float) -> int | None:
    """None for an open loop. Requests that all come at once stand for that many users."""
    return workload.requests.concurrency or (None if arrivals_s else workload.requests.count)


class _KeptJob(ServingJob):
    started: ServingRun

    def start(self, env: simpy.Environment, network: Network, gpus: tuple[int, ...]) -> ServingRun:
        self.started = super().start(env, network, gpus)
        return self.started


class Episode:
    """The settled part of one run."""

    def __init__(self, result: Result, run: ServingRun, targets: Targets, users: int | None) -> None:
        self.warnings, self._targets, self._is_closed = result.warnings, targets, users is not None
        self.samples = [pool.samples for pool in run.pools]
        self.busy_shares = [
            each.samples.total_ps / len(each.replicas) / (result.time_s * PS_PER_S) for each in run.pools
        ]
        table = result.tables["requests"]
        arrival_s, latency_s = table["arrival_s"], np.nan_to_num(table["latency_s"])
        first = len(arrival_s) // 4 if users is None else 2 * users - 1
        start_s, end_s = arrival_s[min(first, len(arrival_s) - 1)], arrival_s[-1]
        if end_s <= start_s:
            # Too few requests to settle.
            rates_per_s = np.full(len(arrival_s), 1 / result.time_s)
        elif users is None:
            # An overloaded pool takes longer to serve them than they took to come.
            finish_s = np.sort(arrival_s + latency_s)
            served_s = finish_s[-1] - finish_s[first] if result.sections["serving"]["overloaded"] else 0
            rates_per_s = (np.arange(len(arrival_s)) > first) / max(end_s - start_s, served_s)
        else:
            inside_s = np.clip(np.minimum(end_s, arrival_s + latency_s) - np.maximum(start_s, arrival_s), 0, None)
            rates_per_s = inside_s / np.maximum(latency_s, 1e-30) / (end_s - start_s)
        kept = (rates_per_s > 0) & (table["status"] == "completed")
        self._tokens = table["output_tokens"][kept]
        # What each request adds to the tokens a second.
        self._tokens_per_s = self._tokens * rates_per_s[kept]
        self._times_s = {
            name: np.nan_to_num(table[f"{name}_s"][kept]) for name in ("ttft", "tpot", "latency", "itl_max")
        }
        self.goodput = functools.cache(self._goodput)

    def _meets(self, times_s: dict[str, Floats]) -> Mask:
        met = np.ones(len(self._tokens), dtype=bool)
        for name, target_ps in self._targets:
            if target_ps is not None:
                met &= times_s["itl_max" if name == "itl_ps" else name.removesuffix("_ps")] <= target_ps / PS_PER_S
        return met

    def _goodput(self, slowdown: float) -> float:
        """Tokens a second of the requests that would meet their targets if they took this many times as long."""
        return float(self._tokens_per_s @ self._meets({name: slowdown * each for name, each in self._times_s.items()}))

    def _spans_s(self, pool: str) -> tuple[Floats, Floats]:
        """How long each request is with this pool before its first token, and after."""
        before_s, after_s = self._times_s["ttft"], self._times_s["latency"] - self._times_s["ttft"]
        return before_s * (pool != "decode"), after_s * (pool != "prefill")

    def _in_seconds(self, lost_s: Floats) -> float:
        return float((self._tokens_per_s * self._meets(self._times_s)) @ lost_s) / self.goodput(1.0)

    def failing_s(self, pool: str) -> float:
        """The seconds of goodput that go if all the requests on a pool fail.

        A user asks again and has lost only the time so far. An open loop loses the whole request.
        """
        (before_s, after_s), ttft_s, latency_s = self._spans_s(pool), self._times_s["ttft"], self._times_s["latency"]
        if not self._is_closed:
            return self._in_seconds(before_s + after_s)
        return self._in_seconds((before_s * ttft_s + after_s * (ttft_s + latency_s)) / (2 * latency_s))

    def _misses(self, delay_s: Floats | float, has_begun: bool) -> Mask:
        times_s = self._times_s | {"latency": self._times_s["latency"] + delay_s}
        if has_begun:
            times_s["tpot"] = times_s["tpot"] + delay_s / np.maximum(1, self._tokens - 1)
            times_s["itl_max"] = np.maximum(times_s["itl_max"], delay_s)
        else:
            times_s["ttft"] = times_s["ttft"] + delay_s
        return ~self._meets(times_s)

    def delaying_s(self, pool: str, delay_s: float, prefills_again: bool) -> float:
        """The same if they are only held up, and so miss their targets. The delay itself is not counted."""
        (before_s, after_s), again_s = self._spans_s(pool), self._times_s["ttft"] * prefills_again
        missed_s = before_s * self._misses(delay_s + again_s, False) + after_s * self._misses(delay_s + again_s, True)
        return self._in_seconds(missed_s + self._is_closed * again_s * (before_s + after_s) / self._times_s["latency"])

    def queueing_s(self, delay_s: float) -> float:
        """The same for the next request of each user, which waits this long for a replica."""
        return self._is_closed * self._in_seconds(self._times_s["latency"] * self._misses(delay_s, False))


class Episodes:
    def __init__(self, scenario: Scenario, workload: Serving, hardware: Hardware, options: RunOptions) -> None:
        """`scenario` and `hardware` have no faults."""
        self._scenario, self._workload, self._hardware, self._options = scenario, workload, hardware, options
        self.job = ServingJob(scenario, workload, options.seed)
        self._count = len(requests := self.job.load.requests)
        counted = workload.model_copy(update={"requests": workload.requests.model_copy(update={"count": self._count})})
        self.users = users_of(counted, max(each.arrival_ps for each in requests) or bool(workload.requests.rate))
        self.run = functools.cache(self._run)

    def _run(self, replicas: tuple[int, ...], load: float) -> Episode:
        """On this many replicas of each pool, under this share of the whole load."""
        workload, changes = self._workload, dict[str, Any](warmup=0)
        users = None if self.users is None else round(self.users * load)
        count = max(_WAVES * (users or 0), min(max(_FEWEST_REQUESTS, round(self._count * load)), _MOST_REQUESTS))
        changes["count"] = min(count, self._count) if workload.requests.file else count
        changes |= {"concurrency": users} if users else {"rate_scale": workload.requests.rate_scale * load}
        pools = zip(self.job.layouts.items(), replicas, strict=True)
        keys: dict[str, Any] = {key: pool.model_copy(update={"replicas": count}) for (key, pool), count in pools}
        keys |= {"requests": workload.requests.model_copy(update=changes), "timeline_ranks": None}
        workload = workload.model_copy(update=keys)
        job = _KeptJob(replace(self._scenario, workload=workload), workload, self._options.seed)
        result = run_job(job, self._hardware, self._options)
        return Episode(result, job.started, workload.targets, users)
