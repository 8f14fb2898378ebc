"""The workload files of `kind: traffic` and `kind: replay`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.algorithm import RequestedAlgorithm
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.experts import ExpertSettings
from fabricsim.spec.library import Direction, Library
from fabricsim.spec.ranks import Ranks
from fabricsim.spec.units import Count, Probability, Rate, Size, Time


class Traffic(Spec):
    name: str
    kind: Literal["traffic"]
    pattern: Literal["pair", "incast", "permutation", "all-to-all"] | None = None
    ranks: Count | None = None
    # Of an incast: its first ranks, which the others send to in turn.
    receivers: Count = 1
    size_bytes: Size | None = Field(default=None, le=2**42)
    file: Path | None = None
    # The file's own title for any of ours.
    columns: dict[str, str] = Field(default_factory=dict, max_length=64)
    direction: Direction = "push"
    # The pace at which each GPU issues the stores or loads of the flows that it starts together.
    issue_rate_Bps: Rate | None = None
    # The pattern's flows come again and again, at random, and offer its busiest port this share of its line rate.
    load: Probability | None = Field(default=None, ge=1e-6)
    # How long they keep coming. In a mix, by default until the other jobs have ended.
    duration_ps: Time | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.pattern is None) == (self.file is None):
            raise KeyProblem("pattern", "give either a pattern, such as 'incast', or a `file` of flows")
        if self.file and self.size_bytes is not None:
            raise KeyProblem("size", "goes with a `pattern`; a `file` gives each flow's own, so remove this")
        if self.columns and not self.file:
            raise KeyProblem("columns", "goes with a `file` of flows; remove it")
        if self.pattern and self.size_bytes is None:
            raise KeyProblem("size", "missing; add the bytes per flow, as in 'size: 1 MiB'")
        if self.receivers > 1 and self.pattern != "incast":
            raise KeyProblem("receivers", "goes with `pattern: incast`; remove it")
        if self.load and self.file:
            raise KeyProblem("load", "goes with a `pattern`; a `file` gives each flow's own start, so remove this")
        if self.load and not self.size_bytes:
            raise KeyProblem("size", "empty flows make no load; give a size such as 1 MiB")
        if self.duration_ps and not self.load:
            raise KeyProblem("duration", "goes with a `load`; add one, as in 'load: 30%'")
        return self

    @property
    def is_endless(self) -> bool:
        return bool(self.load and not self.duration_ps)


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
