"""Predictions beside serving measurements."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, Self

import numpy as np

from fabricsim.results.header import header, installed_version, stored_fields
from fabricsim.results.result import Columns

ERRORS = {"tpot_s": "tpot_error", "ttft_s": "ttft_error", "tokens_per_s": "throughput_error"}
# A longer TTFT is mostly a queue, whose length depends on how long the benchmark ran.
QUEUED_S = 10.0


@dataclass(frozen=True, eq=False, repr=False)
class ServingScore:
    file: str
    # Each with its line, setting, and `measured_` and `predicted_` of each measure, None where there is none.
    rows: list[dict[str, Any]]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Median errors, as |predicted / measured - 1|, by mode, GPU generation, framework and kind of model."""
        keys = ("mode", "generation", "framework", "architecture")
        members: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for row in self.rows:
            members.setdefault(tuple(row[key] for key in keys), []).append(row)
        groups = []
        for key in sorted(members, key=lambda key: (key[0], key[1] != "Hopper", key)):
            group: dict[str, Any] = dict(zip(keys, key, strict=True), rows=len(members[key]))
            for measure in ERRORS:
                ratios = [ratio for row in members[key] if (ratio := ratio_of(row, measure)) is not None]
                group[ERRORS[measure]] = median(abs(r - 1) for r in ratios) if ratios else None
            groups.append(group)
        return groups

    def columns(self) -> Columns:
        def column(values: list[Any]) -> np.ndarray:
            return np.array(values, dtype=object if isinstance(values[0], str) else float if None in values else None)

        return {name: column([row[name] for row in self.rows]) for name in self.rows[0]}

    def to_dict(self) -> dict[str, Any]:
        data = {"serving_groups": self.groups, "rows": self.rows, "warnings": self.warnings}
        return header("validate-serving", self.version) | {"file": self.file} | data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, data))


def ratio_of(row: dict[str, Any], measure: str) -> float | None:
    measured, predicted = row[f"measured_{measure}"], row[f"predicted_{measure}"]
    if not measured or predicted is None or (measure == "ttft_s" and measured > QUEUED_S):
        return None
    return float(predicted / measured)
