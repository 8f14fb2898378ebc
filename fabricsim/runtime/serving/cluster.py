"""The pools of replicas, and the router in front of each."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from fabricsim.compute.shard import Shard
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.executor import Executor
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.runtime.serving.memory import Footprint, Tenants, trained
from fabricsim.runtime.serving.placement import Stages
from fabricsim.runtime.serving.replica import Replica
from fabricsim.runtime.serving.scheduler import Rank
from fabricsim.runtime.serving.steps import Kernels, Stepper
from fabricsim.spec.serving import Pool
from fabricsim.spec.units import PS_PER_S


class Fleet:
    """A pool's replicas. The router picks one of their data-parallel ranks, each of which has a cache of its own."""

    def __init__(
        self,
        name: str,
        pool: Pool,
        footprint: Footprint,
        placed: Sequence[Stages],
        tenants: Tenants,
        ledger: Ledger,
        seed: int,
    ) -> None:
        workload, accelerator = tenants.workload, tenants.scenario.topology.accelerator
        self.pool, self.footprint, self.workload = pool, footprint, workload
        shards = [footprint.shard, *([footprint.draft] if footprint.draft else []), *footprint.verifiers.values()]
        self.kernels = {shard: Kernels(shard, accelerator, workload) for shard in shards}
        trained_bytes = 2 * trained(footprint.shard, tenants.training).parameters if tenants.training else 0
        self.trained_ps = ceil(trained_bytes / accelerator.memory_bandwidth_Bps * PS_PER_S)
        self.replicas = []
        for number, stages in enumerate(placed):
            draft = self.stepper(footprint.draft, stages[-1:]) if footprint.draft else None
            target = self.stepper(footprint.shard, stages)
            executor = Executor(f"{name} {number}", ledger, target, draft, tenants.speculation, self.trained_ps)
            self.replicas.append(Replica(number, executor, footprint, name == "prefill", seed))
        # Rank by rank, so that ties spread over the replicas.
        self._ranks = [replica.ranks[lane] for lane in range(pool.dp) for replica in self.replicas]
        self._calls = np.zeros(len(self._ranks), np.int64)
        self._turn = -1
        self._prefixes: dict[Context, int] = {}

    def stepper(self, shard: Shard, stages: Stages) -> Stepper:
        return Stepper(self.kernels[shard], self.workload, self.pool, stages)

    def _place(self, rank: Rank) -> int:
        return rank.lane * len(self.replicas) + rank.replica.number

    def count(self, rank: Rank, calls: int) -> None:
        self._calls[self._place(rank)] += calls

    def route(self, context: Context, within: range | None = None) -> Rank:
        """`within` limits the choice to those replicas."""
        if within is not None:
            calls = self._calls.reshape(self.pool.dp, -1)[:, within.start : within.stop]
            lane, number = divmod(int(calls.argmin()), len(within))
            return self.replicas[within[number]].ranks[lane]
        if self.workload.router == "round-robin":
            self._turn = (self._turn + 1) % len(self._ranks)
            return self._ranks[self._turn]
        place = int(self._calls.argmin())
        if self.workload.router == "prefix":
            chain = context.chain()
            if known := next((each for each in reversed(chain) if each in self._prefixes), None):
                # The more of the prompt a rank has seen, the busier it may be.
                share, least = known.tokens / context.tokens, self._calls[place]
                if self._calls[self._prefixes[known]] <= least + share * (least + 4):
                    place = self._prefixes[known]
            self._prefixes |= dict.fromkeys(chain, place)
        return self._ranks[place]
