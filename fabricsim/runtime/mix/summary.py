"""The result of a mix, from those of its jobs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from fabricsim.results.metrics import default_metric, metrics_of
from fabricsim.results.mix import BASELINES, table_prefix
from fabricsim.results.result import Columns, NetworkTotals, Result
from fabricsim.runtime.mix.group import GroupRun
from fabricsim.runtime.mix.tenants import Tenant
from fabricsim.runtime.traffic.job import TrafficJob
from fabricsim.spec.ranks import format_runs
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.stand_ins import like, stand_in_warnings
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import PS_PER_S

_NAMES = ("network", "plane", "from", "to")


def _job_warnings(tenant: Tenant, result: Result, alone: Result | None, topology: Topology) -> Iterator[str]:
    spec = tenant.spec
    if not isinstance(tenant.job, TrafficJob):
        yield from stand_in_warnings(tenant.job.library, topology.accelerator)
        if spec.traffic_class and not any(spec.traffic_class in each.classes for each in topology.fabrics.values()):
            yield f"the topology has no class '{spec.traffic_class}', so it shares the first"
    elif not result.sections["messages"]["count"]:
        yield "it starts after the other jobs have ended, and sends nothing"
    if alone is None and not tenant.job.is_repeatable:
        yield "a strategy of your own is never run twice, so its slowdown is not known"


def job_result(
    tenant: Tenant, result: Result, alone: Result | None, group: Sequence[Tenant], topology: Topology
) -> Result:
    """With where and when it ran, and its slowdown."""
    own, baseline = metrics_of(result.to_dict()), metrics_of(alone.to_dict()) if alone else {}
    metric = BASELINES["completion_mean_s"] if "messages" in result.sections else default_metric(result.to_dict())
    sections: dict[str, Any] = {
        "gpus": format_runs(tenant.gpus),
        "start_s": tenant.spec.start_ps / PS_PER_S,
        "shares_links_with": [each.spec.name for each in group if each is not tenant],
        "slowdown": (own[metric] / baseline[metric] if baseline[metric] else 1.0) if alone else None,
        "slowdown_of": metric,
        "alone": {name: baseline[key] for name, key in BASELINES.items() if key in baseline},
    }
    if not isinstance(tenant.job, TrafficJob):
        sections["accelerator"] = {"name": topology.accelerator.name, "like": like(topology.accelerator)}
    warnings = [*_job_warnings(tenant, result, alone, topology), *result.warnings]
    return replace(result, warnings=warnings, sections=result.sections | sections)


def _breakdown_s(results: Mapping[Tenant, Result], time_s: float) -> tuple[dict[str, float], int]:
    """Of the mean GPU in use, and how many are. One that computes counts for that job alone."""
    parts_s: Counter[str] = Counter()
    used: set[int] = set()
    for tenant in sorted(results, key=lambda tenant: isinstance(tenant.job, TrafficJob)):
        result, gpus = results[tenant], set(tenant.gpus[: tenant.job.ranks])
        if isinstance(tenant.job, TrafficJob):
            gpus = {tenant.gpus[rank] for rank in np.union1d(tenant.job.flows.src, tenant.job.flows.dst).tolist()}
        # Background traffic drains after the mix has ended.
        within = min(1.0, max(0.0, time_s - tenant.spec.start_ps / PS_PER_S) / result.time_s) if result.time_s else 0
        parts_s.update({part: len(gpus - used) * within * each for part, each in result.breakdown_s.items()})
        used |= gpus
    busy_s = {part: total_s / len(used) for part, total_s in parts_s.items() if part != "idle"}
    return busy_s | {"idle": max(0.0, time_s - sum(busy_s.values()))}, len(used)


def _links(runs: Sequence[GroupRun], time_s: float) -> Columns:
    """Groups use different links. Queues and pauses are NaN on those of a group that was timed from tables."""
    tables = [run.report.tables["links"] for run in runs]
    merged = {name: tables[0][name] for name in _NAMES}
    for name in dict.fromkeys(name for table in tables for name in table if name not in _NAMES):
        columns = [table[name] if name in table else np.where(table["wire_bytes"], np.nan, 0) for table in tables]
        if name == "utilisation":
            shares = [run.end_ps / PS_PER_S / time_s if time_s else 0.0 for run in runs]
            columns = [share * column for share, column in zip(shares, columns, strict=True)]
        merged[name] = np.sum(columns, axis=0)
    return merged


def _warnings(topology: Topology, jobs: Mapping[str, Result], runs: Sequence[GroupRun]) -> list[str]:
    """What the network says of a group is given once, and what a job says under its name."""
    shared = dict.fromkeys(warning for run in runs for warning in run.report.warnings)
    own = [f"{name}: {warning}" for name, job in jobs.items() for warning in job.warnings if warning not in shared]
    unguarded = any(fabric.flow_control.kind == "none" for fabric in topology.fabrics.values())
    if unguarded and len(runs) > 1 and any(run.report.totals.drops for run in runs):
        own.append("queues overflowed; jobs that share a switch's buffer but no link are taken not to feel that")
    return [*shared, *own]


def mix_result(scenario: Scenario, results: Mapping[Tenant, Result], runs: Sequence[GroupRun], time_s: float) -> Result:
    jobs = {tenant.spec.name: result for tenant, result in results.items()}
    (breakdown_s, ranks), first = _breakdown_s(results, time_s), next(iter(jobs.values()))
    sections: dict[str, Any] = {"ranks": ranks}
    if fast := [job.sections["fast"] for job in jobs.values() if "fast" in job.sections]:
        method = "tables" if any(each["method"] == "tables" for each in fast) else "packets"
        sections["fast"] = {"method": method, "uncertain_share": max(each["uncertain_share"] for each in fast)}
    tables = {"links": _links(runs, time_s)}
    for number, job in enumerate(jobs.values()):
        tables |= {table_prefix(number) + name: table for name, table in job.tables.items()}
    return Result(
        topology=first.topology,
        workload=scenario.workload.name,
        fidelity="fast" if fast else "packet",
        seed=first.seed,
        time_s=time_s,
        breakdown_s=breakdown_s,
        network=NetworkTotals(*map(sum, zip(*(astuple(run.report.totals) for run in runs), strict=True))),
        warnings=_warnings(scenario.topology, jobs, runs),
        sections=sections | {"jobs": {name: job.to_dict() for name, job in jobs.items()}},
        tables=tables,
    )
