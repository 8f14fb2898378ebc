"""The sources of one job's operations, each made once."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.contention.sources import Placed, Source, Variant, rounded
from fabricsim.network.fast.tables import InterpolationTable, SamplePoint, Tables
from fabricsim.network.fast.timing import FastTiming
from fabricsim.network.interface import class_of
from fabricsim.topology.plane import Ints

# A cycle has the operations that take this share of the time of all, and come this often beside the commonest.
_MAJOR_TIME, _MAJOR_COUNT, _MOST_STAGES = 0.1, 0.25, 4
# Another that takes this share has an episode of its own, in which it comes as seldom as any may.
_RARE_TIME, _SELDOM_PS = 0.05, 2**50
# A second episode, at the next size, is run where the rounding of sizes could change a step's time by this share.
_NOTABLE_ROUNDING = 0.02
_MOST_ROUNDS = 32
# A longer gap would only make the episode longer: its traffic is a small part of the time either way.
_LONGEST_GAP_PS, _LONGEST_GAP_SHARE = 200_000_000, 20
_BULK_BYTES = 2**24
_REMEMBERED = 4096


class _Sized(NamedTuple):
    """Even traffic of about an operation's size. The table is of the lowest GPUs that are placed like its own."""

    table: InterpolationTable
    size: int
    gpus: tuple[int, ...]

    def next(self, up: bool) -> "_Sized":
        size = max(self.size + 1, rounded(self.size * 1.4)) if up else min(self.size - 1, rounded(self.size / 1.4))
        return self._replace(size=max(1, size))


_Stage = tuple[_Sized, ...]


class _Cycle(NamedTuple):
    stages: tuple[_Stage, ...]
    gap_ps: int | None
    # The real sizes over the rounded ones, and its share of the time of all the operations.
    size_ratio: float
    share: float = 1.0


class Operations:
    """What stands for some operations in episodes: a cycle of the main ones, and perhaps one of a rare one."""

    def __init__(self, catalogue: "Catalogue", find: Callable[[], list[_Cycle]]) -> None:
        self._source_of, self._find = catalogue.cycle, find

    @functools.cached_property
    def _cycles(self) -> list[_Cycle]:
        return self._find()

    def source(self) -> Source:
        return self._source_of(*self._cycles[0][:2])

    def variants(self, lost_share: float) -> Iterator[Variant]:
        """`lost_share` is the part of their job's time that the main cycle's episode takes from it.

        A wait in a queue is the same for any size, and a share of a link is not. Two sizes tell one from the other.
        """
        for number, cycle in enumerate(self._cycles):
            source, share, off = self._source_of(*cycle[:2]), cycle.share, cycle.size_ratio - 1
            if lost_share * share * abs(off) > _NOTABLE_ROUNDING:
                stages = tuple(tuple(each.next(off > 0) for each in stage) for stage in cycle.stages)
                other, step = self._source_of(stages, cycle.gap_ps), stages[0][0].size / cycle.stages[0][0].size - 1
                weight = min(1.0, off / step) if step else 0.0
                resized = share * weight * other.time_ps / (weight * other.time_ps + (1 - weight) * source.time_ps)
                share -= resized
                yield Variant(other, resized)
            if number:
                yield Variant(source, share)


