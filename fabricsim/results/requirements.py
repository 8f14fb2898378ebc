"""A specification: the worst values of some keys that together keep one topology within a margin of another."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from fabricsim.results.header import Interruptible, header, installed_version, stored_fields
from fabricsim.results.metrics import Run
from fabricsim.results.result import Columns
from fabricsim.results.sweep import column

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Attempt:
    """One run of the search: its values, and its gap or why it has none."""

    set: dict[str, str]
    gap: float | None
    error: str | None = None


@dataclass(frozen=True)
class Limit:
    """One key of the specification. Its gaps are with the other keys at their required values."""

    key: str
    own: str
    value: str
    bound: Literal["at most", "at least"]
    # What stops it: the `margin`, a next value that `fails` to run, or `nothing` as far as the search goes.
    limited_by: Literal["margin", "fails", "nothing"]
    # How many times worse than its own it may be. Under 1, it must be better. None where either is 0.
    headroom: float | None
    must_improve: bool
    # The part of the gap that goes when it alone has its own value back.
    uses: float | None
    next_value: str | None
    next_gap: float | None
    next_error: str | None
    # False where a better value was seen to miss the margin, or a worse one to meet it.
    monotonic: bool
    # Whether the better values that were checked meet the margin too.
    is_bound: bool


@dataclass(frozen=True, eq=False, repr=False)
class Requirements(Interruptible):
    workload: str
    topology: str
    against: str
    metric: str
    within: float
    # Whether any values meet the margin. If none do, `set` is empty and `gap` is that of the topology as it stands.
    met: bool
    set: dict[str, str]
    # How much worse than `against`, as a share of it. None where the run fails.
    gap: float | None
    own_gap: float | None
    # The gap of `set` with seeds that the search did not use.
    fresh_gaps: list[float | None]
    # The metric of `against`.
    reference: float
    limits: list[Limit]
    attempts: list[Attempt]
    # The run with `set`, or else the closest that was found, and that of `against`.
    result: Run
    against_result: Run
    warnings: list[str]
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def binds(self) -> list[str]:
        """The keys that can be no worse, the one with the least headroom first."""

        def room(limit: Limit) -> float:
            return limit.headroom or (0 if limit.must_improve else float("inf"))

        return [limit.key for limit in sorted(self.limits, key=room) if limit.limited_by != "nothing"]

    @property
    def closest(self) -> Attempt:
        return min((each for each in self.attempts if each.gap is not None), key=lambda each: each.gap or 0)

    def limit_columns(self) -> Columns:
        return {name: column([getattr(each, name) for each in self.limits]) for name in Limit.__dataclass_fields__}

    def attempt_columns(self) -> Columns:
        keys = dict.fromkeys(key for each in self.attempts for key in each.set)
        columns = {key: column([each.set.get(key, "") for each in self.attempts]) for key in keys}
        return columns | {name: column([getattr(each, name) for each in self.attempts]) for name in ("gap", "error")}

    def to_frame(self) -> "pd.DataFrame":
        """A row per key."""
        import pandas as pd

        return pd.DataFrame(self.limit_columns())

    def to_dict(self) -> dict[str, Any]:
        return self.marked(header("requirements") | {"set": {}, "gap": None, "binds": self.binds} | asdict(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        limits, attempts = [Limit(**each) for each in data["limits"]], [Attempt(**each) for each in data["attempts"]]
        return cls(**stored_fields(cls, data, limits=limits, attempts=attempts))
