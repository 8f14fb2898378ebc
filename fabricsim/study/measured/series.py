"""Measurements of one operation on one group at several sizes, whichever kind of file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fabricsim.study.benchmark import Point


@dataclass(frozen=True)
class Hints:
    """What the user says of files that do not say it themselves."""

    op: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    has_topology: bool = False
    # A title that we read, to a table's own.
    columns: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Series:
    # Its file and first line.
    place: str
    op: str
    ranks: int
    # Blank or None where the file does not say.
    nodes: int | None = None
    system: str = ""
    fabric: str = ""
    library: str = "nccl"
    # Any other detail that distinguishes it from the file's other series.
    detail: str = ""
    points: list[Point] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    # Why its source does not trust it.
    flag: str = ""
    # Of a log: the GPUs that it names, and why the places of its ranks are not known.
    cards: list[str] = field(default_factory=list)
    doubt: str = ""

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.system, self.fabric, self.library, self.op, f"x{self.ranks}", self.detail]))
