"""The runs of a comparison under joint draws of its assumed inputs, and the error bars that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fabricsim.results.metrics import higher_is_better, loss

LOW_QUANTILE, HIGH_QUANTILE = 0.05, 0.95
# With fewer draws than this, not even one is expected beyond each end of the bar.
ENOUGH_DRAWS = 20


@dataclass(frozen=True)
class DrawnRun:
    """One topology in one draw. `set` repeats it, beside the comparison's own."""

    set: dict[str, Any]
    measured: float | None
    error: str | None = None
    # Its run did not finish. An error without a stall is a combination that cannot be built.
    stalled: bool = False


@dataclass(frozen=True)
class DrawnInput:
    keys: list[str]
    # The topologies that share its draw.
    of: list[str]
    range: str
    source: str


@dataclass(frozen=True)
class NotDrawn:
    key: str
    of: list[str]
    why: str


@dataclass(frozen=True)
class Driver:
    """An input, and the share of the variance of the gap's rank that it accounts for."""

    key: str
    of: list[str]
    share: float
    # False where so many inputs might have shown as much by chance.
    sure: bool


@dataclass(frozen=True)
class Gap:
    """How much worse `topology` is than `against`, as a share of it. Negative where it is better."""

    topology: str
    against: str
    metric: str
    # At the stated values. This and the next three are None where they have no bound, or no draws to go by.
    gap: float | None
    low: float | None = None
    high: float | None = None
    median: float | None = None
    # None without an error bar.
    tie: bool | None = None
    # The draws that count, and those of them in which `topology` is better and worse.
    draws: int = 0
    better: int = 0
    worse: int = 0
    drivers: list[Driver] = field(default_factory=list)


def drawn_gap(ours: DrawnRun, theirs: DrawnRun, metric: str) -> float | None:
    """A fabric that stalls takes for ever and delivers nothing. None where the draw says nothing of the pair."""
    if ours.measured is not None and theirs.measured is not None:
        return loss(ours.measured, theirs.measured, metric)
    if ours.stalled and theirs.measured is not None:
        return 1.0 if higher_is_better(metric) else math.inf
    if theirs.stalled and ours.measured is not None:
        return -math.inf if higher_is_better(metric) else -1.0
    return None


def _quantile(ordered: Sequence[float], share: float) -> float:
    """Each draw stands for the middle of its own slice. NumPy's would make NaN of a stall."""
    place = min(max(round(share * len(ordered) - 0.5, 9), 0), len(ordered) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    if math.isinf(below) or math.isinf(above):
        return below if share < 0.5 else above
    return below + (above - below) * (place % 1)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def gap_with_bar(names: tuple[str, str], metric: str, stated: float, drawn: Sequence[float | None]) -> Gap:
    ordered = sorted(gap for gap in drawn if gap is not None)
    if len(ordered) < 2:
        return Gap(*names, metric, finite(stated), draws=len(ordered))
    # A stated value may lie at the end of its range, and is still the best guess, so the bar reaches it.
    low, high = min(stated, _quantile(ordered, LOW_QUANTILE)), max(stated, _quantile(ordered, HIGH_QUANTILE))
    figures = finite(stated), finite(low), finite(high), finite(_quantile(ordered, 0.5))
    counts = len(ordered), sum(gap < 0 for gap in ordered), sum(gap > 0 for gap in ordered)
    return Gap(*names, metric, *figures, low <= 0 <= high, *counts)


@dataclass(frozen=True)
class Uncertainty:
    # Each topology but the last, against the last.
    gaps: list[Gap]
    drawn: list[DrawnInput]
    not_drawn: list[NotDrawn]
    # For each draw, a run for each topology.
    draws: list[list[DrawnRun]]

    def drawn_gaps(self, ours: int, theirs: int) -> list[float | None]:
        return [drawn_gap(runs[ours], runs[theirs], self.gaps[0].metric) for runs in self.draws]

    @classmethod
    def from_json(cls, gaps: list[dict[str, Any]], data: dict[str, Any]) -> Self:
        return cls(
            [replace(Gap(**gap), drivers=[Driver(**each) for each in gap["drivers"]]) for gap in gaps],
            [DrawnInput(**each) for each in data["drawn"]],
            [NotDrawn(**each) for each in data["not_drawn"]],
            [[DrawnRun(**run) for run in runs] for runs in data["draws"]],
        )