class Catalogue:
    def __init__(self, tables: Tables, job: int, job_class: str | None) -> None:
        self._tables, self.job, self._job_class = tables, job, job_class
        self.cycle, self._bulk = (functools.lru_cache(_REMEMBERED)(each) for each in (self._cycle, self._bulk_on))
        self.exact = functools.lru_cache(256)(lambda op: Placed.of(tables.own_point(op).plan, op.gpus))
        self._whole = functools.lru_cache(256)(lambda point: Placed.of(point.plan, point.operation.gpus))
        self._placed = functools.lru_cache(_REMEMBERED)(self._place)
        self._table = functools.lru_cache(_REMEMBERED)(self._table_of)

    def class_of(self, operation: Operation) -> str:
        return class_of(operation, self._job_class, self._tables.topology)

    def _table_of(self, operation: Operation) -> InterpolationTable:
        return self._tables.even(replace(operation, gpus=self._tables.canonical(operation.gpus)))

    def _sized(self, operation: Operation, tokens: Ints | None) -> tuple[_Sized, float]:
        """With its real size over the rounded one."""
        size: float = operation.size_bytes
        if routing := operation.routing:
            size = max(1.0, float(np.mean(routing.rank_tokens or routing.tokens if tokens is None else tokens)))
        elif operation.bytes_between is not None:
            size = operation.rough_bytes / len(operation.gpus)
        sized = _Sized(self._table(operation), rounded(size), operation.gpus)
        return sized, size / sized.size if sized.size else 1.0

    def _place(self, point: SamplePoint) -> tuple[Placed, float, float]:
        """With about its time, and the share of its rounds that it keeps."""
        plan, wiring = point.plan.shortened(1, _MOST_ROUNDS), self._tables.benchmark.hardware.wiring
        kept = plan.steps / max(1, point.plan.steps)
        crosses = len({gpu // wiring.topology.domain_gpus for gpu in point.operation.gpus}) > 1
        latency_ps = plan.steps * wiring.networks[crosses or plan.scale_out].idle_latency_ps
        return Placed.of(plan, point.operation.gpus), kept * float(point.port_times.busiest_ps.max()) + latency_ps, kept

    def _cycle(self, stages: tuple[_Stage, ...], gap_ps: int | None) -> Source:
        found = [[self._placed(each.table.point(each.size)) for each in stage] for stage in stages]
        time_ps = sum(max(time_ps for _, time_ps, _ in stage) for stage in found)
        longest_ps = max(_LONGEST_GAP_PS, _LONGEST_GAP_SHARE * time_ps / len(stages))
        kept_ps = min(longest_ps, (gap_ps or 0) * min(stage[0][2] for stage in found))
        placed = tuple(
            tuple(each.on(sized.gpus) for (each, *_), sized in zip(*pair, strict=True))
            for pair in zip(found, stages, strict=True)
        )
        traffic_class = self.class_of(stages[0][0].table.point(stages[0][0].size).operation)
        return Source("burst" if gap_ps is None else "cycle", self.job, traffic_class, placed, time_ps, kept_ps)

    def _cycles_of_steps(self, timings: Sequence[FastTiming], length_ps: int) -> list[_Cycle]:
        counts, times_ps, ratios_ps = Counter[_Stage](), Counter[_Stage](), Counter[_Stage]()
        for timing in (each for each in timings if each.loads[0, 0].any()):
            found = [self._sized(each, timing.tokens) for each in timing.operations if len(each.gpus) > 1]
            stage, time_ps = tuple(sized for sized, _ in found), max(1, round(timing.repeats * timing.time_ps))
            counts[stage] += timing.repeats
            times_ps[stage] += time_ps
            ratios_ps[stage] += round(time_ps * sum(ratio for _, ratio in found) / len(found))
        longest, total_ps = [stage for stage, _ in times_ps.most_common()], times_ps.total()
        major = [stage for stage in longest[:_MOST_STAGES] if times_ps[stage] >= _MAJOR_TIME * total_ps] or longest[:1]
        commonest = max(counts[stage] for stage in major)
        major = [stage for stage in counts if stage in major and counts[stage] >= _MAJOR_COUNT * commonest]
        size_ratio = sum(ratios_ps[stage] for stage in major) / sum(times_ps[stage] for stage in major)
        main = _Cycle(tuple(major), rounded(max(0, length_ps - total_ps) / counts.total()), size_ratio)
        rare = next((stage for stage in longest if stage not in major), None)
        if rare is None or (share := times_ps[rare] / total_ps) < _RARE_TIME:
            return [main]
        return [main._replace(share=1 - share), _Cycle((rare,), _SELDOM_PS, ratios_ps[rare] / times_ps[rare], share)]

    def of_steps(self, timings: Sequence[FastTiming], length_ps: int) -> Operations:
        """Its main operations in turn, with the rest of a step's time spread evenly between them.

        They stand for the others too, but for the longest of those, such as the gathering of logits.
        """
        return Operations(self, lambda: self._cycles_of_steps(timings, length_ps))

    def of_single(self, operation: Operation, silence_ps: int | None) -> Operations:
        def find() -> list[_Cycle]:
            sized, size_ratio = self._sized(operation, None)
            return [_Cycle(((sized,),), None if silence_ps is None else rounded(silence_ps), size_ratio)]

        return Operations(self, find)

    def of_transfer(self, operation: Operation) -> Source:
        """Under the protocol of the power of two below its size, since those come again."""
        table = self._table(replace(operation, size_bytes=1 << operation.size_bytes.bit_length() >> 1))
        return self._bulk(table.point(_BULK_BYTES), operation.gpus)

    def _bulk_on(self, point: SamplePoint, gpus: tuple[int, ...]) -> Source:
        placed, time_ps = self._whole(point).on(gpus), float(point.port_times.busiest_ps.max())
        return Source("bulk", self.job, self.class_of(point.operation), ((placed,),), time_ps)
