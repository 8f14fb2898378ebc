"""The sources of one job's operations, each made once."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.contention.sources import Placed, Rare, Source, rounded
from fabricsim.network.fast.tables import SamplePoint, Tables
from fabricsim.network.fast.timing import FastTiming
from fabricsim.network.interface import class_of
from fabricsim.topology.plane import Ints

# A cycle has the operations that take this share of the time of all, and come this often beside the commonest.
_MAJOR_TIME, _MAJOR_COUNT, _MOST_STAGES = 0.1, 0.25, 4
# Another that takes this share has an episode of its own, in which it comes as seldom as any may.
_RARE_TIME, _SELDOM_PS = 0.05, 2**50
_MOST_ROUNDS = 32
# A longer gap would only make the episode longer: its traffic is a small part of the time either way.
_LONGEST_GAP_PS, _LONGEST_GAP_SHARE = 200_000_000, 20
_BULK_BYTES = 2**24
_REMEMBERED = 4096

_Stage = tuple[SamplePoint, ...]


class Catalogue:
    def __init__(self, tables: Tables, job: int, job_class: str | None) -> None:
        self._tables, self.job, self._job_class = tables, job, job_class
        self._cycle, self.bulk = (functools.lru_cache(_REMEMBERED)(each) for each in (self._make_cycle, self._bulk))
        self.exact = functools.lru_cache(256)(lambda op: Placed.of(tables.own_point(op).plan, op.gpus))
        self._placed = functools.lru_cache(_REMEMBERED)(self._place)

    def class_of(self, operation: Operation) -> str:
        return class_of(operation, self._job_class, self._tables.topology)

    def _point(self, operation: Operation, tokens: Ints | None) -> SamplePoint:
        """Even traffic of about its size."""
        size: float = operation.size_bytes
        if routing := operation.routing:
            size = max(1.0, float(np.mean(routing.rank_tokens or routing.tokens if tokens is None else tokens)))
        elif operation.bytes_between is not None:
            size = operation.rough_bytes / len(operation.gpus)
        return self._tables.even(operation).point(rounded(size))

    def _place(self, point: SamplePoint) -> tuple[Placed, float, float]:
        """With about its time, and the share of its rounds that it keeps."""
        plan, wiring = point.plan.shortened(1, _MOST_ROUNDS), self._tables.benchmark.hardware.wiring
        kept = plan.steps / max(1, point.plan.steps)
        crosses = len({gpu // wiring.topology.domain_gpus for gpu in point.operation.gpus}) > 1
        latency_ps = plan.steps * wiring.networks[crosses or plan.scale_out].idle_latency_ps
        return Placed.of(plan, point.operation.gpus), kept * float(point.port_times.busiest_ps.max()) + latency_ps, kept

    def _make_cycle(self, stages: tuple[_Stage, ...], gap_ps: int | None) -> Source:
        found = [list(map(self._placed, stage)) for stage in stages]
        time_ps = sum(max(time_ps for _, time_ps, _ in stage) for stage in found)
        longest_ps = max(_LONGEST_GAP_PS, _LONGEST_GAP_SHARE * time_ps / len(stages))
        kept_ps = min(longest_ps, (gap_ps or 0) * min(stage[0][2] for stage in found))
        placed = tuple(tuple(each for each, *_ in stage) for stage in found)
        traffic_class = self.class_of(stages[0][0].operation)
        return Source("burst" if gap_ps is None else "cycle", self.job, traffic_class, placed, time_ps, kept_ps)

    def of_steps(self, timings: Sequence[FastTiming], length_ps: int) -> tuple[Source, Rare | None]:
        """Its main operations in turn, with the rest of a step's time spread evenly between them.

        They stand for the others too, but for the longest of those, such as the gathering of logits.
        """
        counts, times_ps = Counter[_Stage](), Counter[_Stage]()
        for timing in (each for each in timings if each.loads[0, 0].any()):
            stage = tuple(self._point(each, timing.tokens) for each in timing.operations if len(each.gpus) > 1)
            counts[stage] += timing.repeats
            times_ps[stage] += round(timing.repeats * timing.time_ps)
        longest, total_ps = [stage for stage, _ in times_ps.most_common()], times_ps.total()
        major = [stage for stage in longest[:_MOST_STAGES] if times_ps[stage] >= _MAJOR_TIME * total_ps] or longest[:1]
        commonest = max(counts[stage] for stage in major)
        major = [stage for stage in counts if stage in major and counts[stage] >= _MAJOR_COUNT * commonest]
        cycle = self._cycle(tuple(major), rounded(max(0, length_ps - total_ps) / counts.total()))
        rare = next((stage for stage in longest if stage not in major), None)
        if rare is None or times_ps[rare] < _RARE_TIME * total_ps:
            return cycle, None
        return cycle, Rare(self._cycle((rare,), _SELDOM_PS), times_ps[rare] / total_ps)

    def of_single(self, operation: Operation, silence_ps: int | None) -> Source:
        return self._cycle(((self._point(operation, None),),), None if silence_ps is None else rounded(silence_ps))

    def of_transfer(self, operation: Operation) -> Source:
        return self.bulk(self._tables.even(operation).point(_BULK_BYTES))

    def _bulk(self, point: SamplePoint) -> Source:
        placed, time_ps = Placed.of(point.plan, point.operation.gpus), float(point.port_times.busiest_ps.max())
        return Source("bulk", self.job, self.class_of(point.operation), ((placed,),), time_ps)
