"""The points of a sweep, and their table."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fabricsim.results.header import Interruptible, header, installed_version, version_of
from fabricsim.results.metrics import Run, default_metric, measure, metrics_of
from fabricsim.results.result import Columns
from fabricsim.spec.units import PS_PER_S, parse_bytes, parse_rate_Bps, parse_time_ps

if TYPE_CHECKING:
    import pandas as pd

CONFIDENCE = 0.95


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def as_numbers(values: list[Any]) -> tuple[list[float], str] | None:
    """Values of one key in seconds, bytes or bytes a second, with the suffix that says which."""
    readers: dict[str, Any] = {
        "": lambda value: float(as_text(value)),
        "_s": lambda value: parse_time_ps(value) / PS_PER_S,
        "_bytes": parse_bytes,
        "_Bps": parse_rate_Bps,
    }
    for suffix, read in readers.items():
        with contextlib.suppress(ValueError):
            return [read(value) for value in values], suffix
    return None


def column(values: list[Any]) -> Any:
    """Numbers where all are numbers or missing, and otherwise text."""
    if all(type(value) is bool for value in values) or all(type(value) is int for value in values):
        return np.array(values)
    if all(value is None or type(value) in (int, float) for value in values):
        return np.array(values, dtype=float)
    return np.array(["" if value is None else as_text(value) for value in values], dtype=object)


def half_width(sample: list[float]) -> float | None:
    if len(sample) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(sample) - 1, (1 + CONFIDENCE) / 2) * np.std(sample, ddof=1) / np.sqrt(len(sample)))


@dataclass(frozen=True)
class Point:
    set: dict[str, Any]
    seed: int
    result: Run | None
    error: str | None = None


@dataclass(frozen=True)
class Estimate:
    """One setting over its seeds: the mean, and half the width of its Student's t interval."""

    set: dict[str, Any]
    seeds: int
    mean: float | None
    ci95: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Interruptible):
    points: list[Point]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for point in self.points for key in point.set))

    @property
    def runs(self) -> list[Run]:
        return [point.result for point in self.points if point.result]

    @property
    def metric(self) -> str:
        defaults = {default_metric(run) for run in self.runs}
        return defaults.pop() if len(defaults) == 1 else "time_s"

    def estimates(self, metric: str) -> list[Estimate]:
        groups: dict[str, list[Point]] = {}
        for point in self.points:
            groups.setdefault(as_text(point.set), []).append(point)
        found = []
        for points in groups.values():
            sample = [measure(point.result, metric) for point in points if point.result]
            mean = float(np.mean(sample)) if sample else None
            found.append(Estimate(points[0].set, len(sample), mean, half_width(sample)))
        return found

    def _key_columns(self, settings: list[dict[str, Any]]) -> Columns:
        columns = {}
        for key in self.keys:
            values = [setting.get(key) for setting in settings]
            columns[key] = column(values)
            if (numbers := as_numbers(values)) and numbers[1]:
                columns[key + numbers[1]] = np.array(numbers[0])
        return columns

    def point_columns(self) -> Columns:
        rows = [metrics_of(point.result or {}) for point in self.points]
        columns = self._key_columns([point.set for point in self.points])
        columns["seed"] = column([point.seed for point in self.points])
        for name in dict.fromkeys(name for row in rows for name in row if name not in columns):
            columns[name] = column([row.get(name) for row in rows])
        return columns | {"error": column([point.error or "" for point in self.points])}

    def summary_columns(self, metric: str) -> Columns:
        rows = self.estimates(metric)
        return self._key_columns([row.set for row in rows]) | {
            "seeds": column([row.seeds for row in rows]),
            metric: column([row.mean for row in rows]),
            f"{metric}.ci95": column([row.ci95 for row in rows]),
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row per point and seed: what was set, every number of its run, and `error`."""
        import pandas as pd

        return pd.DataFrame(self.point_columns())

    def summary(self, metric: str | None = None) -> "pd.DataFrame":
        """A row per setting: the metric's mean over seeds, and `.ci95`, half its 95% confidence interval."""
        import pandas as pd

        return pd.DataFrame(self.summary_columns(metric or self.metric))

    def to_dict(self) -> dict[str, Any]:
        data = {
            **header("sweep", self.version),
            "points": [
                {"set": point.set, "seed": point.seed, "result": point.result}
                | ({"error": point.error} if point.error else {})
                for point in self.points
            ],
            "metric": self.metric,
            "summary": [dict(vars(row)) for row in self.estimates(self.metric)],
            "warnings": self.warnings,
        }
        return self.marked(data)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        points = [Point(**point) for point in data["points"]]
        return cls(points, data["warnings"], version=version_of(data), partial=bool(data.get("partial")))
