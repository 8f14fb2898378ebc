"""What the studies of two topologies find: the parts of their gap, a break-even, and its sensitivity."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fabricsim.results.header import Interruptible, header, installed_version, stored_fields
from fabricsim.results.metrics import loss


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Interruptible):
    workload: str
    topologies: list[str]
    metric: str
    start: float
    end: float
    # Each group of differences and its part of `end - start`.
    shares: dict[str, float]
    # The keys that differ in each group, with their two values.
    differences: dict[str, dict[str, list[str]]]
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        names = {"start": "from", "end": "to"}
        return self.marked(header("explain") | {names.get(name, name): value for name, value in asdict(self).items()})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, data, start=data["from"], end=data["to"]))


@dataclass(frozen=True)
class SearchPoint:
    """One value that a break-even search tried, as a file would spell it, with its metric or its error."""

    value: str
    measured: float | None
    error: str | None = None
    # The other topology's metric, which moves too where the key is the workload's.
    reference: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class _Match(Interruptible):
    """A topology held against another: it matches while its metric is no more than `within` worse."""

    workload: str
    topology: str
    against: str
    metric: str
    within: float
    reference: float
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    def matches(self, measured: float | None, reference: float | None) -> bool:
        return None not in (measured, reference) and loss(measured or 0, reference or 0, self.metric) <= self.within


@dataclass(frozen=True, eq=False, repr=False)
class BreakEven(_Match):
    key: str
    # The values that were tried, in rising order.
    probes: list[SearchPoint]
    # The worst value that still matches; None where every point matches or none does.
    value: str | None

    @property
    def verdict(self) -> str:
        margin = f"within {self.within * 100:g}% of {self.against}"
        matching = [self.matches(point.measured, point.reference) for point in self.probes]
        if self.value is not None:
            bound = "up to" if matching[0] else "down to"
            return f"{self.topology} stays {margin} for {self.key} {bound} {self.value}"
        span = f"{self.key} from {self.probes[0].value} to {self.probes[-1].value}"
        found = "no crossing yet" if self.partial else "no crossing"
        return f"{found}: {self.topology} is {'always' if matching[0] else 'never'} {margin} for {span}"

    def to_dict(self) -> dict[str, Any]:
        found = {"crossing": self.value is not None, "verdict": self.verdict}
        return self.marked(header("break-even") | found | asdict(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        probes = [SearchPoint(**{"reference": data["reference"]} | point) for point in data["probes"]]
        return cls(**stored_fields(cls, data, probes=probes))


@dataclass(frozen=True)
class Swing:
    """An assumed input at its low and its high value. Lists hold those two; None is a run that failed."""

    key: str
    # The topologies or the workload in which it moves.
    of: list[str]
    source: str
    value: str
    values: list[str]
    measured: list[float | None]
    references: list[float | None]


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(_Match):
    measured: float
    # The widest swing first.
    inputs: list[Swing]

    @property
    def overturned_by(self) -> list[str]:
        """The settings under which the topology no longer matches, or now does."""
        holds = self.matches(self.measured, self.reference)
        return [
            f"{swing.key} = {value} ({', '.join(swing.of)})"
            for swing in self.inputs
            for value, measured, reference in zip(swing.values, swing.measured, swing.references, strict=True)
            if None not in (measured, reference) and self.matches(measured, reference) != holds
        ]

    @property
    def survives(self) -> bool:
        return not self.overturned_by

    @property
    def verdict(self) -> str:
        holds = "is" if self.matches(self.measured, self.reference) else "is not"
        claim = f"{self.topology} {holds} within {self.within * 100:g}% of {self.against} or better"
        if self.survives:
            return f"{claim}, and that survives each assumed input{' that was tried' * self.partial}"
        return f"{claim}, but that is overturned by {'; '.join(self.overturned_by)}"

    def to_dict(self) -> dict[str, Any]:
        found = {"verdict": self.verdict, "survives": self.survives, "overturned_by": self.overturned_by}
        return self.marked(header("sensitivity") | found | asdict(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, data, inputs=[Swing(**swing) for swing in data["inputs"]]))
