"""An accelerator's datasheet."""

from pydantic import Field, field_validator

from fabricsim.spec import presets
from fabricsim.spec.base import Spec
from fabricsim.spec.errors import suggest
from fabricsim.spec.units import Flops, Rate, Size


class Accelerator(Spec):
    name: str = "custom"
    # The preset whose measured kernels and library costs it scales from. By default, the nearest by its numbers.
    like: str | None = None
    memory_bytes: Size = Field(gt=0)
    memory_bandwidth_Bps: Rate
    bf16_flops: Flops = Field(gt=0)
    fp8_flops: Flops | None = Field(default=None, gt=0)
    fp4_flops: Flops | None = Field(default=None, gt=0)

    @field_validator("like")
    @classmethod
    def _a_preset(cls, name: str | None) -> str | None:
        if name is not None and name.lower() not in (names := presets.preset_names("accelerator")):
            raise ValueError(f"'{name[:80]}' is not an accelerator preset; {suggest(name, names)}")
        return name and name.lower()

    def flops(self, precision: str) -> float | None:
        """Peak FLOP/s at this precision, or None if the accelerator cannot compute in it."""
        return {"bf16": self.bf16_flops, "fp8": self.fp8_flops, "fp4": self.fp4_flops}[precision]
