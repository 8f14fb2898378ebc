"""The workload file: one model per `kind`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.algorithm import RequestedAlgorithm
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.experts import ExpertSettings
from fabricsim.spec.library import Direction, Library
from fabricsim.spec.ranks import Ranks
from fabricsim.spec.serving import Serving
from fabricsim.spec.units import Count, Rate, Size


class Traffic(Spec):
    name: str
    kind: Literal["traffic"]
    pattern: Literal["pair", "incast", "permutation", "all-to-all"] | None = None
    ranks: Count | None = None
    size_bytes: Size | None = Field(default=None, le=2**42)
    file: Path | None = None
    direction: Direction = "push"
    # The pace at which each GPU issues the stores or loads of the flows that it starts together.
    issue_rate_Bps: Rate | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.pattern is None) == (self.file is None):
            raise KeyProblem("pattern", "give either a pattern, such as 'incast', or a `file` of flows")
        if self.file and self.size_bytes is not None:
            raise KeyProblem("size", "goes with a `pattern`; a `file` gives each flow's own, so remove this")
        if self.pattern and self.size_bytes is None:
            raise KeyProblem("size", "missing; add the bytes per flow, as in 'size: 1 MiB'")
        return self


class Replay(ExpertSettings):
    name: str
    kind: Literal["replay"]
    trace: Path
    library: Library
    algorithm: RequestedAlgorithm = "auto"
    # Scale kernel times to the topology's accelerator, from the preset or file `recorded_on` or else the trace's own.
    scale_kernels: bool = False
    recorded_on: str | None = None
    # The ranks whose ops go into the `timeline` table.
    timeline_ranks: Ranks = (0,)


Workload = Traffic | Replay | Serving
WORKLOADS: dict[str, type[Workload]] = {"traffic": Traffic, "replay": Replay, "serving": Serving}
