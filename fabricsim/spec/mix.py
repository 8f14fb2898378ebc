"""The workload file of `kind: mix`: several jobs on one fabric."""

from collections import Counter
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.ranks import Ranks
from fabricsim.spec.serving import Serving
from fabricsim.spec.units import Time
from fabricsim.spec.workload import Replay, Traffic

MAX_JOBS = 1024

Placement = Literal["packed", "spread"]


class MixJob(Spec):
    name: str = Field(min_length=1, max_length=200)
    workload: Traffic | Replay | Serving = Field(discriminator="kind")
    # In the order of its ranks. Without them, `placement` chooses.
    gpus: Ranks | None = None
    placement: Placement | None = None
    start_ps: Time = 0
    # Of its collectives, and of flows that name none.
    traffic_class: str | None = Field(default=None, alias="class")

    @field_validator("name", mode="before")
    @classmethod
    def _number_as_name(cls, name: object) -> object:
        return str(name) if type(name) is int else name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gpus and self.placement:
            raise KeyProblem("placement", "chooses GPUs, and `gpus` lists them; remove one of the two")
        if twice := [gpu for gpu, count in Counter(self.gpus or ()).items() if count > 1]:
            raise KeyProblem("gpus", f"lists GPU {twice[0]} twice; give each rank a GPU of its own")
        return self

    @property
    def is_background(self) -> bool:
        """Whether it goes on for as long as other jobs do."""
        return isinstance(self.workload, Traffic) and self.workload.is_endless


class Mix(Spec):
    name: str
    kind: Literal["mix"]
    jobs: tuple[MixJob, ...] = Field(max_length=MAX_JOBS)
    # For the jobs that give neither their own nor `gpus`.
    placement: Placement = "packed"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.jobs:
            raise KeyProblem("jobs", "holds none; add one, as in '- {name: chat, workload: llama-70b-chat}'")
        if all(job.is_background for job in self.jobs):
            raise KeyProblem("jobs", "are all background traffic, so nothing ends the run; give one a `duration`")
        return self


Workload = Traffic | Replay | Serving | Mix
