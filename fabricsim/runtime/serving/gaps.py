"""Inter-token latency: the gaps between a sequence's outputs, and what caused the longest."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabricsim.compute.batch import Step
from fabricsim.compute.step_program import StepBuilder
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
    """Like steps on one pipeline stage. Arrays have an entry for each."""

    kind: str
    start_ps: int
    ends_ps: Ints
    # Kernels and host on the critical path, hot experts included; what those add; and what stragglers add on top.
    local_ps: Floats
    hot_ps: Floats
    straggler_ps: Floats
    frame_errors: Floats
    contention_ps: Ints
    builder: StepBuilder
    stage: int
    step: Step | None

    @property
    def starts_ps(self) -> Ints:
        return np.append(self.start_ps, self.ends_ps[:-1])

    @property
    def network_ps(self) -> Floats:
        return self.ends_ps - self.starts_ps - self.local_ps - self.straggler_ps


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
        self._network_ps = defaultdict[tuple[StepBuilder, int], Histogram](Histogram)
        self._worst: list[tuple[int, int, int, _Gap]] = []

    def note(self, run: StageRun) -> None:
        if run.kind in ("decode", "mixed"):
            self._network_ps[run.builder, run.stage].add(np.maximum(0, run.network_ps), 1)

    def advance(self, batch: Decoding, ends_ps: Ints, replica: int, recent: Iterable[StageRun]) -> None:
        """Every sequence of the batch has had an output at each of these times."""
        firsts_ps, others_ps, timed = ends_ps[0] - batch.last_output_ps, np.diff(ends_ps), int(batch.timed.sum())
        np.maximum(batch.longest_gap_ps, np.maximum(firsts_ps, others_ps.max(initial=0)), out=batch.longest_gap_ps)
        batch.last_output_ps[:] = ends_ps[-1]
        if not timed:
            return
        firsts_ps = firsts_ps[batch.timed > 0] if timed < len(firsts_ps) else firsts_ps
        longest_ps = int(firsts_ps.max())
        usual = firsts_ps == longest_ps
        self.lengths_ps.add(firsts_ps[~usual], 1)
        self.lengths_ps.add(np.array([longest_ps]), sequences := int(np.count_nonzero(usual)))
        self.lengths_ps.add(others_ps, timed)
        self._keep(longest_ps, int(ends_ps[0]), replica, sequences, "", recent)
        for step in np.argsort(-others_ps, kind="stable")[:WORST_GAPS].tolist():
            if not self._keep(int(others_ps[step]), int(ends_ps[step + 1]), replica, timed, "", recent):
                break

    def resume(self, length_ps: int, end_ps: int, replica: int, interruption: str) -> None:
        """A sequence that was prefilled again has had its next output."""
        self.lengths_ps.add(np.array([length_ps]), 1)
        self._keep(length_ps, end_ps, replica, 1, interruption, ())

    def _keep(
        self, length_ps: int, end_ps: int, replica: int, sequences: int, interruption: str, recent: Iterable[StageRun]
    ) -> bool:
        if len(self._worst) == WORST_GAPS and (length_ps, -end_ps) <= self._worst[0][:2]:
            return False
        runs = [run for run in recent if run.ends_ps[-1] > end_ps - length_ps]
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
            causes["straggler"] += round(run.straggler_ps[inside].sum())
            more_ps = round(run.network_ps[inside].sum()) - contention_ps
            if run.kind in ("decode", "mixed"):
                causes["hot expert"] += round(run.hot_ps[inside].sum())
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
        usual_ps = {place: times_ps.summary()["p50"] for place, times_ps in self._network_ps.items()}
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
