"""Failures that are drawn from the seed, at a rate or from a recorded trace."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem
from fabricsim.spec.link import LinkErrors, Medium
from fabricsim.spec.units import PS_PER_US, Count, LongTime, Number, Rate, Time

DETECTION_PS = 10 * PS_PER_US

NetworkName = Literal["fabric", "scale_out"]
PartKind = Literal["link", "switch", "gpu"]

_OF_RATES = ("mtbf_ps", "duration_ps", "cv", "medium", "kind", "rate_Bps", "ber", "frame_loss")
_OF_TRACES = ("servers", "start_ps", "columns")
_OF_LINKS = ("network", "medium", "kind", "rate_Bps", "ber", "frame_loss")


class Failure(LinkErrors):
    """Each link, switch or GPU fails after `mtbf` on average, for `duration`; or parts fail as a `file` records."""

    of: PartKind | None = None
    # What results call it.
    name: str | None = None
    mtbf_ps: LongTime | None = Field(default=None, gt=0)
    duration_ps: LongTime | None = Field(default=None, gt=0)
    # Deviation over mean of the durations, which are then log-normal.
    cv: Number = Field(default=0.0, le=10)
    detection_ps: Time = DETECTION_PS
    kind: Literal["down", "slow", "errors"] = "down"
    rate_Bps: Rate | None = None
    network: NetworkName | None = None
    medium: Medium | None = None
    # GPUs that fail as one, as a server's do.
    together: Count | None = None
    file: Path | None = None
    # The file's own title for any of ours.
    columns: dict[str, str] | None = Field(default=None, max_length=64)
    # How many the trace covers, with those that never failed.
    servers: Count | None = Field(default=None, le=10**7)
    # The moment of the trace at which the run starts.
    start_ps: LongTime | None = None

    def _refuse(self, attributes: tuple[str, ...], problem: str) -> None:
        for attribute in attributes:
            if attribute in self.model_fields_set:
                raise KeyProblem(type(self).model_fields[attribute].alias or attribute, f"{problem}; remove it")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.file:
            self._refuse(_OF_RATES, "the `file` says what fails and when")
            return self
        self._refuse(_OF_TRACES, "goes with the `file` of a fault trace")
        if self.of is None:
            raise KeyProblem("of", "missing; give link, switch or gpu, or the `file` of a fault trace")
        if self.mtbf_ps is None:
            raise KeyProblem("mtbf", f"missing; give the mean time between failures of one {self.of}, such as 3000 h")
        if self.duration_ps is None:
            raise KeyProblem("duration", "missing; give the time until it works again, such as 4 h")
        if self.of == "gpu":
            self._refuse(_OF_LINKS, "does not apply to a GPU")
        else:
            self._refuse(("together",), "goes with `of: gpu`")
        if self.of == "switch":
            self._refuse(("medium",), "goes with `of: link`")
        if (self.kind == "slow") != (self.rate_Bps is not None):
            raise KeyProblem("rate", "goes with `kind: slow`, and is the link's; how often it fails is `mtbf`")
        if (self.kind == "errors") != (self.ber is not None or self.frame_loss is not None):
            raise KeyProblem("kind", "`errors` goes with `ber` or `frame_loss`; give both or neither")
        return self
