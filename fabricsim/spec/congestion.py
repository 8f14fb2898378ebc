"""Congestion controls: the two that ship, and a user's own file of hooks."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.link import Delay
from fabricsim.spec.units import PS_PER_US, Count, Probability, Rate, Size

Period = Annotated[Delay, Field(gt=0)]
Buffer = Annotated[Size, Field(gt=0, le=2**40)]


class NoCongestionControl(Spec):
    kind: Literal["none"] = "none"


class Ecn(Spec):
    ecn_min_bytes: Size | None = None
    ecn_max_bytes: Buffer | None = None
    ecn_probability: Probability = 1.0


class Dcqcn(Ecn):
    """Defaults are a ConnectX card's; the gain is the research value."""

    kind: Literal["dcqcn"]
    gain: Probability = 1 / 256
    alpha_period_ps: Period = PS_PER_US
    cut_period_ps: Period = 4 * PS_PER_US
    increase_period_ps: Period = 300 * PS_PER_US
    fast_recovery_rounds: Count = Field(default=1, le=1000)
    additive_increase_Bps: Rate | None = None
    hyper_increase_Bps: Rate | None = None
    min_rate_Bps: Rate = 1e9 / 8


class Nscc(Ecn):
    kind: Literal["nscc"]
    target_delay_ps: Period | None = None


@dataclass(frozen=True, repr=False)
class ControlFile:
    """A file as it was when it was read, so that a run, its workers and the cache all see the same code."""

    path: str
    source: str

    def __repr__(self) -> str:
        return f"{self.path} ({hashlib.sha256(self.source.encode()).hexdigest()[:16]})"


class CustomControl(Ecn):
    """From `fabricsim.congestion_control`. A scenario file cannot name one, and so cannot run code."""

    kind: Literal["custom"]
    code: Any = None
    settings: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.code, ControlFile):
            raise KeyProblem("code", "must come from Python: fabricsim.congestion_control('my_control.py')")
        return self


CongestionControl = Annotated[NoCongestionControl | Dcqcn | Nscc | CustomControl, Field(discriminator="kind")]
