"""A trace's kernel times as they would be on another accelerator. Host gaps stay, and so does the choice of kernels."""

from contextlib import suppress
from typing import get_args

from fabricsim.compute.calibration import shipped
from fabricsim.compute.operators.times import KernelChoice
from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op, OpPrecision
from fabricsim.compute.sources import calibration_name, op_times
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.errors import InputError
from fabricsim.traces.format import Block, Kernel, Trace

# What the smallest kernels take on every GPU that we know of.
_LAUNCH_NS = 2000.0
# The one engine whose attention is in the tables.
_TIMED_EVERYWHERE = "trtllm"


def _op_of(kernel: Kernel) -> Op | None:
    """A captured kernel says what it computes. A profiled one has only a name."""
    sizes = [kernel.shape.get(name) for name in DIMENSIONS.get(kernel.op or "", ("",))]
    shape = tuple(size for size in sizes if isinstance(size, int) and 0 < size < 2**32)
    precisions = [each for each in get_args(OpPrecision) if each == kernel.shape.get("precision", "bf16")]
    return Op(kernel.op, shape, precisions[0]) if kernel.op and precisions and len(shape) == len(sizes) else None


class _Scaler:
    def __init__(self, source: Accelerator, target: Accelerator, kernels: KernelSet) -> None:
        # The ratio must be of GPUs and not of kernels, so where one side has only engines' kernels, both take them.
        fits = (fit for each in (source, target) for fit in shipped(calibration_name(each)).fits)
        choice = KernelChoice(_TIMED_EVERYWHERE if any(fit.engine for fit in fits) else None)
        self.source, self.target = (op_times(each, kernels, choice=choice) for each in (source, target))
        # Without a shape, either limit may be the one that holds, so the lesser gain counts.
        self.speedup = min(
            target.memory_bandwidth_Bps / source.memory_bandwidth_Bps, target.bf16_flops / source.bf16_flops
        )
        self.all_ns = self.shapeless_ns = 0.0

    def _time_ns(self, kernel: Kernel, repeat: int) -> float:
        self.all_ns += repeat * kernel.time_ns
        # A calibration may lack a kind of op, such as a megakernel's.
        with suppress(InputError):
            if op := _op_of(kernel):
                return kernel.time_ns * self.target.time_ps(op) / self.source.time_ps(op)
        self.shapeless_ns += repeat * kernel.time_ns
        return min(kernel.time_ns, _LAUNCH_NS) + max(0, kernel.time_ns - _LAUNCH_NS) / self.speedup

    def block(self, block: Block) -> Block:
        ops = (
            op.model_copy(update={"time_ns": self._time_ns(op, block.repeat)}) if isinstance(op, Kernel) else op
            for op in block.ops
        )
        return block.model_copy(update={"ops": tuple(ops)})


def scaled(trace: Trace, source: Accelerator, target: Accelerator) -> tuple[Trace, list[str]]:
    """Each kernel by the ratio of its predicted times on the two, and the warnings that go with that."""
    recorded = [each for each in get_args(KernelSet) if each == trace.source.details.get("kernels")]
    scaler = _Scaler(source, target, recorded[0] if recorded else "fused")
    programs = tuple(
        program.model_copy(update={"blocks": tuple(map(scaler.block, program.blocks))}) for program in trace.programs
    )
    warnings = [f"the trace's kernel times are scaled from {source.name} to {target.name}"]
    if scaler.shapeless_ns:
        warnings.append(
            f"kernels with {scaler.shapeless_ns / scaler.all_ns:.0%} of the time have no shape that a calibration "
            f"knows, and are taken to run {scaler.speedup:.2f} times as fast, their launch aside"
        )
    return trace.model_copy(update={"programs": programs}), warnings + list(scaler.target.notes.values())
