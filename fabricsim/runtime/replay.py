"""`kind: replay`: a trace's kernels keep their recorded times, and the fabric supplies its collectives'."""

import logging
from collections.abc import Generator

import numpy as np
import simpy

from fabricsim.network.fidelity import make_network
from fabricsim.network.interface import Call, Network
from fabricsim.packet.forecast import warn_if_long
from fabricsim.packet.hardware import Hardware
from fabricsim.rate_limiter import RateLimiter
from fabricsim.results.result import Columns, Result
from fabricsim.runtime.breakdown import PARTS, Spans, split_ps
from fabricsim.runtime.meetings import Meeting, Meetings
from fabricsim.runtime.stretches import Stretch, Unrolled
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.topology import Topology
from fabricsim.spec.units import PS_PER_S, format_time
from fabricsim.spec.workload import Replay
from fabricsim.traces.files import load_trace
from fabricsim.traces.format import Kernel, Trace
from fabricsim.traces.limits import too_long_to_replay

# The clock is 64 bits of picoseconds.
MAX_TIME_NS = 10**15
PROGRESS_PERIOD_S = 15.0

log = logging.getLogger(__name__)


class _Opener:
    """Opens each meeting's call on the network, and says now and then how far a long replay has come."""

    def __init__(self, network: Network, workload: Replay, meetings: Meetings) -> None:
        self._network, self._workload, self._meetings = network, workload, meetings
        self._opened, self._progress_limiter = 0, RateLimiter(PROGRESS_PERIOD_S)

    def open(self, meeting: Meeting) -> Call:
        self._opened += 1
        if self._progress_limiter.due():
            log.info(f"replayed {self._opened:,} of {len(self._meetings.all):,} collectives and transfers")
        return self._network.open(meeting.operation(self._workload))


class _Rank:
    def __init__(self, program: Unrolled, meetings: list[Meeting], places: list[int]) -> None:
        self.program, self._meetings, self._places = program, meetings, places
        self._starts_ps, self._talk_ends_ps = [0] * program.count, [0] * len(meetings)
        self.end_ps = 0

    def start(self, env: simpy.Environment, opener: _Opener) -> None:
        streams = self.program.streams
        over = {stretch.number: env.event() for stream in streams for stretch in stream if stretch.awaited}
        for stream in streams:
            env.process(self._run_stream(env, opener, stream, over))

    def _run_stream(
        self, env: simpy.Environment, opener: _Opener, stream: list[Stretch], over: dict[int, simpy.Event]
    ) -> Generator[simpy.Event, None, None]:
        for number, after, length_ps, talk, awaited in stream:
            for earlier in after:
                yield over[earlier]
            self._starts_ps[number] = now_ps = int(env.now)
            if length_ps:
                yield env.timeout(length_ps)
            if talk >= 0:
                meeting, member = self._meetings[talk], self._places[talk]
                meeting.last_arrival_ps = now_ps + length_ps
                if (call := meeting.call) is None:
                    call = meeting.call = opener.open(meeting)
                    meeting.algorithm, meeting.library_ps = call.algorithm, call.library_ps
                    meeting.first_arrival_ps = meeting.last_arrival_ps
                meeting.arrived.append(member)
                if len(meeting.arrived) == len(meeting.ranks):
                    meeting.call = None
                yield call.arrive(member)
                self._talk_ends_ps[talk] = meeting.finish_ps = int(env.now)
            if awaited:
                over[number].succeed()
        self.end_ps = int(env.now)

    def times_ps(self) -> Spans:
        program = self.program
        starts_ps = np.array(self._starts_ps, dtype=np.int64)[program.stretch] + program.offset_ps
        ends_ps = starts_ps + program.time_ps
        ends_ps[program.talk_rows] = self._talk_ends_ps
        return starts_ps, ends_ps

    def spans(self) -> dict[str, Spans]:
        """A collective is waiting until its last rank arrives, then library time, then wire."""
        program, (starts_ps, ends_ps) = self.program, self.times_ps()
        arrive_ps, finish_ps = starts_ps[program.talk_rows], ends_ps[program.talk_rows]
        library_ps = np.array([meeting.library_ps for meeting in self._meetings], dtype=np.int64)
        library_ps = np.minimum(library_ps, finish_ps - arrive_ps)
        last_ps = np.array([meeting.last_arrival_ps for meeting in self._meetings], dtype=np.int64)
        all_here_ps = np.minimum(last_ps, finish_ps - library_ps)
        kernels, gaps = program.time_ps > 0, program.gap_ps > 0
        return {
            "compute": (starts_ps[kernels], ends_ps[kernels]),
            "library": (all_here_ps, all_here_ps + library_ps),
            "wire": (all_here_ps + library_ps, finish_ps),
            "waiting": (arrive_ps, all_here_ps),
            "host": ((starts_ps - program.gap_ps)[gaps], starts_ps[gaps]),
        }

    def timeline(self) -> Columns:
        ops, (starts_ps, ends_ps) = self.program.ops, self.times_ps()
        names = np.array([op.name for op in ops], dtype=object)
        names[self.program.talk_rows] = [
            op.name or meeting.name for op, meeting in zip(self.program.talks, self._meetings, strict=True)
        ]
        return {
            "stream": np.array([op.stream for op in ops]),
            "kind": np.array([op.kind for op in ops], dtype=object),
            "name": names,
            "start_s": starts_ps / PS_PER_S,
            "end_s": ends_ps / PS_PER_S,
        }


