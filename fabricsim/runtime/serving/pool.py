"""The pools of replicas, and the router in front of each."""

from collections.abc import Generator, Sequence
from functools import cache, lru_cache, partial
from math import ceil
from typing import get_args

import numpy as np
import simpy

from fabricsim.collectives.choice import choose
from fabricsim.compute.kernel_times import kernel_times_of
from fabricsim.compute.ops import Precision
from fabricsim.compute.routing.router import Router
from fabricsim.compute.shard import Shard
from fabricsim.compute.step_program import StepBuilder
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.runtime.serving.memory import Footprint, Tenants, trained
from fabricsim.runtime.serving.pipeline import Pipeline
from fabricsim.runtime.serving.placement import Stages
from fabricsim.runtime.serving.replica import Replica
from fabricsim.runtime.serving.requests import Outage
from fabricsim.runtime.serving.scheduler import Rank
from fabricsim.spec.serving import Pool
from fabricsim.spec.units import PS_PER_S

# Added to the sequences of a stopped replica's ranks, so that they are never the least loaded.
_STOPPED = 2**40


class ReplicaPool:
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
        shards = [*footprint.cached, *footprint.verifiers.values()]
        for shard in (each for each in shards if (name, each) not in tenants.kernel_times):
            tenants.kernel_times[name, shard] = kernel_times_of(shard, accelerator, workload)
        self.kernel_times = {shard: tenants.kernel_times[name, shard] for shard in shards}
        self._tenants, self._seed, self._router, self.warnings = tenants, seed, cache(self._make_router), list[str]()
        self.notes: list[str] = []
        self._choose = lru_cache(2**12)(partial(choose, library=workload.library, topology=tenants.scenario.topology))
        self.builder = cache(self._builder)
        trained_bytes = 2 * trained(footprint.shard, tenants.training).parameters if tenants.training else 0
        self.trained_ps = ceil(trained_bytes / accelerator.memory_bandwidth_Bps * PS_PER_S)
        self._name, self._ledger, self.samples = name, ledger, ledger.typical[name]
        # With those that have stopped and been replaced.
        self.all_replicas = [self._replica(number, stages) for number, stages in enumerate(placed)]
        self.replicas, self._running, self.restarted = list(self.all_replicas), len(placed), ledger.env.event()
        # Rank by rank, so that ties spread over the replicas.
        self._ranks = [replica.ranks[rank] for rank in range(pool.dp) for replica in self.replicas]
        self._sequences = np.zeros(len(self._ranks), np.int64)
        self._turn = -1
        self._prefixes: dict[Context, int] = {}

    def _replica(self, number: int, stages: Stages) -> Replica:
        footprint, name = self.footprint, f"{self._name} {number}"
        draft = self.builder(footprint.draft, stages[-1:]) if footprint.draft else None
        target = self.builder(footprint.shard, stages)
        pipeline = Pipeline(name, self._ledger, target, draft, self._tenants.speculation, self.trained_ps)
        return Replica(number, pipeline, footprint, self._name == "prefill", self._seed)

    def stop(self, number: int, outage: Outage) -> None:
        self.replicas[number].stop(outage)
        self._sequences[number :: len(self.replicas)] += _STOPPED
        self._running -= 1
        self._prefixes = {each: place for each, place in self._prefixes.items() if place % len(self.replicas) != number}

    def restart(self, number: int, stages: Stages) -> None:
        """With empty caches."""
        replica = self._replica(number, stages)
        replica.pipeline.follow(self.replicas[number].pipeline)
        self.replicas[number] = replica
        self.all_replicas.append(replica)
        self._ranks[number :: len(self.replicas)] = replica.ranks
        self._sequences[number :: len(self.replicas)] -= _STOPPED
        self._running += 1
        restarted, self.restarted = self.restarted, self._ledger.env.event()
        restarted.succeed()

    def available(self) -> Generator[simpy.Event, None, None]:
        """Waits until a replica runs."""
        while not self._running:
            yield self.restarted

    def _make_router(self, shard: Shard, domains: tuple[int, ...]) -> Router | None:
        model, settings = shard.model, self.workload
        if not (moe := model.experts) or not model.expert_layers:
            return None
        if not self._tenants.shares_experts(model):
            settings = settings.model_copy(update={"expert_load": None, "redundant_experts": 0})
        shape = {"experts": moe.count, "top_k": moe.top_k, "groups": moe.groups, "top_groups": moe.top_groups}
        router = Router(settings, layers=model.expert_layers, domain_of_rank=domains, seed=self._seed, **shape)
        if shard is self.footprint.shard:
            self.notes += router.notes
            self.warnings += router.warnings
        return router

    def _builder(self, shard: Shard, stages: Stages) -> StepBuilder:
        """Replicas share the experts' popularity. Their first ranks in the job number their draws."""
        topology, first = self._tenants.scenario.topology, self._tenants.gpus.index(stages[0][0])
        firsts = np.array(stages[0][:: len(stages[0]) // shard.ep])
        router = self._router(shard, tuple(np.unique(firsts // topology.domain_gpus, return_inverse=True)[1].tolist()))
        unpack_factor = self.workload.engine.unpack_factor
        factors = {each: 1.0 if topology.accelerator.flops(each) else unpack_factor for each in get_args(Precision)}
        own = router.with_stream(first) if router else None
        times, seed = self.kernel_times[shard], (self._seed, 2**32 - 2, first)
        return StepBuilder(times, self.workload, self.pool, stages, own, self._choose, factors, seed)

    def _place(self, rank: Rank) -> int:
        return rank.number * len(self.replicas) + rank.replica.number

    def count(self, rank: Rank, sequences: int) -> None:
        self._sequences[self._place(rank)] += sequences

    def route(self, context: Context, within: range | None = None) -> Rank:
        """`within` limits the choice to those replicas."""
        if within is not None:
            sequences = self._sequences.reshape(self.pool.dp, -1)[:, within.start : within.stop]
            rank, number = divmod(int(sequences.argmin()), len(within))
            return self.replicas[within[number]].ranks[rank]
        if self.workload.router == "round-robin":
            self._turn = (self._turn + 1) % len(self._ranks)
            while self._running and self._ranks[self._turn].replica.stopped:
                self._turn = (self._turn + 1) % len(self._ranks)
            return self._ranks[self._turn]
        place = int(self._sequences.argmin())
        if self.workload.router == "prefix":
            chain = context.chain()
            if known := next((each for each in reversed(chain) if each in self._prefixes), None):
                # The more of the prompt a rank has seen, the busier it may be.
                share, least = known.tokens / context.tokens, self._sequences[place]
                if self._sequences[self._prefixes[known]] <= least + share * (least + 4):
                    place = self._prefixes[known]
            self._prefixes |= dict.fromkeys(chain, place)
        return self._ranks[place]
