"""Serving designs, those among them that no other beats, and what their tokens cost."""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from fabricsim.results.header import Interruptible, header, installed_version, stored_fields
from fabricsim.results.result import Columns
from fabricsim.results.sweep import column
from fabricsim.spec.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def token_costs(tokens_per_s_per_gpu: float, price: float | None, watts: float | None) -> dict[str, float | None]:
    """`price` is per GPU-hour and `watts` per GPU, each with the GPU's share of the fabric and the host."""
    for name, value in {"price": price, "watts": watts}.items():
        if value is not None and (isinstance(value, str) or not 0 <= value < math.inf):
            raise InputError(f"{name}: '{value}' is not a number from 0 up; give it per GPU, without a unit")
    gpu_hours = 1e6 / 3600 / tokens_per_s_per_gpu if tokens_per_s_per_gpu else None
    return {
        "cost_per_million_tokens": None if price is None or gpu_hours is None else price * gpu_hours,
        "kwh_per_million_tokens": None if watts is None or gpu_hours is None else watts * gpu_hours / 1e3,
    }


@dataclass(frozen=True)
class Design:
    """One replica in one parallel layout, under a closed loop of `concurrency` users."""

    topology: str
    layout: str
    gpus: int
    concurrency: int
    tokens_per_s_per_user: float
    tokens_per_s_per_gpu: float
    ttft_p50_s: float
    cost_per_million_tokens: float | None
    kwh_per_million_tokens: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Interruptible):
    workload: str
    designs: list[Design]
    # Layouts and loads that could not run, each with its reason.
    skipped: list[str]
    warnings: list[str]
    # Loads that were not run because they could not be on the frontier, each with its bounds and what beats those.
    dropped: list[str] = field(default_factory=list, kw_only=True)
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def topologies(self) -> list[str]:
        return list(dict.fromkeys(design.topology for design in self.designs))

    def front(self, topology: str) -> list[Design]:
        """The designs that no other on this topology beats in both rates, the fastest per user first."""
        own = [design for design in self.designs if design.topology == topology]
        front: list[Design] = []
        for design in sorted(own, key=lambda one: (-one.tokens_per_s_per_user, -one.tokens_per_s_per_gpu)):
            if not front or design.tokens_per_s_per_gpu > front[-1].tokens_per_s_per_gpu:
                front.append(design)
        return front

    def best(self, tokens_per_s_per_user: float) -> dict[str, Design | None]:
        """Each topology's most productive design that gives users at least this rate."""
        return {
            name: next(
                (one for one in self.front(name)[::-1] if one.tokens_per_s_per_user >= tokens_per_s_per_user), None
            )
            for name in self.topologies
        }

    def columns(self) -> Columns:
        front = {design for name in self.topologies for design in self.front(name)}
        columns = {field.name: column([getattr(one, field.name) for one in self.designs]) for field in fields(Design)}
        return columns | {"on_frontier": column([design in front for design in self.designs])}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.columns())

    def to_dict(self) -> dict[str, Any]:
        fronts = {name: [self.designs.index(design) for design in self.front(name)] for name in self.topologies}
        return self.marked(header("frontier") | asdict(self) | {"frontier": fronts})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, {"dropped": []} | data, designs=[Design(**one) for one in data["designs"]]))
