"""How GPUs and switches are wired inside one plane. Planes are identical copies."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.link import Uplink
from fabricsim.spec.units import Count, Number, Rate


class _Planes(Spec):
    planes: Count = Field(default=1, le=256)


class SingleTier(_Planes):
    kind: Literal["single-tier"] = "single-tier"


class LeafSpine(_Planes):
    """`rail-optimised` puts the same GPU of each domain on one leaf; `leaf-spine` fills leaves in order."""

    kind: Literal["leaf-spine", "rail-optimised"]
    gpus_per_leaf: Count
    spines: Count | None = Field(default=None, le=4096)
    links_per_spine: Count = Field(default=1, le=1024)
    oversubscription: Number | None = Field(default=None, ge=0.1)
    uplink_rate_Bps: Rate | None = None
    uplink: Uplink | None = None
    gpus_per_nic: Count = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spines and self.oversubscription:
            raise KeyProblem("oversubscription", "follows from `spines`; give only one of the two")
        if self.uplink_rate_Bps and self.uplink and self.uplink.rate_Bps:
            raise KeyProblem("uplink_rate", "says the same as `uplink.rate`; give only one of the two")
        if self.gpus_per_leaf % self.gpus_per_nic:
            raise KeyProblem("gpus_per_nic", f"must divide gpus_per_leaf ({self.gpus_per_leaf})")
        return self


class FullMesh(_Planes):
    kind: Literal["full-mesh"]


class Torus(_Planes):
    kind: Literal["torus"]
    dims: tuple[Count, ...] = Field(min_length=1, max_length=6)


class Graph(_Planes):
    kind: Literal["graph"]
    file: Path | None = None
    # Two ends, and then the link's own rate and latency if it has them.
    edges: tuple[tuple[str, ...], ...] = ()

    model_config = Spec.model_config | {"coerce_numbers_to_str": True}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.file) == bool(self.edges):
            raise KeyProblem("file", "give either `file` (GraphML or an edge list) or `edges`")
        for number, edge in enumerate(self.edges):
            if not 2 <= len(edge) <= 4:
                raise KeyProblem(f"edges.{number}", "write [gpu0, switch0], or [gpu0, switch0, 400 Gb/s, 50 ns]")
        return self


Layout = Annotated[SingleTier | LeafSpine | FullMesh | Torus | Graph, Field(discriminator="kind")]
