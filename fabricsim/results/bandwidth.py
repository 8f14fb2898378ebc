"""One operation's time at several sizes."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from fabricsim.results.header import header, installed_version, stored_fields
from fabricsim.results.result import Columns


@dataclass(frozen=True)
class BandwidthRow:
    bytes: int
    time_s: float
    algbw_Bps: float
    busbw_Bps: float
    algorithm: str
    protocol: str
    # The part of the time that is software's rather than the wire's.
    library_s: float
    # Per rank, for expert dispatch and combine.
    tokens: int | None = None


@dataclass(repr=False)
class Bandwidth:
    topology: str
    op: str
    ranks: int
    library: str
    fidelity: str
    rows: list[BandwidthRow]
    warnings: list[str]
    audit: dict[str, Any] | None = None
    version: str = field(default_factory=installed_version, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        return header("collective") | {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, {"audit": None} | data, rows=[BandwidthRow(**row) for row in data["rows"]]))

    def columns(self) -> Columns:
        names = [name for name, value in asdict(self.rows[0]).items() if value is not None]
        return {name: np.array([getattr(row, name) for row in self.rows]) for name in names}
