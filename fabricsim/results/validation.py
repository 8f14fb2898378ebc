"""Simulated times beside measured ones."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from fabricsim.results.header import header, installed_version, stored_fields
from fabricsim.results.result import Columns


@dataclass(frozen=True)
class Prediction:
    series: str
    # The group of measurements whose score it counts in.
    scope: str
    op: str
    ranks: int
    bytes: int
    algorithm: str
    measured_s: float
    predicted_s: float

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1


class Score(NamedTuple):
    """Absolute relative errors; `bias` is the median with its sign."""

    rows: int
    median: float
    p90: float
    bias: float

    @classmethod
    def of(cls, predictions: Sequence[Prediction]) -> Self:
        errors = np.array([each.error for each in predictions])
        median, p90 = np.percentile(np.abs(errors), [50, 90]).tolist()
        return cls(len(errors), median, p90, float(np.median(errors)))


@dataclass(repr=False)
class Validation:
    predictions: list[Prediction]
    # Rank counts that the fit did not see.
    held_out: list[int]
    # Rows that were not scored, by the reason.
    left_out: dict[str, int]
    warnings: list[str]
    # After a fit: the file written, each value's key with what it was and is, and the median error before.
    fitted: dict[str, Any] = field(default_factory=dict)
    # What the readers took the files to mean.
    read_as: list[str] = field(default_factory=list, kw_only=True)
    version: str = field(default_factory=installed_version, kw_only=True)

    def by(self, key: str) -> dict[str, list[Prediction]]:
        groups: dict[str, list[Prediction]] = {}
        for each in self.predictions:
            groups.setdefault(getattr(each, key), []).append(each)
        return groups

    @property
    def scores(self) -> dict[str, dict[str, Score]]:
        """By scope: for `all` its rank counts and, where some were `held out`, for those and the `others`."""
        found = {}
        for scope, rows in sorted(self.by("scope").items()):
            held = [each for each in rows if each.ranks in self.held_out]
            others = [each for each in rows if each.ranks not in self.held_out] if held else []
            parts = {"all": rows, "held out": held, "others": others}
            found[scope] = {name: Score.of(part) for name, part in parts.items() if part}
        return found

    def to_dict(self) -> dict[str, Any]:
        scores = {scope: {name: each._asdict() for name, each in parts.items()} for scope, parts in self.scores.items()}
        return header("validate") | {"scores": scores} | asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        predictions = [Prediction(**each) for each in data["predictions"]]
        return cls(**stored_fields(cls, {"read_as": []} | data, predictions=predictions))

    def columns(self) -> Columns:
        names = [*(each.name for each in fields(Prediction)), "error"]
        return {name: np.array([getattr(each, name) for each in self.predictions]) for name in names}
