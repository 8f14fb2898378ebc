"""Running jobs that share links, on one network."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fidelity import run_on_network
from fabricsim.network.interface import SharedNetwork
from fabricsim.packet.forecast import warn_if_long
from fabricsim.results.result import NetworkTotals, Result
from fabricsim.runtime.audit import Sampled
from fabricsim.runtime.job import NetworkReport, Started, Stoppable, report_so_far, run_to_the_end
from fabricsim.runtime.mix.tenants import Tenant
from fabricsim.runtime.traffic.job import TrafficJob
from fabricsim.spec.options import RunOptions

_Process = Generator[simpy.Event, Any, None]


class GroupRun(NamedTuple):
    # After Ctrl-C, only the jobs that have something to show.
    tenants: Sequence[Tenant]
    # Of each job.
    results: list[Result]
    samples: list[list[Sampled]]
    report: NetworkReport
    # When the last job ended, background traffic aside.
    end_ps: int


class GroupCut(KeyboardInterrupt):
    """Ctrl-C, with what these jobs had done."""

    def __init__(self, group: Sequence[Tenant], run: GroupRun) -> None:
        super().__init__()
        self.group, self.run = group, run


def _has_result(started: Started) -> bool:
    return started.done.triggered or (isinstance(started, Stoppable) and started.cut_short())


def _share_of(totals: NetworkTotals, payload_bytes: int) -> NetworkTotals:
    """A job's bytes are its own. Drops, retries and the like are those of all the links that it shares."""
    share = payload_bytes / totals.payload_bytes if totals.payload_bytes else 0.0
    delivered_bytes = payload_bytes - round(share * (totals.payload_bytes - totals.delivered_bytes))
    wire_bytes = round(share * totals.wire_bytes)
    return replace(totals, payload_bytes=payload_bytes, delivered_bytes=delivered_bytes, wire_bytes=wire_bytes)


def _run(tenants: Sequence[Tenant], stop_ps: int, env: simpy.Environment, network: SharedNetwork) -> GroupRun:
    # Only traffic shares GPUs.
    numbers = (number if isinstance(each.job, TrafficJob) else 0 for number, each in enumerate(tenants, start=1))
    networks = [network.for_job(each.job.library, each.spec.traffic_class, next(numbers)) for each in tenants]
    started: dict[Tenant, Started] = {}
    over, never = env.event(), env.event()

    def run(tenant: Tenant, own: SharedNetwork) -> _Process:
        yield env.timeout(tenant.spec.start_ps)
        if isinstance(job := tenant.job, TrafficJob):
            started[tenant] = job.start(env, own, tenant.gpus, over if tenant.spec.is_background else never)
        else:
            started[tenant] = job.start(env, own, tenant.gpus)
        yield started[tenant].done

    running = {tenant: env.process(run(tenant, own)) for tenant, own in zip(tenants, networks, strict=True)}
    foreground = [tenant for tenant in tenants if not tenant.spec.is_background]
    last = env.all_of([running[tenant] for tenant in foreground]) if foreground else env.timeout(stop_ps)
    last.callbacks.append(over.trigger)
    is_whole = run_to_the_end(env)
    kept = tenants if is_whole else [each for each in foreground if each in started and _has_result(started[each])]
    if not kept:
        raise KeyboardInterrupt
    runs = [started[tenant] for tenant in kept]
    end_ps = max((started[tenant].end_ps for tenant in foreground if tenant in kept), default=stop_ps)
    # A GPU that computes is judged by its own work, however long traffic keeps its links busy.
    computing_ps, busy_ps = np.zeros((2, network.hardware.topology.gpus), np.int64)
    for tenant, each in zip(kept, runs, strict=True):
        own_ps = busy_ps if isinstance(tenant.job, TrafficJob) else computing_ps
        np.maximum(own_ps, each.busy_ps, out=own_ps)
    busy_ps = np.where(computing_ps, computing_ps, busy_ps)
    report = NetworkReport(*network.finish(end_ps, busy_ps)) if is_whole else report_so_far(network, end_ps, busy_ps)
    payloads = [networks[tenants.index(tenant)].payload_bytes for tenant in kept]
    totals = [_share_of(report.totals, each) for each in payloads] if len(tenants) > 1 else [report.totals]
    results = [each.result(NetworkReport(own, {}, report.warnings)) for each, own in zip(runs, totals, strict=True)]
    found = GroupRun(kept, results, [each.samples for each in runs], report, end_ps)
    if not is_whole:
        raise GroupCut(tenants, found)
    return found


def run_group(tenants: Sequence[Tenant], schedule: FaultSchedule, options: RunOptions, time_ps: int) -> GroupRun:
    """`time_ps` is about when the last job will end. If all are background traffic, it is when they do."""
    hardware, totals = schedule.hardware, np.zeros(3)
    for tenant in tenants:
        if isinstance(job := tenant.job, TrafficJob):
            totals += job.rough_totals_over(tenant.gpus, max(0, time_ps - tenant.spec.start_ps))
        else:
            totals += job.rough_totals
    if options.fidelity == "packet":
        warn_if_long(hardware, totals[2])
    if not all(tenant.job.is_repeatable for tenant in tenants):
        options = replace(options, tables_only=True)
    return run_on_network(
        schedule, options, CostEstimator(hardware).rough_hops(*totals), partial(_run, tenants, time_ps)
    )
