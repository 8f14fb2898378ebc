"""A link: its rate, its latency and its errors."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.units import PS_PER_S, PS_PER_US, Count, Length, Probability, Rate, Time

Delay = Annotated[Time, Field(le=10 * PS_PER_S)]
Fec = Literal["none", "rs544", "rs272"]
Medium = Literal["copper", "optical"]


class Code(NamedTuple):
    symbols: int
    corrects: int
    data_bytes: int


CODES = {"rs544": Code(544, 15, 640), "rs272": Code(272, 7, 320)}
# From the SUE framework's budget: twinax and single-mode fibre, and what is left of its 50 ns of MAC and PHY a link
# once four codewords have been gathered at 800 Gb/s.
CABLE_PS_PER_M = {"copper": 4600, "optical": 4960}
MAC_PHY_PS = 24_400


class LinkErrors(Spec):
    frame_loss: Probability | None = None
    ber: Probability | None = None

    @model_validator(mode="after")
    def _check_errors(self) -> Self:
        if self.frame_loss is not None and self.ber is not None:
            raise KeyProblem("ber", "derives the frame loss; give `ber` or `frame_loss`, not both")
        return self


class _Cable(LinkErrors):
    latency_ps: Delay | None = None
    length_m: Length | None = Field(default=None, le=10**6)

    @field_validator("fec", mode="before", check_fields=False)
    @classmethod
    def _spell_fec(cls, value: Any) -> Any:
        """RS(544), RS-544, RS(544,514) and KP4 are one code."""
        if not isinstance(value, str):
            return value
        name = "".join(filter(str.isalnum, value.lower()))
        return {"rs544514": "rs544", "kp4": "rs544", "rs272258": "rs272"}.get(name, name)

    @model_validator(mode="after")
    def _check_latency(self) -> Self:
        if self.latency_ps is not None and self.length_m is not None:
            raise KeyProblem("length", "derives the latency; give `length` or `latency`, not both")
        return self


class Link(_Cable):
    rate_Bps: Rate = Field(le=1e14)
    fec: Fec = "rs544"
    interleave: Count = Field(default=2, le=16)
    medium: Medium = "copper"
    burst: Probability = Field(default=0, le=0.99)
    relock_ps: Delay = 160 * PS_PER_US

    @property
    def delay_ps(self) -> int:
        """First bit out to first bit in. A receiver decodes nothing before it has a whole block of codewords."""
        if self.length_m is None:
            return self.latency_ps or 0
        block_bytes = CODES[self.fec].data_bytes * self.interleave if self.fec in CODES else 0
        return round(MAC_PHY_PS + block_bytes * PS_PER_S / self.rate_Bps + self.length_m * CABLE_PS_PER_M[self.medium])


class Uplink(_Cable):
    """What differs from `link` between a leaf and a spine."""

    rate_Bps: Rate | None = Field(default=None, le=1e14)
    fec: Fec | None = None
    interleave: Count | None = Field(default=None, le=16)
    medium: Medium | None = None
    burst: Probability | None = Field(default=None, le=0.99)
    relock_ps: Delay | None = None

    def over(self, link: Link) -> Link:
        given = {name: value for name, value in self if value is not None}
        for pair in (("ber", "frame_loss"), ("latency_ps", "length_m")):
            if given.keys() & pair:
                given = dict.fromkeys(pair) | given
        return link.model_copy(update=given)
