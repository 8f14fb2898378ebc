"""A period of failures on one fabric or several. `to_dict` is the JSON of `fabricsim availability --json`."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from fabricsim.results.header import Interruptible, header, installed_version, stored_fields
from fabricsim.results.result import Columns
from fabricsim.results.sweep import half_width
from fabricsim.spec.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd


def interval(sample: list[float]) -> tuple[float, float | None, float | None]:
    """The mean, and the ends of its 95% confidence interval. One value has none."""
    mean, half = fmean(sample), half_width(sample)
    return (mean, None, None) if half is None else (mean, mean - half, mean + half)


@dataclass(frozen=True, eq=False, repr=False)
class Availability(Interruptible):
    workload: str
    fidelity: str
    seed: int
    seeds: int
    over_s: float
    # The figures of each topology, in the order given. Counts are means for one period.
    fabrics: list[dict[str, Any]]
    # The first topology's availability less each other's, seed by seed.
    gaps: list[dict[str, Any]]
    warnings: list[str]
    tables: dict[str, Columns] = field(default_factory=dict)
    # What the readers took the fault traces to mean.
    read_as: list[str] = field(default_factory=list, kw_only=True)
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def availability(self) -> float:
        """Of the first topology: the share of its fault-free goodput that is delivered."""
        return float(self.fabrics[0]["availability"])

    @property
    def events(self) -> dict[str, float]:
        return dict(self.fabrics[0]["events"])

    def to_dict(self) -> dict[str, Any]:
        """The first topology's figures also stand at the top."""
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in ("tables", "version")}
        return self.marked(header("availability", self.version) | self.fabrics[0] | own)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, {"read_as": []} | data, skip=("tables",)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each topology."""
        import pandas as pd

        return pd.json_normalize(self.fabrics).drop(columns="causes")

    def table(self, name: str) -> "pd.DataFrame":
        """causes, periods, outages or goodput."""
        import pandas as pd

        if name == "causes":
            return pd.json_normalize([{"topology": f["topology"]} | row for f in self.fabrics for row in f["causes"]])
        if name not in self.tables:
            raise InputError(f"this result has no table '{name}'; {suggest(name, ['causes', *self.tables])}")
        return pd.DataFrame(self.tables[name])
