"""Checking a trace, running its Program, and gathering the result."""

from collections.abc import Callable, Generator, Iterable
from functools import cache, cached_property
from typing import Any

import numpy as np
import simpy

from fabricsim.collectives.choice import unused_algorithm
from fabricsim.compute.routing.router import Router
from fabricsim.files.columns import Account
from fabricsim.network.interface import Network
from fabricsim.packet.hardware import Hardware
from fabricsim.program.breakdown import PARTS, CollectiveRow
from fabricsim.program.program import Program
from fabricsim.program.runner import Run, Runner
from fabricsim.program.size import rough_totals
from fabricsim.results.result import Columns, Result
from fabricsim.runtime.audit import Sampled
from fabricsim.runtime.job import NetworkReport, run_job
from fabricsim.runtime.replay.scaling import scaled
from fabricsim.runtime.timelines import op_table
from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.resolve import resolve
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.stand_ins import preset
from fabricsim.spec.units import PS_PER_S
from fabricsim.spec.workload import Replay
from fabricsim.topology.plane import Ints
from fabricsim.traces.files import load_trace
from fabricsim.traces.format import Experts, Kernel, Trace
from fabricsim.traces.limits import too_long_to_replay
from fabricsim.traces.program import program_of

# The clock is 64 bits of picoseconds.
MAX_TIME_NS = 10**15


class _Routers:
    """One for each shape of experts and placement of their group."""

    def __init__(self, workload: Replay, domains: Ints, seed: int) -> None:
        """`domains` are the scale-up domain of each rank."""
        self._workload, self._domains, self._seed = workload, domains, seed
        self._router, self._account = cache(self._make), Account()

    @property
    def account(self) -> Account:
        workload = self._workload
        if not self._router.cache_info().currsize and (
            workload.skew or workload.expert_load or workload.balances_experts
        ):
            return Account([], ["the trace draws no expert routing, so `skew`, `expert_load` and balancing do nothing"])
        return Account(list(dict.fromkeys(self._account.notes)), list(dict.fromkeys(self._account.warnings)))

    def _make(
        self, count: int, top_k: int, groups: int, top_groups: int, layers: int, domains: tuple[int, ...]
    ) -> Router:
        shape = {"experts": count, "top_k": top_k, "groups": groups, "top_groups": top_groups, "layers": layers}
        router = Router(self._workload, domain_of_rank=domains, seed=self._seed, **shape)
        self._account.add(Account(router.notes, router.warnings))
        return router

    def rows_of(self, moe: Experts, ranks: tuple[int, ...], layers: int) -> Callable[[int, int, int], Ints]:
        domains = np.unique(self._domains[list(ranks)], return_inverse=True)[1]
        router = self._router(moe.count, moe.top_k, moe.groups, moe.usable_groups, layers, tuple(domains.tolist()))
        return lambda step, tokens, group: router.draw(step, 1, tokens, group).rows[0]


def _collectives(rows: Iterable[CollectiveRow], start_ps: int) -> Columns:
    ordered = sorted(rows, key=lambda row: row.first_arrival_ps)
    table: Columns = {
        name: np.array([getattr(row, name) for row in ordered], dtype=object) for name in ("op", "algorithm")
    }
    table["ranks"] = np.array([row.ranks for row in ordered])
    for name in ("first_arrival", "last_arrival", "finish"):
        table[f"{name}_s"] = np.array([start_ps + getattr(row, f"{name}_ps") for row in ordered]) / PS_PER_S
    return table


def check(scenario: Scenario, workload: Replay) -> dict[str, Trace]:
    """Loads the trace, and refuses one that is too large."""
    trace = load_trace(workload.trace)
    topology, error = scenario.topology, scenario.workload_document.error
    if trace.ranks > topology.gpus:
        raise scenario.system.document.error(
            "gpus", f"{topology.gpus} are too few for the {trace.ranks} ranks of the trace; raise this to {trace.ranks}"
        )
    if (highest := max(workload.timeline_ranks)) >= trace.ranks:
        raise error("timeline_ranks", f"the trace has no rank {highest}; use 0 to {trace.ranks - 1}")
    blocks = [(len(program.ranks), block) for program in trace.programs for block in program.blocks]
    communication_ops = sum(ranks * b.repeat * sum(not isinstance(op, Kernel) for op in b.ops) for ranks, b in blocks)
    if problem := too_long_to_replay(sum(b.repeat * len(b.ops) for _, b in blocks), trace.steps, communication_ops):
        raise error("trace", f"{problem}; replay fewer steps or ranks")
    if sum(b.repeat * sum(op.gap_ns + getattr(op, "time_ns", 0) for op in b.ops) for _, b in blocks) > MAX_TIME_NS:
        raise error("trace", f"its times add up to over {MAX_TIME_NS // 10**9:,} s; check their unit, or replay less")
    return {"trace": trace}


