"""The keys of a workload that say how tokens spread over experts, and experts over GPUs."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.units import Count, Index, Number

# Fitted to the spread of load that TensorRT-LLM's balancer leaves on DeepSeek-R1; see docs/experts.md.
DEFAULT_DRIFT = 0.1
# vLLM's defaults.
DEFAULT_REBALANCE_STEPS = 3000
DEFAULT_WINDOW_STEPS = 1000


class ExpertSettings(Spec):
    # Standard deviation of the logarithm of expert popularity.
    skew: Number = Field(default=0.0, le=5)
    # Recorded tokens for each expert, by layer, in place of `skew`.
    expert_load: Path | None = None
    # The deviation of the part of log popularity that changes with time: within `skew`, or on top of a recording.
    expert_drift: Number | None = Field(default=None, le=5)
    # How long that part lasts.
    expert_drift_steps: Count = Field(default=100, le=10**9)
    redundant_experts: Index = Field(default=0, le=2**14)
    # Experts are balanced if there are redundant ones, or if this is given.
    rebalance_steps: Count | None = Field(default=None, le=10**12)
    # The balancer counts the load of this many steps before each rebalancing.
    rebalance_window_steps: Count | None = Field(default=None, le=10**12)

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.expert_load is None and (self.expert_drift or 0) > self.skew:
            raise KeyProblem("expert_drift", f"is a part of `skew`, which is {self.skew:g}; lower it, or raise `skew`")
        if self.rebalance_window_steps and not self.balances_experts:
            raise KeyProblem(
                "rebalance_window_steps", "nothing is balanced; add `redundant_experts` or `rebalance_steps`"
            )
        return self

    @property
    def balances_experts(self) -> bool:
        return bool(self.redundant_experts or self.rebalance_steps)
