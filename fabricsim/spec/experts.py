"""The keys of a workload that say how tokens spread over experts, and experts over GPUs."""

from numbers import Integral
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.units import Count, Number

# Fitted to the spread of load that TensorRT-LLM's balancer leaves on DeepSeek-R1; see docs/experts.md.
DEFAULT_DRIFT = 0.1
# vLLM's defaults.
DEFAULT_REBALANCE_STEPS = 3000
DEFAULT_WINDOW_STEPS = 1000
_MOST_SPARE_SLOTS = 2**14


def check_routing(count: int, top_k: int, groups: int, top_groups: int) -> None:
    """For the validator of a model or a trace, whose keys have these names."""
    if top_k > count:
        raise KeyProblem("top_k", f"is more than the {count} experts; lower it")
    if count % groups:
        raise KeyProblem("groups", f"must divide the {count} experts")
    if not top_k * groups / count <= top_groups <= groups:
        raise KeyProblem("top_groups", f"must be at most `groups`, and hold at least {top_k} experts")


def _check_spare_slots(value: object) -> object:
    is_count = not isinstance(value, bool) and isinstance(value, Integral) and 0 <= int(value) <= _MOST_SPARE_SLOTS
    if value != "auto" and not is_count:
        raise ValueError(f"must be `auto` or a whole number from 0 to {_MOST_SPARE_SLOTS}, not '{str(value)[:80]}'")
    return value


def _check_not_a_file(value: object) -> object:
    if isinstance(value, Path) or str(value).lower().endswith((".json", ".csv", ".gz", ".pt", ".safetensors")):
        raise ValueError(f"is a number; give a file of recorded counts as `expert_load`, as in expert_load={value}")
    return value


class ExpertSettings(Spec):
    # Standard deviation of the logarithm of expert popularity.
    skew: Annotated[Number, BeforeValidator(_check_not_a_file)] = Field(default=0.0, le=5)
    # Recorded tokens for each expert, by layer, in place of `skew`.
    expert_load: Path | None = None
    # That file's own title for any of ours.
    expert_load_columns: dict[str, str] = Field(default_factory=dict, max_length=64)
    # The deviation of the part of log popularity that changes with time: within `skew`, or on top of a recording.
    expert_drift: Number | None = Field(default=None, le=5)
    # How long that part lasts.
    expert_drift_steps: Count = Field(default=100, le=10**9)
    # Spare slots in each layer, over all ranks. `auto` is the fewest with which every rank has as many.
    redundant_experts: Annotated[int | Literal["auto"], BeforeValidator(_check_spare_slots)] = 0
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

    def spare_slots(self, experts: int, ranks: int) -> int:
        if ranks == 1:
            return 0
        return ranks - experts % ranks if self.redundant_experts == "auto" else self.redundant_experts

    @property
    def balances_experts(self) -> bool:
        return bool(self.redundant_experts or self.rebalance_steps)