def _check_finished(meetings: list[Meeting]) -> None:
    stuck = [meeting for meeting in meetings if 0 < len(meeting.arrived) < len(meeting.ranks)]
    if not stuck:
        return
    lines = ["the replay cannot finish: ranks wait for each other"]
    for meeting in stuck[:4]:
        absent = sorted(set(meeting.ranks) - {meeting.ranks[member] for member in meeting.arrived})
        others = f" and {len(absent) - 1} more" * (len(absent) > 1)
        where = f"{meeting.op.name or meeting.name} since {format_time(meeting.first_arrival_ps)}"
        lines.append(f"rank {meeting.ranks[meeting.arrived[0]]} waits in {where} for rank {absent[0]}{others}")
    raise SimulationError("\n  ".join(lines + [f"... and {len(stuck) - 4:,} more"] * (len(stuck) > 4)))


def _collectives(meetings: list[Meeting]) -> Columns:
    meetings = sorted(meetings, key=lambda meeting: meeting.first_arrival_ps)
    return {
        "op": np.array([meeting.name for meeting in meetings], dtype=object),
        "algorithm": np.array([meeting.algorithm for meeting in meetings], dtype=object),
        "ranks": np.array([len(meeting.ranks) for meeting in meetings]),
        "first_arrival_s": np.array([meeting.first_arrival_ps for meeting in meetings]) / PS_PER_S,
        "last_arrival_s": np.array([meeting.last_arrival_ps for meeting in meetings]) / PS_PER_S,
        "finish_s": np.array([meeting.finish_ps for meeting in meetings]) / PS_PER_S,
    }


def check(scenario: Scenario, workload: Replay) -> dict[str, Trace]:
    """Loads the trace, and refuses one that is too large."""
    trace = load_trace(workload.trace)
    topology, error = scenario.topology, scenario.workload_document.error
    if trace.ranks > topology.gpus:
        raise scenario.system.document.error(
            "gpus", f"{topology.gpus} are too few for the {trace.ranks} ranks of the trace; raise this to {trace.ranks}"
        )
    blocks = [(len(program.ranks), block) for program in trace.programs for block in program.blocks]
    talks = sum(ranks * b.repeat * sum(not isinstance(op, Kernel) for op in b.ops) for ranks, b in blocks)
    if problem := too_long_to_replay(sum(b.repeat * len(b.ops) for _, b in blocks), trace.steps, talks):
        raise error("trace", f"{problem}; replay fewer steps or ranks")
    if sum(b.repeat * sum(op.gap_ns + getattr(op, "time_ns", 0) for op in b.ops) for _, b in blocks) > MAX_TIME_NS:
        raise error("trace", f"its times add up to over {MAX_TIME_NS // 10**9:,} s; check their unit, or replay less")
    return {"trace": trace}


def _warnings(topology: Topology, trace: Trace, meetings: list[Meeting]) -> list[str]:
    warnings = [f"the trace: {note}" for note in trace.source.assumed]
    recorded_on = trace.source.accelerator or trace.source.gpu
    if recorded_on and recorded_on != topology.accelerator.name:
        warnings.append(
            f"kernel times are those of {trace.source.gpu or recorded_on}, not of {topology.accelerator.name}"
        )
    if unlike := [meeting for meeting in meetings if meeting.sizes_differ]:
        warnings.append(
            f"ranks give different sizes to {len(unlike):,} of the trace's operations, first to {unlike[0].name}; "
            "each takes that of its first rank"
        )
    return warnings


def run(scenario: Scenario, workload: Replay, hardware: Hardware, options: RunOptions, trace: Trace) -> Result:
    env = simpy.Environment()
    network = make_network(env, hardware, workload.library, options)
    meetings, ranks = Meetings(trace, str(workload.trace), options.seed), {}
    opener = _Opener(network, workload, meetings)
    for program in map(Unrolled, trace.programs):
        for rank, joined in meetings.join(program.ranks, program.talks).items():
            ranks[rank] = _Rank(program, *joined)
            ranks[rank].start(env, opener)
    if options.fidelity == "packet":
        warn_if_long(hardware, sum(meeting.rough_bytes for meeting in meetings.all))
    env.run()
    time_ps = max(rank.end_ps for rank in ranks.values())
    totals, tables, network_warnings = network.finish(time_ps)
    _check_finished(meetings.all)

    splits = [split_ps(rank.spans(), time_ps) for rank in ranks.values()]
    breakdown_s = {part: sum(split[part] for split in splits) / trace.ranks / PS_PER_S for part in PARTS}
    if not breakdown_s["host"]:
        del breakdown_s["host"]
    return Result(
        topology=scenario.topology.name,
        workload=workload.name,
        fidelity=network.fidelity,
        seed=options.seed,
        time_s=time_ps / PS_PER_S,
        breakdown_s=breakdown_s,
        network=totals,
        warnings=_warnings(scenario.topology, trace, meetings.all) + network_warnings,
        sections={"ranks": trace.ranks, "library": workload.library.name} | network.sections(),
        tables=tables | {"timeline": ranks[0].timeline(), "collectives": _collectives(meetings.all)},
    )
