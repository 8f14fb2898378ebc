"""One workload on several topologies."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fabricsim.results.header import Interruptible, header, installed_version
from fabricsim.results.metrics import metrics_of
from fabricsim.results.result import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Interruptible):
    runs: list[Result]
    # Each setting on which the topologies differ, with its value in each.
    differences: dict[str, list[str]]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def ratios(self) -> list[float]:
        """Each run's time over the best."""
        best_s = min(run.time_s for run in self.runs)
        return [run.time_s / best_s if best_s else 1.0 for run in self.runs]

    def to_frame(self) -> "pd.DataFrame":
        """A row per topology, with every number of its run."""
        import pandas as pd

        return pd.DataFrame([{"topology": run.topology} | metrics_of(run.to_dict()) for run in self.runs])

    def to_dict(self) -> dict[str, Any]:
        data = {
            **header("compare", self.version),
            "runs": [run.to_dict() for run in self.runs],
            "differences": self.differences,
            "warnings": self.warnings,
        }
        return self.marked(data)
