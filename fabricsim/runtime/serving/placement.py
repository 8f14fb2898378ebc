"""Which GPUs each replica gets."""

from collections.abc import Sequence

from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Pool, Serving

# A replica's GPUs, by pipeline stage. Each `tp` in a row are one data-parallel rank.
Stages = tuple[tuple[int, ...], ...]


def _place(pools: Sequence[Pool], domain: int) -> list[list[Stages]]:
    """A replica, a stage or a tensor-parallel group moves to the next domain if it then spans fewer of them."""
    cursor = 0

    def align(size: int) -> None:
        nonlocal cursor
        if (cursor % domain + size - 1) // domain > (size - 1) // domain:
            cursor += -cursor % domain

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


def place(scenario: Scenario, workload: Serving, pools: Sequence[Pool]) -> tuple[list[list[Stages]], list[str]]:
    """The replicas of each pool, and warnings."""
    topology, needed = scenario.topology, sum(pool.gpus for pool in pools)
    if needed > topology.gpus:
        sizes = " + ".join(f"{pool.replicas} x {pool.replica_gpus}" for pool in pools)
        problem = f"needs {needed} GPUs ({sizes}), but {topology.name} has {topology.gpus}"
        raise scenario.workload_document.error("parallel", f"{problem}; shrink it, or set gpus={needed}")
    if absent := [gpu for gpu in workload.stragglers.gpus if gpu >= topology.gpus]:
        raise scenario.workload_document.error("stragglers.gpus", f"no GPU {absent[0]}; use 0 to {topology.gpus - 1}")
    domain, warnings = topology.domain_gpus, []
    placed = _place(pools, domain)
    if placed[-1][-1][-1][-1] >= topology.gpus:
        placed = _place(pools, topology.gpus)
        warnings.append(f"some replicas straddle scale-up domains of {domain}, as there are no GPUs to spare")
    if any(pool.tp > domain for pool in pools):
        warnings.append(f"tensor parallelism crosses the scale-out network, as a scale-up domain has {domain} GPUs")
    used = {gpu for replicas in placed for stages in replicas for stage in stages for gpu in stage}
    if spare := [gpu for gpu in workload.stragglers.gpus if gpu not in used]:
        warnings.append(f"stragglers.gpus: no replica runs on GPU {spare[0]}, so it slows nothing")
    if idle := [gpu for gpu in workload.timeline_ranks or () if gpu not in used]:
        raise scenario.workload_document.error("timeline_ranks", f"no replica runs on GPU {idle[0]}; choose one in use")
    return placed, warnings
