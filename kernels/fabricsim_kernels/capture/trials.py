"""Trying an op's implementations: each is checked against float32, and the correct ones are timed."""

from collections.abc import Iterable
from math import inf
from typing import Any, NamedTuple

from fabricsim.compute.ops import Op
from fabricsim_kernels import builtin  # noqa: F401  # registers the kernels that ship
from fabricsim_kernels.blockscaled import Activations
from fabricsim_kernels.capture.gpu import Gpu
from fabricsim_kernels.layer import plain
from fabricsim_kernels.operands import Operands, in_float32, make_operands, weight_bytes, with_own_weights
from fabricsim_kernels.registry import Implementation, Unsupported

# Of the error's norm over the result's. Rounding to FP8 alone costs 0.027.
TOLERANCE = {"bf16": 0.02, "fp8": 0.08, "fp8-block": 0.08}
# A timed graph calls the op often enough to move this much, within these limits, and each time on other weights.
_GRAPH_BYTES = 2**29
_CALLS = (2, 16)


class Trial(NamedTuple):
    # Both by implementation.
    time_ns: dict[str, float]
    failures: dict[str, str]


def reference(op: Op, operands: Operands) -> Any:
    return getattr(plain, op.kind)(*in_float32(operands))


def _outputs(result: Any) -> list[Any]:
    parts = result if isinstance(result, tuple) and not isinstance(result, Activations) else (result,)
    return [part.widened() if isinstance(part, Activations) else part for part in parts]


def relative_error(result: Any, expected: Any) -> float:
    """The worst over an op's outputs. Indices must be exact, and NaN counts as infinite."""
    results, references = _outputs(result), _outputs(expected)
    if [getattr(value, "shape", None) for value in results] != [value.shape for value in references]:
        return inf
    worst = 0.0
    for value, wanted in zip(results, references, strict=True):
        if wanted.is_floating_point():
            error = (value.float() - wanted).norm() / wanted.norm().clamp(min=1e-30)
            worst = max(worst, float(error.nan_to_num(inf, inf)))
        elif not (value == wanted).all():
            return inf
    return worst


def _time_ns(gpu: Gpu, implementation: Implementation, copies: list[Operands]) -> float:
    def run() -> None:
        for operands in copies:
            implementation.run(*operands)

    return gpu.cold_time_ns(gpu.graph(run)) / len(copies)


def try_op(gpu: Gpu, op: Op, implementations: Iterable[Implementation], shares: tuple[float, ...] = ()) -> Trial:
    """Raises torch.OutOfMemoryError if the operands or the reference do not fit."""
    if not (implementations := [each for each in implementations if each.serves(op)]):
        return Trial({}, {})
    operands = make_operands(op, gpu.device, shares)
    expected = reference(op, operands)
    flops, traffic_bytes = op.work()
    calls = max(_CALLS[0], min(_CALLS[1], int(_GRAPH_BYTES / max(traffic_bytes, flops / 300))))
    # Weights far larger than L2 stay cold with one copy. Timing never gets the operands, since an op may write to them.
    large = weight_bytes(operands) > 4 * gpu.cache_bytes
    copies = [with_own_weights(operands)] * calls if large else [with_own_weights(operands) for _ in range(calls)]
    trial = Trial({}, {})
    for implementation in implementations:
        try:
            error = relative_error(implementation.run(*with_own_weights(operands)), expected)
            if error > TOLERANCE[op.precision]:
                trial.failures[implementation.name] = f"its result is wrong (relative error {error:.2g})"
            else:
                trial.time_ns[implementation.name] = _time_ns(gpu, implementation, copies)
        except Unsupported as reason:
            if reason.args:
                trial.failures[implementation.name] = str(reason)
        # Anyone's kernel may fail in any way, and the others are still worth trying.
        except Exception as error:
            trial.failures[implementation.name] = f"{type(error).__name__}: {str(error).strip()[:200]}".split("\n")[0]
    return trial
