"""An episode: some sources together in the packet core, and how each of them got on.

It has three parts: the sources start together; they run until the first bulk transfer is over; and where rates were
cut, the cycles are tried again at growing intervals until those have recovered.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.contention.sources import Placed, Source
from fabricsim.network.fast.microbenchmark import COUNTS, Microbenchmark, counts_of
from fabricsim.network.fast.single_plane import one_plane
from fabricsim.network.flows import FlowSet, Load
from fabricsim.network.lowering import lower
from fabricsim.packet.engine import Engine, Flight
from fabricsim.packet.graph import MessageGraph
from fabricsim.topology.plane import Floats, Ints

BINS, PROBES, QUANTILES = 16, 12, 256
_SAMPLES, _PROBE_CYCLES = 128, 6
_LEAST_GAP_PS = 200_000
# In cycles: a GPU that only sends would never wait for anyone.
_MOST_AHEAD = 16
# Submitting a cycle takes as long as this many events.
_CYCLE_EVENTS = 20_000
# A cycle that takes this share of the episode has not been slowed, but has waited for a transfer to end.
_STALLED_SHARE = 0.25
_RECOVERED = 1.003
_GOLDEN = 0.618034


class Setup(NamedTuple):
    """How much of the real thing runs."""

    # Each bulk transfer's time on the wire alone. With none, the length of the episode.
    span_ps: int
    single_plane: bool
    # For each source: what its messages and gaps are multiplied by.
    scales: tuple[float, ...]
    # Retransmissions can make an episode far dearer than planned.
    most_events: int
    # 0 for no probes.
    recovery_ps: int


class Record(NamedTuple):
    """The first part's bins each hold an equal share of the bulk transfers' progress, or else of the time."""

    # [edges]
    times_ps: Floats
    # [sources, edges]: cycles done, or the share of a transfer that has arrived.
    progress: Floats
    # [sources, probes]: the time since the last transfer ended, and how long a cycle then takes. 0 once recovered.
    probes_ps: Floats
    periods_ps: Floats
    # [sources, quantiles]: of a load, how long its flows took. Of a transfer, when each of its first flows ended.
    took_ps: Floats
    counts: Floats

    @classmethod
    def of(cls, values: Floats, sources: int) -> "Record":
        ends = np.cumsum([BINS + 1, *(sources * each for each in (BINS + 1, PROBES, PROBES, QUANTILES))])
        times_ps, *tables, counts = np.split(values, ends)
        progress, probes_ps, periods_ps, took_ps = (table.reshape(sources, -1) for table in tables)
        assert len(counts) == len(COUNTS)
        return cls(times_ps, progress, probes_ps, periods_ps, took_ps, counts)


def lowered(placed: Placed, scale: float, thinning: CostEstimator | None) -> tuple[MessageGraph, Ints, Ints]:
    """With `thinning`, only what one plane carries."""
    graph, entries, exits = lower(placed.plan.shortened(scale), placed.gpus)
    return one_plane(graph, thinning, keep_flags=True) if thinning else graph, entries, exits


def _cycle_graph(source: Source, scale: float, thinning: CostEstimator | None) -> tuple[MessageGraph, Ints, Ints]:
    """With an entry and an exit for each GPU, or one for all of a burst. The first gap is left to the caller."""
    graph, column = MessageGraph(), {gpu: number for number, gpu in enumerate(source.gpus)}
    width = len(column) if source.kind == "cycle" else 1
    entries = last = graph.gates(width)
    for number, stage in enumerate(source.stages):
        ready, done = graph.gates(width, round(source.gap_ps * scale) if number else 0), graph.gates(width)
        graph.then(last, ready)
        graph.then(ready, done)
        for placed in stage:
            part, starts, ends = lowered(placed, scale, thinning)
            first, columns = graph.include(part), [column[gpu] % width for gpu in placed.gpus]
            graph.then(ready[columns], first + starts)
            graph.then(first + ends, done[columns])
        last = done
    # One block of columns is quicker to submit than many.
    whole = MessageGraph()
    whole.include(graph)
    return whole, entries, last


class _Cycling:
    """A GPU starts its next cycle a gap after its own part of the last, so a late one does not hold all up at once."""

    def __init__(self, run: "_Run", source: Source, scale: float) -> None:
        self._run, self._source, self.gap_ps = run, source, max(_LEAST_GAP_PS, source.gap_ps * scale)
        self._lowered = _cycle_graph(source, scale, run.thinning)
        self._flights: list[Flight] = []
        self._unfinished: list[int] = []
        # The cycles and members that wait for the others to catch up.
        self._ahead: list[tuple[int, int]] = []
        self.ends_ps: list[int] = []
        self.limit = 0.0

    def start(self, cycles: float) -> None:
        self._flights, self._unfinished, self.ends_ps, self.limit = [], [], [self._run.engine.now_ps], cycles
        self._ahead = []
        for member in range(len(self._lowered[1])):
            self._enter(0, member)

    def stop(self) -> None:
        self.limit = len(self._flights)

    def _enter(self, cycle: int, member: int) -> None:
        engine, source = self._run.engine, self._source
        if cycle == len(self._flights):
            self._flights.append(flight := engine.submit(*self._lowered, source.traffic_class, source.job))
            self._unfinished.append(len(flight.exits))
            self._run.submitted += 1
            self._run.waiting |= {gate: (self, cycle, place) for place, gate in enumerate(flight.exits.tolist())}
        entry = int(self._flights[cycle].entries[member])
        engine.signal(entry, engine.now_ps + round(self.gap_ps + self._swing_ps(cycle)))

    def _swing_ps(self, cycle: int) -> float:
        """Gaps vary, in opposite pairs. Otherwise two cycles would fall into step as real ones do not."""
        swing = (cycle // 2 + self._source.gpus[0] + 1) * _GOLDEN % 1 / 3
        return self.gap_ps * (-swing if cycle % 2 else swing)

    def leave(self, cycle: int, member: int) -> None:
        self._unfinished[cycle] -= 1
        ready = [(cycle + 1, member)]
        if not self._unfinished[cycle]:
            self.ends_ps.append(self._run.engine.now_ps)
            self._run.engine.release(self._flights[cycle])
            ready, self._ahead = self._ahead + ready, []
        for each in (each for each in ready if each[0] < self.limit):
            if each[0] < len(self.ends_ps) + _MOST_AHEAD:
                self._enter(*each)
            else:
                self._ahead.append(each)

    def progress(self, times_ps: Floats, alone_ps: float) -> Floats:
        """In cycles of the mean length."""
        ends_ps, lengths_ps = np.array(self.ends_ps, np.float64), np.diff(self.ends_ps)
        done = np.cumsum([0, *(1 + self._swing_ps(cycle) / alone_ps for cycle in range(len(lengths_ps)))])
        if len(lengths_ps) and lengths_ps.max() > _STALLED_SHARE * times_ps[-1]:
            at = int(lengths_ps.argmax()) + 1
            if ends_ps[at] > (1 - 1 / BINS) * times_ps[-1]:
                ends_ps, done = np.insert(ends_ps, at, ends_ps[at] - 1), np.insert(done, at, done[at - 1])
        return np.asarray(np.interp(times_ps, ends_ps, done))


class _Offering:
    def __init__(self, run: "_Run", source: Source, scale: float) -> None:
        (placed,), self._run, self._source = source.stages[0], run, source
        (phase,), gpus = placed.plan.shortened(scale).phases, np.array(placed.gpus)
        columns = gpus[phase.src], gpus[phase.dst], phase.size_bytes, 0 * phase.src, phase.issue_ps
        choices = FlowSet(*columns, phase.pulled, source.traffic_class)
        self._windows: Iterator[FlowSet] = Load(choices, source.gap_ps * scale, source.job).windows()
        self._flights: list[Flight] = []
        self._scale, self.until_ps = scale, 0

    def top_up(self, until_ps: int) -> None:
        engine, thinning = self._run.engine, self._run.thinning
        while self.until_ps <= until_ps:
            flows = next(self._windows)
            graph, _ = flows._replace(start_ps=np.maximum(0, flows.start_ps - engine.now_ps)).graph()
            graph = one_plane(graph, thinning, keep_flags=False) if thinning else graph
            self._flights.append(engine.submit(graph, traffic_class=flows.traffic_class, job=self._source.job))
            self.until_ps = int(flows.start_ps[-1])

    def took_ps(self, end_ps: float) -> Floats:
        """Of the flows that started in the middle half. One that is still on its way counts with its time so far."""
        rows = np.concatenate([self._run.engine.messages(flight) for flight in self._flights])
        rows = rows[rows["start_ps"] >= 0]
        middle = (rows["start_ps"] > end_ps / 4) & (rows["start_ps"] < end_ps * 3 / 4)
        rows = rows[middle] if middle.any() else rows
        took_ps = np.where(rows["finish_ps"] < 0, self._run.engine.now_ps, rows["finish_ps"]) - rows["start_ps"]
        return np.asarray(np.quantile(took_ps, (np.arange(QUANTILES) + 0.5) / QUANTILES) / self._scale)


class _Run:
    def __init__(self, system: Microbenchmark, sources: Sequence[Source], setup: Setup) -> None:
        self.setup, self.thinning = setup, CostEstimator(system.hardware) if setup.single_plane else None
        self.engine = Engine((system.one_plane if setup.single_plane else system).hardware)
        self.waiting: dict[int, tuple[_Cycling, int, int]] = {}
        self.cycles, self.loads, self.bulk = dict[int, _Cycling](), dict[int, _Offering](), dict[int, Flight]()
        # For each exit of a transfer that has yet to open, whose it is.
        self.open_exits: dict[int, int] = {}
        self.finished_ps: dict[int, int] = {}
        self.submitted = 0
        for number, (source, scale) in enumerate(zip(sources, setup.scales, strict=True)):
            if source.repeats:
                self.cycles[number] = _Cycling(self, source, scale)
            elif source.kind == "load":
                self.loads[number] = _Offering(self, source, scale)
            else:
                graph, _, exits = lowered(source.stages[0][0], scale, self.thinning)
                self.bulk[number] = self.engine.submit(graph, (), exits, source.traffic_class, source.job)
                self.open_exits |= dict.fromkeys(self.bulk[number].exits.tolist(), number)

    @property
    def is_too_dear(self) -> bool:
        return self.engine.events + _CYCLE_EVENTS * self.submitted > self.setup.most_events

    def advance(self, until_ps: int) -> None:
        """To then, or until a transfer ends."""
        engine, finished = self.engine, len(self.finished_ps)
        for load in self.loads.values():
            load.top_up(until_ps)
        while len(self.finished_ps) == finished and (opened := engine.advance(until_ps)):
            for gate in opened:
                if gate in self.waiting:
                    cycling, cycle, member = self.waiting.pop(gate)
                    cycling.leave(cycle, member)
                elif (number := self.open_exits.pop(gate)) not in self.open_exits.values():
                    self.finished_ps[number] = engine.now_ps
        if engine.is_idle and (self.open_exits or self.waiting) and len(self.finished_ps) == finished:
            raise engine.stall()

    def arrived(self) -> list[float]:
        tables = [self.engine.messages(flight) for flight in self.bulk.values()]
        return [1 - each["left_bytes"].sum() / max(1, each["size_bytes"].sum()) for each in tables]

    def drain_cycles(self, step_ps: int) -> None:
        while self.waiting and not self.is_too_dear:
            self.advance(self.engine.now_ps + step_ps)


def _first_part(run: _Run, step_ps: int) -> tuple[Floats, Floats]:
    """The edges of the bins, and each transfer's progress at them."""
    engine, rows = run.engine, [[0.0] * (1 + len(run.bulk))]
    for cycling in run.cycles.values():
        cycling.start(np.inf)
    while not (run.finished_ps or run.is_too_dear) and (run.bulk or engine.now_ps < run.setup.span_ps):
        run.advance(engine.now_ps + max(step_ps, engine.now_ps // _SAMPLES))
        rows.append([engine.now_ps, *run.arrived()])
    times_ps, *arrived = np.array(rows).T
    measure = np.mean(arrived, axis=0) + 1e-9 * times_ps / times_ps[-1] if arrived else times_ps
    edges_ps = np.interp(np.linspace(0, measure[-1], BINS + 1), measure, times_ps)
    return edges_ps, np.array([np.interp(edges_ps, times_ps, each) for each in arrived]).reshape(-1, BINS + 1)


def _probe(run: _Run, record: Record, alone_ps: Sequence[float], step_ps: int) -> None:
    """Rates recover with time, not with traffic, so the fabric may stand idle between two probes."""
    engine, ended_ps = run.engine, run.engine.now_ps
    run.loads.clear()
    for probe in range(PROBES):
        run.advance(max(engine.now_ps, ended_ps + run.setup.recovery_ps * (2**probe - 1) // 2))
        for cycling in run.cycles.values():
            cycling.start(_PROBE_CYCLES)
        run.drain_cycles(step_ps)
        if run.waiting:
            return
        for number, cycling in run.cycles.items():
            first_ps, last_ps = cycling.ends_ps[2], cycling.ends_ps[-1]
            record.probes_ps[number, probe] = (first_ps + last_ps) / 2 - ended_ps
            record.periods_ps[number, probe] = (last_ps - first_ps) / (_PROBE_CYCLES - 2)
        if all(record.periods_ps[number, probe] < _RECOVERED * alone_ps[number] for number in run.cycles):
            return


def run_episode(system: Microbenchmark, sources: Sequence[Source], setup: Setup, alone_ps: Sequence[float]) -> Floats:
    """The values of a Record. `alone_ps` has the period of each source that repeats."""
    run, step_ps = _Run(system, sources, setup), max(1, setup.span_ps // _SAMPLES)
    edges_ps, arrived = _first_part(run, step_ps)
    shapes = ((len(sources), each) for each in (BINS + 1, PROBES, PROBES, QUANTILES))
    progress, probes_ps, periods_ps, took_ps = map(np.zeros, shapes)
    record = Record(edges_ps, progress, probes_ps, periods_ps, took_ps, counts_of(run.engine))
    progress[list(run.bulk)] = arrived
    for number, flight in run.bulk.items():
        # Its data are its last messages, unless one plane has only some of them.
        flows, finish_ps = (
            len(sources[number].stages[0][0].plan.phases[0].src),
            run.engine.messages(flight)["finish_ps"],
        )
        if flows <= min(QUANTILES, len(finish_ps)):
            took_ps[number, :flows] = finish_ps[-flows:]
    probes = bool(setup.recovery_ps and run.cycles and run.bulk)
    while probes and run.open_exits and not run.is_too_dear:
        run.advance(run.engine.now_ps + step_ps)
    for cycling in run.cycles.values():
        cycling.stop()
    # A cycle that waits behind a second transfer has made no progress, and need not be seen to its end.
    limit_ps = run.engine.now_ps + edges_ps[-1] * (4 if probes or not run.bulk else _STALLED_SHARE)
    while run.waiting and run.engine.now_ps < limit_ps and not run.is_too_dear:
        run.advance(run.engine.now_ps + step_ps)
    for number, cycling in run.cycles.items():
        progress[number] = cycling.progress(edges_ps, alone_ps[number])
    for number, load in run.loads.items():
        took_ps[number] = load.took_ps(edges_ps[-1])
    if probes and not run.waiting:
        _probe(run, record, alone_ps, step_ps)
    return np.concatenate([np.ravel(part) for part in record])


def run_alone(system: Microbenchmark, source: Source, setup: Setup) -> Floats:
    """Of a source that repeats: its period, and the part of that which is gaps."""
    run = _Run(system, [source], setup)
    (cycling,) = run.cycles.values()
    cycling.start(_PROBE_CYCLES)
    run.drain_cycles(setup.span_ps)
    ends_ps = np.array(cycling.ends_ps)
    return np.array([(ends_ps[-1] - ends_ps[2]) / (len(ends_ps) - 3), cycling.gap_ps * len(source.stages)])
