"""Inter-token latency: the gaps between a sequence's outputs, and what caused the longest."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Reversible, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from fabricsim.compute.batch import Step
from fabricsim.compute.step_program import StepBuilder
from fabricsim.loops.decoding import LONGEST_FIRST_PS, note_outputs
from fabricsim.loops.kernels import EXPERTS, HOT, OWN, STRAGGLERS
from fabricsim.packet.native.loops import compiled
from fabricsim.results.histogram import Histogram
from fabricsim.results.result import Columns
from fabricsim.runtime.serving.sequences import Decoding
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats, Ints

WORST_GAPS = 20
# A gap is explained from this many of its last runs of steps, which stand for any before them.
RECENT_RUNS = 64
# Prompts account for network time up to this many times the formula's, which is only rough.
_FORMULA_MARGIN = 1.5
# A gap of which no cause explains this share is an ordinary decode step.
_NOTABLE_SHARE = 0.05


class StageRun(NamedTuple):
    """Like steps on one pipeline stage, as their Run and their StepBlocks have them.

    Few are ever asked why they took so long. The properties have an entry for each step.
    """

    kind: str
    start_ps: int
    ends_ps: Ints
    alone_ps: Ints
    parts_ps: Floats
    # In the mean step.
    host_ps: float
    errors: list[Floats]
    builder: StepBuilder
    stage: int
    step: Step | None

    def part_ps(self, row: int) -> Floats:
        return self.parts_ps[row, : len(self.ends_ps)]

    @property
    def starts_ps(self) -> Ints:
        return np.append(self.start_ps, self.ends_ps[:-1])

    @property
    def local_ps(self) -> Floats:
        """Kernels and host on the critical path, hot experts included."""
        return self.part_ps(OWN) + self.part_ps(EXPERTS) + self.host_ps

    @property
    def network_ps(self) -> Floats:
        return self.ends_ps - self.starts_ps - self.local_ps - self.part_ps(STRAGGLERS)

    @property
    def contention_ps(self) -> Ints:
        return np.diff(self.ends_ps - self.alone_ps[: len(self.ends_ps)], prepend=self.start_ps)

    @property
    def frame_errors(self) -> Floats:
        return sum((each[: len(self.ends_ps)] for each in self.errors), np.zeros(len(self.ends_ps)))


class _Gap(NamedTuple):
    length_ps: int
    # Negative, so that of equal gaps the earliest are kept.
    before_ps: int
    replica: int
    sequences: int
    # Why its sequence had to be prefilled again, if it had.
    interruption: str
    runs: list[StageRun]


def _in_force(fault: Fault, start_ps: int, end_ps: int, had_errors: bool) -> bool:
    """A fault that neither starts nor ends in a gap is not blamed for the frames that are lost in it."""
    over_ps = fault.at_ps + (fault.duration_ps or np.inf) + fault.detection_ps
    if fault.kind in ("errors", "corrupt") or fault.at_ps >= end_ps or over_ps <= start_ps:
        return False
    return not had_errors or fault.at_ps + fault.detection_ps > start_ps or over_ps < end_ps


class Gaps:
    def __init__(self) -> None:
        self.lengths_ps = Histogram()
        # Of the steps that decode, on each stage of each replica.
        self.network_ps = defaultdict[tuple[StepBuilder, int], Histogram](Histogram)
        self._worst: list[tuple[int, int, int, _Gap]] = []

    def advance(self, batch: Decoding, ends_ps: Ints, replica: int, recent: Reversible[StageRun]) -> None:
        """Every sequence of the batch has had an output at each of these times."""
        shorter_ps, later_ps = np.empty(len(batch.sequences), np.int64), np.empty(len(ends_ps) - 1, np.int64)
        compiled(note_outputs)(batch.table, ends_ps, shorter_ps, later_ps, found := np.empty(5, np.int64))
        timed, longest_ps, sequences, shorter, longest_later_ps = found.tolist()
        if not timed:
            return
        if shorter:
            self.lengths_ps.add(shorter_ps[:shorter], 1)
        self.lengths_ps.add(found[LONGEST_FIRST_PS : LONGEST_FIRST_PS + 1], sequences)
        self.lengths_ps.add(later_ps, timed)
        if len(self._worst) == WORST_GAPS and max(longest_ps, longest_later_ps) < self._worst[0][0]:
            return
        self._keep(longest_ps, int(ends_ps[0]), replica, sequences, "", recent)
        for step in np.argsort(-later_ps, kind="stable")[:WORST_GAPS].tolist():
            if not self._keep(int(later_ps[step]), int(ends_ps[step + 1]), replica, timed, "", recent):
                break

    def resume(self, length_ps: int, end_ps: int, replica: int, interruption: str) -> None:
        """A sequence that was prefilled again has had its next output."""
        self.lengths_ps.add(np.array([length_ps]), 1)
        self._keep(length_ps, end_ps, replica, 1, interruption, ())

    def _keep(
        self, length_ps: int, end_ps: int, replica: int, sequences: int, interruption: str, recent: Reversible[StageRun]
    ) -> bool:
        if len(self._worst) == WORST_GAPS and (length_ps, -end_ps) <= self._worst[0][:2]:
            return False
        # They are in the order in which they ended.
        runs = list(takewhile(lambda run: run.ends_ps.item(-1) > end_ps - length_ps, reversed(recent)))[::-1]
        gap = _Gap(length_ps, -end_ps, replica, sequences, interruption, runs)
        push = heapq.heappush if len(self._worst) < WORST_GAPS else heapq.heappushpop
        push(self._worst, (length_ps, -end_ps, id(gap), gap))
        return True

    def _causes_ps(
        self, gap: _Gap, usual_network_ps: Mapping[tuple[StepBuilder, int], float], faults: Sequence[Fault]
    ) -> Counter[str]:
        causes: Counter[str] = Counter()
        end_ps, network_ps, errors = -gap.before_ps, 0, 0.0
        if gap.interruption:
            return Counter({gap.interruption: gap.length_ps})
        for run in gap.runs:
            inside = (run.ends_ps > end_ps - gap.length_ps) & (run.starts_ps < end_ps)
            errors += run.frame_errors[inside].sum()
            contention_ps = int(run.contention_ps[inside].sum())
            causes["contention"] += contention_ps
            causes["straggler"] += round(run.part_ps(STRAGGLERS)[inside].sum())
            more_ps = round(run.network_ps[inside].sum()) - contention_ps
            if run.kind in ("decode", "mixed"):
                causes["hot expert"] += round(run.part_ps(HOT)[inside].sum())
                more_ps -= round(usual_network_ps[run.builder, run.stage] * inside.sum())
            else:
                causes[run.kind] += round(run.local_ps[inside].sum())
            own_ps = more_ps if run.kind == "rebalance" else 0
            if run.step and run.step.chunks and inside.any():
                kernels_ps, collectives_ps = run.builder.prefill_ps(run.step, run.stage)
                own_ps = max(0, min(more_ps, round(_FORMULA_MARGIN * collectives_ps)))
                causes["prefill"] += round(kernels_ps) if run.kind == "mixed" else 0
            causes["prefill" if run.kind == "mixed" else run.kind] += own_ps
            network_ps += more_ps - own_ps
        if any(_in_force(fault, end_ps - gap.length_ps, end_ps, errors > 0) for fault in faults):
            causes["fault"] += network_ps
        else:
            causes["loss" if errors else "prefill" if causes["prefill"] else "network"] += network_ps
        if len(gap.runs) == RECENT_RUNS and (seen_ps := end_ps - gap.runs[0].start_ps) < gap.length_ps:
            return Counter({cause: time_ps * gap.length_ps // seen_ps for cause, time_ps in causes.items()})
        return causes

    def worst_table(self, faults: Sequence[Fault]) -> Columns:
        """The longest first. `cause_s` is about how much of the gap its cause explains."""
        gaps, causes = [each[-1] for each in sorted(self._worst, reverse=True)], []
        usual_ps = {place: times_ps.summary()["p50"] for place, times_ps in self.network_ps.items()}
        for gap in gaps:
            cause, time_ps = self._causes_ps(gap, usual_ps, faults).most_common(1)[0]
            causes.append(
                (cause, min(time_ps, gap.length_ps))
                if time_ps > _NOTABLE_SHARE * gap.length_ps
                else ("decode", gap.length_ps)
            )
        return {
            "replica": np.array([gap.replica for gap in gaps], np.int64),
            "start_s": np.array([-gap.before_ps - gap.length_ps for gap in gaps]) / PS_PER_S,
            "gap_s": np.array([gap.length_ps for gap in gaps]) / PS_PER_S,
            "sequences": np.array([gap.sequences for gap in gaps], np.int64),
            "cause": np.array([cause for cause, _ in causes], dtype=object),
            "cause_s": np.array([time_ps for _, time_ps in causes]) / PS_PER_S,
        }

    def tail_table(self) -> Columns:
        """The distribution of all gaps, in bins 0.1% wide."""
        lengths_ps, counts = self.lengths_ps.bins()
        return {
            "gap_s": lengths_ps / PS_PER_S,
            "count": counts,
            "share_at_least": counts[::-1].cumsum()[::-1] / max(1, counts.sum()),
        }