def _on_accelerator(scenario: Scenario, workload: Replay, trace: Trace) -> tuple[Trace, list[str]]:
    """The trace with the kernel times that this run takes, and what a reader must know of them."""
    target, source = scenario.topology.accelerator, trace.source
    if not workload.scale_kernels:
        if workload.recorded_on:
            raise scenario.workload_document.error("recorded_on", "goes with `scale_kernels: true`; add that")
        if (source.accelerator or source.gpu) in (None, "", target.name):
            return trace, []
        note = f"kernel times are those of {source.gpu or source.accelerator}, not of {target.name}"
        return trace, [f"{note}; `scale_kernels: true` scales them"]
    if workload.recorded_on:
        recorded_on = validate(Accelerator, resolve("accelerator", workload.recorded_on))
    elif source.accelerator in presets.preset_names("accelerator"):
        recorded_on = preset(source.accelerator)
    else:
        problem = "the trace names no accelerator preset; give its preset or file as `recorded_on`"
        raise scenario.workload_document.error("scale_kernels", problem)
    return (trace, []) if recorded_on == target else scaled(trace, recorded_on, target)


def _warnings(trace: Trace, runner: Runner) -> list[str]:
    warnings = [f"the trace: {note}" for note in trace.source.assumed]
    if runner.execution and (unlike := [each for each in runner.execution.instances if each.sizes_differ]):
        warnings.append(
            f"ranks give different sizes to {len(unlike):,} of the trace's operations, first to {unlike[0].name}; "
            "each takes that of its first rank"
        )
    return warnings


class ReplayJob:
    is_repeatable = True

    def __init__(self, scenario: Scenario, workload: Replay, seed: int, trace: Trace) -> None:
        self.scenario, self.workload, self.library, self.seed = scenario, workload, workload.library, seed
        self.trace, self.warnings = _on_accelerator(scenario, workload, trace)
        self.ranks = self.needs = trace.ranks
        self.program_on = cache(self._program_on)

    def _program_on(self, gpus: tuple[int, ...]) -> tuple[Program, Account]:
        workload = self.workload
        routers = _Routers(workload, np.array(gpus) // self.scenario.topology.domain_gpus, self.seed)
        program = program_of(self.trace, str(workload.trace), workload.algorithm, routers.rows_of, self.seed, gpus)
        return program, routers.account

    @cached_property
    def rough_totals(self) -> tuple[float, float, float]:
        return rough_totals(self.program_on(tuple(range(self.ranks)))[0])

    def start(self, env: simpy.Environment, network: Network, gpus: tuple[int, ...]) -> "_Replaying":
        return _Replaying(self, env, network, gpus[: self.ranks])


class _Replaying:
    """One run of a ReplayJob."""

    def __init__(self, job: ReplayJob, env: simpy.Environment, network: Network, gpus: tuple[int, ...]) -> None:
        self._job, self._gpus, self._start_ps, self._runner = job, gpus, int(env.now), Runner(env, network)
        self._program, self._account = job.program_on(gpus)
        self.samples = [Sampled("trace", self._program, self._start_ps)]
        self._ran: Run | None = None
        self.done = env.process(self._replay())

    def _replay(self) -> Generator[simpy.Event, Any, None]:
        self._ran = yield from self._runner.run(self._program)

    @property
    def end_ps(self) -> int:
        return int(self._ran.ends_ps[0] if self._ran else self._runner.env.now)

    @property
    def busy_ps(self) -> Ints:
        return np.isin(np.arange(self._job.scenario.topology.gpus), self._gpus) * (self.end_ps - self._start_ps)

    def result(self, report: NetworkReport) -> Result:
        job, runner, start_ps = self._job, self._runner, self._start_ps
        topology, workload, time_ps = job.scenario.topology, job.workload, self.end_ps - start_ps
        if runner.execution:
            runner.execution.check_finished()
        ran = self._ran
        assert ran
        parts_ps = ran.parts_ps | {"waiting": max(0.0, time_ps - sum(ran.parts_ps.values()))}
        chosen = dict.fromkeys(workload.timeline_ranks)
        timelines = [(rank, start_ps, ran.schedule.timeline(rank, 0)) for rank in chosen]
        operations = [each for op, _ in self._program.collectives for each in op.operations]
        return Result(
            topology=topology.name,
            workload=workload.name,
            fidelity=runner.network.fidelity,
            seed=job.seed,
            time_s=time_ps / PS_PER_S,
            breakdown_s={part: parts_ps[part] / PS_PER_S for part in PARTS if part != "host" or parts_ps[part]},
            network=report.totals,
            warnings=[
                *_warnings(job.trace, runner),
                *job.warnings,
                *self._account.warnings,
                *unused_algorithm(workload.algorithm, operations, topology),
                *report.warnings,
            ],
            sections={"ranks": job.ranks, "library": workload.library.name}
            | runner.network.sections()
            | ({"read_as": self._account.notes} if self._account.notes else {}),
            tables=report.tables
            | {"timeline": op_table(timelines), "collectives": _collectives(ran.schedule.collective_rows(), start_ps)},
        )


def run(scenario: Scenario, workload: Replay, hardware: Hardware, options: RunOptions, trace: Trace) -> Result:
    return run_job(ReplayJob(scenario, workload, options.seed, trace), hardware, options)
