"""Where a serving workload keeps the KV caches of contexts that wait, as an agent's do for its tools."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.link import Delay
from fabricsim.spec.units import Count, Rate, Size


class Offload(Spec):
    # `host`: the memory beside each GPU, which only that GPU can read. `store`: servers on the network, which all can.
    to: Literal["host", "store"]
    # For the host, of each GPU. For a store, in all.
    capacity_bytes: Size | None = Field(default=None, gt=0)
    # Each way: of a GPU's link to its host, or of the memory or drives behind each port of a store.
    bandwidth_Bps: Rate | None = None
    # Before the first byte of a read or write.
    latency_ps: Delay = 0
    # A store takes the places of the job's last GPUs, so many of them. By default, as many as `parallel.tp`.
    ports: Count | None = Field(default=None, le=4096)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ports and self.to == "host":
            raise KeyProblem("ports", "are a store's, and host memory is not on the network; remove this key")
        return self
