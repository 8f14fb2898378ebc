"""Running a mix: each group of jobs that share links on a network of its own, and each job alone beside it."""

from dataclasses import replace

from fabricsim.interruption import Interrupted
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Result
from fabricsim.runtime.audit import audited
from fabricsim.runtime.mix.group import GroupCut, GroupRun, run_group
from fabricsim.runtime.mix.summary import job_result, mix_result
from fabricsim.runtime.mix.tenants import Tenant, groups_of, tenants_of, with_own_arrivals
from fabricsim.runtime.traffic.job import TrafficJob
from fabricsim.spec.mix import Mix
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.units import PS_PER_S


def _options_for(group: list[Tenant], options: RunOptions) -> RunOptions:
    """Traffic that meets only traffic runs packet by packet, as it does outside a mix, if it has an end."""
    is_bare = all(isinstance(each.job, TrafficJob) and not each.spec.is_background for each in group)
    return replace(options, fidelity="packet") if is_bare and not options.tables_only else options


def _run_sharing(
    group: list[Tenant], schedule: FaultSchedule, options: RunOptions
) -> tuple[GroupRun, list[Result | None]]:
    """With each job's result alone. Those come first: beside endless traffic, a stall would never be found."""
    foreground = [each for each in group if not each.spec.is_background and each.job.is_repeatable]
    alone = {each: run_group([each], schedule, options, 0) for each in foreground}
    together = run_group(group, schedule, options, max((each.end_ps for each in alone.values()), default=0))
    for each in group:
        if each.spec.is_background:
            alone[each] = run_group([each], schedule, options, together.end_ps)
    return together, [alone[each].results[0] if each in alone else None for each in group]


def run(scenario: Scenario, workload: Mix, hardware: Hardware, options: RunOptions) -> Result:
    placed = tenants_of(scenario, workload, hardware, options.seed)
    groups = [with_own_arrivals(group, options.seed) for group in groups_of(placed, hardware)]
    by_name = {tenant.spec.name: tenant for group in groups for tenant in group}
    tenants = [by_name[each.spec.name] for each in placed]
    computing = min(tenants, key=lambda each: isinstance(each.job, TrafficJob))
    schedule = FaultSchedule(hardware, computing.job.library)
    # Background traffic that meets no other job lasts as long as the mix.
    groups.sort(key=lambda group: all(each.spec.is_background for each in group))
    runs, results, end_ps = list[GroupRun](), dict[Tenant, Result](), 0

    def found() -> Result:
        in_order = {tenant: results[tenant] for tenant in tenants if tenant in results}
        return mix_result(scenario, in_order, runs, max(run.end_ps for run in runs) / PS_PER_S)

    try:
        for group in groups:
            own, alone = _options_for(group, options), list[Result | None]()
            if len(group) == 1:
                runs.append(run_group(group, schedule, own, end_ps))
                alone += runs[-1].results
            elif all(each.spec.is_background for each in group):
                runs.append(run_group(group, schedule, own, end_ps))
                alone += (run_group([each], schedule, own, end_ps).results[0] for each in group)
            else:
                together, alone = _run_sharing(group, schedule, own)
                runs.append(together)
            end_ps = max(end_ps, runs[-1].end_ps)
            for tenant, result, samples, baseline in zip(group, runs[-1].results, runs[-1].samples, alone, strict=True):
                if options.audit and options.fidelity != "packet" and samples:
                    result = audited(result, schedule.with_library(tenant.job.library), samples)
                results[tenant] = job_result(tenant, result, baseline, group, scenario.topology)
    except KeyboardInterrupt as stop:
        # A job's run alone is only its baseline, and no part of the mix.
        if isinstance(stop, GroupCut) and stop.group is group:
            runs.append(stop.run)
            for tenant, result in zip(stop.run.tenants, stop.run.results, strict=True):
                results[tenant] = job_result(tenant, result, None, group, scenario.topology)
        if not results:
            raise KeyboardInterrupt from None
        so_far, note = found(), f"partial: interrupted with results for {len(results)} of {len(tenants)} jobs"
        sections = so_far.sections | {"partial": True}
        raise Interrupted(replace(so_far, sections=sections, warnings=[note, *so_far.warnings])) from None
    return found()
