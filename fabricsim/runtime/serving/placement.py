"""Which GPUs each replica gets."""

from collections.abc import Sequence
from math import inf

from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Pool, Serving
from fabricsim.spec.strategy import nested
from fabricsim.spec.units import ceil_div

# A replica's GPUs, by pipeline stage. Each `tp` in a row are one data-parallel rank.
Stages = tuple[tuple[int, ...], ...]


def _place(pools: Sequence[Pool], domains: Sequence[int]) -> list[list[Stages]]:
    """Places among GPUs that lie in these domains.

    A replica, a stage or a tensor-parallel group moves to the next domain if it then spans fewer of them.
    """
    cursor = 0

    def span(first: int, size: int) -> float:
        return len(set(domains[first : first + size])) if first + size <= len(domains) else inf

    def align(size: int) -> None:
        nonlocal cursor
        if span(cursor, size) > 1:
            later = next((at for at in range(cursor, len(domains)) if domains[at] != domains[cursor]), cursor)
            if span(later, size) < span(cursor, size):
                cursor = later

    def stage(pool: Pool) -> tuple[int, ...]:
        nonlocal cursor
        align(pool.stage_gpus)
        gpus: list[int] = []
        for _ in range(pool.dp):
            align(pool.tp)
            gpus += range(cursor, cursor + pool.tp)
            cursor += pool.tp
        return tuple(gpus)

    def replica(pool: Pool) -> Stages:
        align(pool.replica_gpus)
        return tuple(stage(pool) for _ in range(pool.pp))

    return [[replica(pool) for _ in range(pool.replicas)] for pool in pools]


def place(
    scenario: Scenario, workload: Serving, pools: Sequence[Pool], gpus: Sequence[int]
) -> tuple[list[list[Stages]], list[str]]:
    """The replicas of each pool on some of `gpus`, and warnings. The workload's own numbers are places in `gpus`."""
    topology, needed, error = scenario.topology, sum(pool.gpus for pool in pools), scenario.workload_document.error
    if needed > len(gpus):
        sizes = " + ".join(f"{pool.replicas} x {pool.replica_gpus}" for pool in pools)
        problem = f"needs {needed} GPUs ({sizes}), but {topology.name} has {len(gpus)}"
        raise error("parallel", f"{problem}; shrink it, or set gpus={needed}")
    if absent := [gpu for gpu in workload.stragglers.gpus if gpu >= len(gpus)]:
        raise error("stragglers.gpus", f"no GPU {absent[0]}; use 0 to {len(gpus) - 1}")
    domain, warnings = topology.domain_gpus, []
    domains = [gpu // domain for gpu in gpus]
    placed = _place(pools, domains)
    if placed[-1][-1][-1][-1] >= len(gpus):
        placed = _place(pools, [0] * len(gpus))
    if _straddles(pools, placed, domains, domain):
        warnings.append(f"some replicas straddle scale-up domains of {domain}, as there are no GPUs to spare")
    if any(pool.tp > domain for pool in pools):
        warnings.append(f"tensor parallelism crosses the scale-out network, as a scale-up domain has {domain} GPUs")
    used = {gpu for replicas in placed for stages in replicas for stage in stages for gpu in stage}
    if spare := [gpu for gpu in workload.stragglers.gpus if gpu not in used]:
        warnings.append(f"stragglers.gpus: no replica runs on GPU {spare[0]}, so it slows nothing")
    if idle := [gpu for gpu in workload.timeline_ranks or () if gpu not in used]:
        raise error("timeline_ranks", f"no replica runs on GPU {idle[0]}; choose one in use")
    on_fabric = [[tuple(tuple(gpus[at] for at in stage) for stage in stages) for stages in each] for each in placed]
    return on_fabric, warnings


def _straddles(pools: Sequence[Pool], placed: list[list[Stages]], domains: Sequence[int], domain: int) -> bool:
    """Whether a tensor-parallel group or a stage spans more domains than its size calls for, or a replica that fits."""
    groups: list[Sequence[int]] = []
    for pool, replicas in zip(pools, placed, strict=True):
        for stages in replicas:
            groups += [stage[at : at + pool.tp] for stage in stages for at in range(0, len(stage), pool.tp)]
            groups += stages if domain % pool.tp == 0 else []
            groups += [sum(stages, ())] if pool.replica_gpus <= domain else []
    return any(len({domains[at] for at in group}) > ceil_div(len(group), domain) for group in groups)


def split_store(
    scenario: Scenario, workload: Serving, ranks: int, gpus: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The GPUs that may compute, and those whose places a store takes."""
    ports = workload.store_ports
    if ports and ranks + ports > len(gpus):
        problem = (
            f"a store takes {ports} places on the fabric beside the {ranks} GPUs, and there are {len(gpus)} in all"
        )
        raise scenario.workload_document.error("offload", f"{problem}; set gpus={ranks + ports}, or fewer `ports`")
    return gpus[: len(gpus) - ports], gpus[len(gpus) - ports :]


def check_cache_network(
    scenario: Scenario, workload: Serving, placed: list[list[Stages]], store: tuple[int, ...]
) -> None:
    moves = any(getattr(strategy, "context", "") == "move" for _, strategy in nested(workload.strategy))
    if workload.cache_network == "scale-up" and (workload.prefill or store or moves):
        span = scenario.topology.domain_gpus
        used = [*store, *(gpu for replicas in placed for stages in replicas for stage in stages for gpu in stage)]
        if min(used) // span != max(used) // span:
            problem = (
                f"caches may go between GPUs {min(used)} and {max(used)}, which no scale-up domain of {span} joins"
            )
            raise scenario.workload_document.error("cache_network", f"{problem}; use `auto`, or a larger domain")


def on_gpus(workload: Serving, gpus: Sequence[int]) -> Serving:
    """With the fabric's numbers for the GPUs that it names."""
    stragglers = workload.stragglers.model_copy(update={"gpus": tuple(gpus[at] for at in workload.stragglers.gpus)})
    chosen = workload.timeline_ranks and tuple(gpus[at] for at in workload.timeline_ranks)
    return workload.model_copy(update={"stragglers": stragglers, "timeline_ranks": chosen})
