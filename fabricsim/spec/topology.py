"""The topology file: GPUs, the fabrics between them and the faults that strike them."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.library import Library
from fabricsim.spec.link import LinkErrors
from fabricsim.spec.units import PS_PER_US, Count, Index, Rate, Time, ceil_div

MAX_GPUS = 8192
DETECTION_PS = 10 * PS_PER_US

NetworkName = Literal["fabric", "scale_out"]


class Fault(LinkErrors):
    """Strikes a link (two node names), a node's links, or a plane; in every plane unless one is named."""

    kind: Literal["down", "slow", "errors", "corrupt"] = "down"
    at_ps: Time = 0
    duration_ps: Time | None = Field(default=None, gt=0)
    detection_ps: Time = DETECTION_PS
    network: NetworkName = "fabric"
    plane: Index | None = None
    link: tuple[str, str] | None = None
    node: str | None = None
    rate_Bps: Rate | None = None
    skip_frames: Index = Field(default=0, le=2**40)

    @field_validator("link", mode="before")
    @classmethod
    def _two_ends(cls, value: object) -> object:
        if value is not None and not (isinstance(value, list | tuple) and len(value) == 2):
            raise ValueError("name both ends, as in [gpu3, switch0], or use `node: gpu3` for all its links")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.link and self.node:
            raise KeyProblem("node", "give `link` or `node`, not both")
        if self.plane is None and not self.link and not self.node:
            raise KeyProblem("link", "missing; say what fails with `link`, `node` or `plane`")
        if (self.kind == "slow") != (self.rate_Bps is not None):
            raise KeyProblem("rate", "goes with `kind: slow`; give both or neither")
        if (self.kind == "errors") != (self.ber is not None or self.frame_loss is not None):
            raise KeyProblem("kind", "`errors` goes with `ber` or `frame_loss`; give both or neither")
        return self


class Topology(Spec):
    name: str
    gpus: Count = Field(le=MAX_GPUS)
    accelerator: Accelerator
    workload: str | None = None
    fabric: Fabric
    domain: Count | None = None
    # GPUs under one operating system, where that is fewer than a domain. Some kernels reach no further.
    host: Count | None = None
    scale_out: Fabric | None = None
    # Profiles calibrated on this system, each standing in for the library of that name.
    libraries: dict[str, Library] = Field(default_factory=dict)
    faults: tuple[Fault, ...] = Field(default=(), max_length=1000)
    # Shown with every result: what a reader must know before trusting this topology.
    caveat: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.domains > 1 and self.scale_out is None:
            raise KeyProblem("gpus", f"{self.gpus} GPUs span domains of {self.domain}; add `scale_out:` to join them")
        return self

    @property
    def domain_gpus(self) -> int:
        return min(self.domain or self.gpus, self.gpus)

    @property
    def domains(self) -> int:
        return ceil_div(self.gpus, self.domain_gpus)

    @property
    def fabrics(self) -> dict[NetworkName, Fabric]:
        """The networks in use, scale-up first."""
        if self.domains > 1 and self.scale_out:
            return {"fabric": self.fabric, "scale_out": self.scale_out}
        return {"fabric": self.fabric}
