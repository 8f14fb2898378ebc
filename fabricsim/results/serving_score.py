"""Predictions beside serving measurements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Self

import numpy as np

from fabricsim.results.header import Interruptible, header, installed_version, stored_fields
from fabricsim.results.result import Columns

ERRORS = {"tpot_s": "tpot_error", "ttft_s": "ttft_error", "tokens_per_s": "throughput_error"}
ERRORS |= {f"{name}_{at}_s": f"{name}_{at}_error" for name in ("tpot", "ttft") for at in ("p50", "p99")}
GROUP_KEYS = ("mode", "generation", "framework", "architecture", "speculative")
# A longer TTFT is mostly a queue, whose length depends on how long the benchmark ran.
QUEUED_S = 10.0


@dataclass(frozen=True, eq=False, repr=False)
class ServingScore(Interruptible):
    file: str
    # Each with its line, setting, and `measured_` and `predicted_` of each measure, None where there is none.
    rows: list[dict[str, Any]]
    warnings: list[str]
    # What the readers took the files to mean.
    read_as: list[str] = field(default_factory=list, kw_only=True)
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Errors by mode, GPU generation, framework, kind of model and speculation."""
        members: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for row in self.rows:
            # The first release's rows had no speculation.
            members.setdefault(tuple(row.get(key, "none") for key in GROUP_KEYS), []).append(row)
        ordered = sorted(members, key=lambda key: (key[0], key[1] != "Hopper", key))
        return [dict(zip(GROUP_KEYS, key, strict=True)) | errors_of(members[key]) for key in ordered]

    def columns(self) -> Columns:
        def column(values: list[Any]) -> np.ndarray:
            return np.array(values, dtype=object if isinstance(values[0], str) else float if None in values else None)

        return {name: column([row[name] for row in self.rows]) for name in self.rows[0]}

    def to_dict(self) -> dict[str, Any]:
        data = {"serving_groups": self.groups, "rows": self.rows, "warnings": self.warnings, "read_as": self.read_as}
        return self.marked(header("validate-serving", self.version) | {"file": self.file} | data)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, {"read_as": []} | data))


def ratio_of(row: dict[str, Any], measure: str) -> float | None:
    measured, predicted = row.get(f"measured_{measure}"), row.get(f"predicted_{measure}")
    if not measured or predicted is None or (measure.startswith("ttft") and _queued(row)):
        return None
    return float(predicted / measured)


def _queued(row: dict[str, Any]) -> bool:
    return bool((row["measured_ttft_s"] or row.get("measured_ttft_p50_s") or 0) > QUEUED_S)


def _tail_gap(row: dict[str, Any]) -> float | None:
    """How far our ratio of the 99th percentile of TPOT to its median is from the measured one."""
    if ratio_of(row, "tpot_p99_s") is None or ratio_of(row, "tpot_p50_s") is None:
        return None
    ours, theirs = (row[f"{side}_tpot_p99_s"] / row[f"{side}_tpot_p50_s"] for side in ("predicted", "measured"))
    return float(abs(ours - theirs))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def errors_of(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Medians: of |predicted / measured - 1|, of TPOT's error with its sign, and of the gap in its tail."""
    found: dict[str, Any] = {"rows": len(rows)}
    for measure, name in ERRORS.items():
        signed = [ratio - 1 for row in rows if (ratio := ratio_of(row, measure)) is not None]
        found[name] = _median(map(abs, signed))
        if measure == "tpot_s":
            found["tpot_bias"] = _median(signed)
    return found | {"tpot_tail_gap": _median(map(_tail_gap, rows))}
