"""An accelerator's datasheet."""

from pydantic import Field

from fabricsim.spec.base import Spec
from fabricsim.spec.units import Flops, Rate, Size


class Accelerator(Spec):
    name: str = "custom"
    memory_bytes: Size = Field(gt=0)
    memory_bandwidth_Bps: Rate
    bf16_flops: Flops = Field(gt=0)
    fp8_flops: Flops | None = Field(default=None, gt=0)
    fp4_flops: Flops | None = Field(default=None, gt=0)

    def flops(self, precision: str) -> float | None:
        """Peak FLOP/s at this precision, or None if the accelerator cannot compute in it."""
        return {"bf16": self.bf16_flops, "fp8": self.fp8_flops, "fp4": self.fp4_flops}[precision]
