"""The jobs of a mix on their GPUs, and which of them can meet on a link."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from fabricsim.packet.hardware import Hardware
from fabricsim.runtime.job import Job
from fabricsim.runtime.mix.placement import Gpus, place_jobs
from fabricsim.runtime.traffic.job import TrafficJob
from fabricsim.runtime.traffic.simulation import check_count, check_ranks
from fabricsim.spec.layout import LeafSpine, SingleTier
from fabricsim.spec.mix import Mix, MixJob
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Serving
from fabricsim.spec.workload import Replay, Traffic
from fabricsim.topology.paths import link_loads
from fabricsim.topology.plane import Mask


@dataclass(frozen=True, eq=False)
class Tenant:
    spec: MixJob
    job: Job | TrafficJob
    gpus: Gpus

    def links(self, hardware: Hardware) -> Mask:
        """All that it may use, in both directions: answers and credits come back."""
        gpus = np.array(self.gpus)
        if isinstance(self.job, TrafficJob):
            src, dst = gpus[self.job.flows.src], gpus[self.job.flows.dst]
            src, dst = np.append(src, dst), np.append(dst, src)
        else:
            src, dst = np.repeat(gpus, len(gpus)), np.tile(gpus, len(gpus))
        loads = link_loads(hardware.wiring, src, dst, np.ones(len(src)))
        if getattr(self.spec.workload, "cache_network", "") == "scale-out":
            loads += link_loads(hardware.wiring, src, dst, np.ones(len(src)), scale_out=True)
        return loads > 0


def _computing_job(scenario: Scenario, seed: int) -> Job | None:
    """A kind of workload is imported only when it runs."""
    match scenario.workload:
        case Serving() as workload:
            from fabricsim.runtime.serving.simulation import ServingJob

            return ServingJob(scenario, workload, seed)
        case Replay() as workload:
            from fabricsim.runtime.replay.simulation import ReplayJob, check

            return ReplayJob(scenario, workload, seed, **check(scenario, workload))
    return None


def tenants_of(scenario: Scenario, mix: Mix, hardware: Hardware, seed: int) -> list[Tenant]:
    documents = scenario.workload_document.parts
    scenarios = [
        replace(scenario, workload=spec.workload, workload_document=document)
        for spec, document in zip(mix.jobs, documents, strict=True)
    ]
    jobs = [_computing_job(each, seed) for each in scenarios]
    needs = [
        job.needs if job else getattr(each.workload, "ranks", None) for job, each in zip(jobs, scenarios, strict=True)
    ]
    tenants = []
    for spec, own, job, gpus in zip(mix.jobs, scenarios, jobs, place_jobs(scenario, mix, needs), strict=True):
        if job:
            tenants.append(Tenant(spec, job, gpus))
            continue
        assert isinstance(spec.workload, Traffic)
        check_ranks(own, spec.workload, ranks := spec.workload.ranks or len(gpus))
        traffic = TrafficJob(own, spec.workload, hardware, seed, ranks, spec.traffic_class)
        check_count(own, traffic.rough_totals_over(gpus, 0)[1])
        tenants.append(Tenant(spec, traffic, gpus[:ranks]))
    return tenants


def groups_of(tenants: Sequence[Tenant], hardware: Hardware) -> list[list[Tenant]]:
    """Jobs of different groups share no link. Where GPUs forward, a detour round a fault may lead anywhere."""
    topology = hardware.topology
    if topology.faults and not all(isinstance(f.layout, SingleTier | LeafSpine) for f in topology.fabrics.values()):
        return [list(tenants)]
    graph, users = nx.empty_graph(len(tenants)), np.full(hardware.wiring.links, -1)
    for number, tenant in enumerate(tenants):
        links = tenant.links(hardware)
        graph.add_edges_from((number, other) for other in np.unique(users[links]).tolist() if other >= 0)
        users[links] = number
    return [[tenants[number] for number in group] for group in sorted(map(sorted, nx.connected_components(graph)))]


def with_own_arrivals(group: Sequence[Tenant], seed: int) -> list[Tenant]:
    """Under one seed, like jobs would send every request or flow in the same instant. The first of a kind keeps it."""
    found, earlier = [], Counter[str]()
    for tenant in group:
        job, workload = tenant.job, tenant.spec.workload
        if isinstance(workload, Serving) or (isinstance(workload, Traffic) and workload.load):
            if count := earlier[workload.kind]:
                job = _reseeded(job, (seed + count * 2**32) % 2**63)
            earlier[workload.kind] += 1
        found.append(replace(tenant, job=job))
    return found


def _reseeded(job: Job | TrafficJob, seed: int) -> Job | TrafficJob:
    """Traffic keeps its pattern, and so its links."""
    if not isinstance(job, TrafficJob):
        return _computing_job(job.scenario, seed) or job
    own = copy(job)
    own.seed = seed
    return own
