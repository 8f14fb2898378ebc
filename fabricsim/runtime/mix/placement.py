"""Which GPUs each job of a mix gets."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from fabricsim.spec.layout import LeafSpine
from fabricsim.spec.mix import Mix
from fabricsim.spec.ranks import format_runs
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.topology import Topology
from fabricsim.topology.plane import Ints

Gpus = tuple[int, ...]


def _packed(free: Ints, count: int, topology: Topology) -> Ints:
    """The first free ones in a row that span the fewest scale-up domains, and then the fewest leaves."""
    layout, domain = topology.fabric.layout, topology.domain_gpus
    leaf = layout.gpus_per_leaf if isinstance(layout, LeafSpine) else domain
    crossings = np.zeros(len(free) - count + 1)
    for labels, weight in ((free // domain, len(free)), (free // domain * domain + free % domain // leaf, 1)):
        changes = np.append(0, np.diff(labels) > 0).cumsum()
        crossings += weight * (changes[count - 1 :] - changes[: len(crossings)])
    return free[crossings.argmin() :][:count]


def _spread(free: Ints, count: int) -> Ints:
    return free[np.arange(count) * len(free) // count]


def _check_listed(scenario: Scenario, mix: Mix, needs: Sequence[int | None]) -> None:
    """Traffic may share GPUs, and jobs that compute may not."""
    topology, owners = scenario.topology, dict[int, str]()
    for number, (job, need) in enumerate(zip(mix.jobs, needs, strict=True)):
        gpus, problem = job.gpus or (), ""
        if gpus and max(gpus) >= topology.gpus:
            problem = f"{topology.name} has no GPU {max(gpus)}; use 0 to {topology.gpus - 1}, or raise its `gpus`"
        elif gpus and len(gpus) < (least := need or 2):
            fix = f'list {least}, as in "0-{least - 1}", or leave `gpus` out to have them chosen'
            problem = f"'{job.name}' needs {least} GPUs, and this lists {len(gpus)}; {fix}"
        elif job.workload.kind != "traffic" and (shared := [gpu for gpu in gpus if gpu in owners]):
            whose = f"'{owners[shared[0]]}' already computes on GPU {format_runs(tuple(sorted(shared)))}"
            problem = f"{whose}; only traffic may share GPUs, so give '{job.name}' others"
        if problem:
            raise scenario.workload_document.error(("jobs", number, "gpus"), problem)
        if job.workload.kind != "traffic":
            owners |= dict.fromkeys(gpus, job.name)


def place_jobs(scenario: Scenario, mix: Mix, needs: Sequence[int | None]) -> list[Gpus]:
    """`needs` are each job's ranks, or None for traffic that takes all the GPUs that it is given.

    Listed GPUs are taken first, and then the other jobs get theirs in the order given. Only where too few are left
    does traffic share.
    """
    topology, placed = scenario.topology, list[Gpus]()
    _check_listed(scenario, mix, needs)
    everyone, computes = np.arange(topology.gpus), [job.workload.kind != "traffic" for job in mix.jobs]
    free = np.setdiff1d(everyone, [gpu for job in mix.jobs for gpu in job.gpus or ()])
    idle = np.setdiff1d(everyone, [gpu for job in compress(mix.jobs, computes) for gpu in job.gpus or ()])
    for number, (job, need) in enumerate(zip(mix.jobs, needs, strict=True)):
        if job.gpus or need is None:
            placed.append(job.gpus or tuple(range(topology.gpus)))
            continue
        choices = free if need <= len(free) else idle if computes[number] else everyone
        if need > len(choices):
            problem = (
                f"'{job.name}' needs {need} GPUs, and {len(choices)} of {topology.name}'s {topology.gpus} are left"
            )
            raise scenario.workload_document.error(("jobs", number), f"{problem}; shrink a job, or raise `gpus`")
        spread = (job.placement or mix.placement) == "spread"
        chosen = _spread(choices, need) if spread else _packed(choices, need, topology)
        placed.append(tuple(chosen.tolist()))
        free, idle = np.setdiff1d(free, chosen), np.setdiff1d(idle, chosen) if computes[number] else idle
    return placed
