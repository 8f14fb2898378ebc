"""One workload on several topologies."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from fabricsim.results.header import Interruptible, header, installed_version
from fabricsim.results.metrics import default_metric, loss, measure, metrics_of
from fabricsim.results.result import Result
from fabricsim.results.uncertainty import Gap, Uncertainty, finite, gap_with_bar

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Interruptible):
    runs: list[Result]
    # Each setting on which the topologies differ, with its value in each.
    differences: dict[str, list[str]]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)
    # The metric that the user named, if any.
    metric: str | None = field(default=None, kw_only=True)
    uncertainty: Uncertainty | None = field(default=None, kw_only=True)

    @property
    def judged_by(self) -> str:
        return self.metric or default_metric(self.runs[0].to_dict())

    @property
    def measured(self) -> list[float]:
        return [measure(run.to_dict(), self.judged_by) for run in self.runs]

    def loss(self, ours: int, theirs: int) -> float:
        measured = self.measured
        return loss(measured[ours], measured[theirs], self.judged_by)

    def gap(self, ours: int, theirs: int) -> Gap:
        """Between the topologies at two places, with an error bar if there are draws."""
        names, stated = (self.runs[ours].topology, self.runs[theirs].topology), self.loss(ours, theirs)
        if self.uncertainty is None:
            return Gap(*names, self.judged_by, finite(stated))
        return gap_with_bar(names, self.judged_by, stated, self.uncertainty.drawn_gaps(ours, theirs))

    @property
    def gaps(self) -> list[Gap]:
        """Each topology but the last, against the last."""
        last = len(self.runs) - 1
        return self.uncertainty.gaps if self.uncertainty else [self.gap(place, last) for place in range(last)]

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
        if self.metric:
            data["metric"] = self.metric
        if self.uncertainty:
            about = asdict(self.uncertainty)
            data |= {"gaps": about.pop("gaps"), "uncertainty": about}
        return self.marked(data)
