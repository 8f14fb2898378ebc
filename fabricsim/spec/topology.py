"""The topology file: GPUs, the fabrics between them and the faults that strike them."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.failures import DETECTION_PS, Failure, NetworkName
from fabricsim.spec.library import Library
from fabricsim.spec.link import LinkErrors
from fabricsim.spec.units import Count, Index, Rate, Time, ceil_div

MAX_GPUS = 8192
MAX_FAULTS = 1000


class Fault(LinkErrors):
    """Strikes a link (two node names), a node's links, or a plane; in every plane unless one is named."""

    kind: Literal["down", "slow", "errors", "corrupt"] = "down"
    at_ps: Time = 0
    duration_ps: Time | None = Field(default=None, gt=0)
    detection_ps: Time = DETECTION_PS
    network: NetworkName = "fabric"
    plane: Index | None = None
    link: tuple[str, str] | None = None
    # Which of several links between the same two ends.
    cable: Index = 0
    node: str | None = None
    # The GPU itself fails and loses its memory, and its links on every network go down.
    crash: bool = False
    # What results call it.
    name: str | None = None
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
        if self.cable and not self.link:
            raise KeyProblem("cable", "goes with `link`; give both, or remove it")
        if self.crash and not (re.fullmatch(r"gpu\d+", self.node or "") and self.kind == "down" and self.plane is None):
            raise KeyProblem(
                "crash", "takes a whole GPU down, as in {node: gpu3, crash: true}; give no `kind` or `plane`"
            )
        if (self.kind == "slow") != (self.rate_Bps is not None):
            raise KeyProblem("rate", "goes with `kind: slow`; give both or neither")
        if (self.kind == "errors") != (self.ber is not None or self.frame_loss is not None):
            raise KeyProblem("kind", "`errors` goes with `ber` or `frame_loss`; give both or neither")
        return self

    @property
    def title(self) -> str:
        """What it strikes and how."""
        part = " - ".join(self.link) if self.link else self.node
        where = ["scale-out"] if self.network == "scale_out" and not self.crash else []
        where += [] if self.plane is None else [f"plane {self.plane}"]
        place = f"{part} ({', '.join(where)})" if part and where else part or ", ".join(where)
        how = {"down": "went down", "slow": "slowed", "errors": "got dirty", "corrupt": "damaged a frame"}[self.kind]
        return f"{self.name + ': ' if self.name else ''}{place} {'failed' if self.crash else how}"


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
    faults: tuple[Fault, ...] = Field(default=(), max_length=MAX_FAULTS)
    failures: tuple[Failure, ...] = Field(default=(), max_length=64)
    # Shown with every result: what a reader must know before trusting this topology.
    caveat: str | None = None
    _scale_out_inside: bool = False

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
    def has_scale_out_inside(self) -> bool:
        """Whether a workload sends over the scale-out network between the GPUs of one domain."""
        return self._scale_out_inside

    def with_scale_out_inside(self) -> Self:
        own = self.model_copy()
        own._scale_out_inside = True
        return own

    @property
    def fabrics(self) -> dict[NetworkName, Fabric]:
        """The networks in use, scale-up first."""
        if (self.domains > 1 or self._scale_out_inside) and self.scale_out:
            return {"fabric": self.fabric, "scale_out": self.scale_out}
        return {"fabric": self.fabric}
