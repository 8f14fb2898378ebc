"""An op's time on an accelerator, from a calibration that may have been measured on another."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, get_args

import numpy as np

from fabricsim.compute.calibration import Calibration, Load
from fabricsim.compute.curve import Curve, fit_curve, tiled_work
from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op, OpPrecision, Precision
from fabricsim.compute.same_work import OPTIONAL_KINDS, same_work
from fabricsim.neighbours import from_neighbour
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import PS_PER_NS, ceil_div

# A size this many times the largest measured one earns a warning.
RANGE_MARGIN = 2


class Routing(NamedTuple):
    """How rows reach a GPU's experts."""

    dispatched: bool
    # The whole group's tokens for each of this GPU's rows, at an even load.
    tokens_per_row: float
    # The op that copies a dispatch's tokens to their experts' rows, unless the dispatch does that itself.
    permutation: Op | None = None


class Times(Protocol):
    # The kinds of op that were timed on a GPU.
    measured_kinds: frozenset[str]
    # The GPU that they were timed on, if that is not the accelerator.
    scaled_from: str | None

    @property
    def notes(self) -> dict[str, str]:
        """Warnings about the ops asked for so far, by their subject."""

    @property
    def time_ps(self) -> Callable[[Op], int]: ...

    @property
    def in_step_ps(self) -> Callable[[float, float], int]:
        """From a kernel's time alone in nanoseconds, and the seconds that its FLOPs take at the peak rate."""

    def experts_ps(self, ops: Sequence[Op], routing: Routing) -> int:
        """The ops of one layer's routed experts together, since engines run them as one."""


def scaling_note(calibration: Calibration, accelerator: Accelerator) -> str | None:
    sheet = calibration.datasheet
    keys = ["memory_bandwidth_Bps", "bf16_flops", "fp8_flops", *(["fp4_flops"] if calibration.fits else [])]
    if all(getattr(accelerator, key) == getattr(sheet, key) for key in keys):
        return None
    return f"kernel times on {accelerator.name} are scaled by datasheet from {calibration.gpu}"


class _Scaled(NamedTuple):
    curve: Curve
    # The op's FLOPs and bytes count this many times on the measured GPU.
    flops: float
    traffic: float
    # The accelerator's peak for it, in FLOP/s.
    rate: float


def _coarse(size: int) -> int:
    """Rounded up to five significant bits, so that nearby shapes share a cached correction."""
    spare_bits = size.bit_length() - 5
    return size if spare_bits <= 0 else ceil_div(size, 1 << spare_bits) << spare_bits


def _slowdown(loads: list[Load]) -> tuple[float, float]:
    """In a whole step, ops take this many times their time alone, plus this share of their arithmetic at peak rate.

    The first covers cold instruction caches. The second is the clock falling once matrix work reaches the power limit.
    """
    rows = [(load.alone_ns / load.time_ns, load.arithmetic_ns / load.time_ns) for load in loads]
    # A weak pull towards no slowdown settles what a few loads leave open.
    terms, wanted = np.array([*rows, (0.05, 0), (0, 0.05)]), np.array([*[1] * len(rows), 0.05, 0])
    factor, share = np.linalg.lstsq(terms, wanted)[0]
    return round(float(factor), 4), max(0.0, round(float(share), 4))


def _points_of(calibration: Calibration, kernels: KernelSet) -> dict[tuple[str, OpPrecision], dict[Op, float]]:
    """The nanoseconds of each op that was measured, in the fastest kernel of this set."""
    sets, points = get_args(KernelSet), dict[tuple[str, OpPrecision], dict[Op, float]]()
    usable = {name for name, first in calibration.implementations.items() if sets.index(first) <= sets.index(kernels)}
    for measurement in calibration.measurements:
        if times := [ns for name, ns in measurement.time_ns.items() if name in usable]:
            points.setdefault((measurement.op, measurement.precision), {})[measurement.key] = min(times)
    return points


class OpTimes:
    def __init__(self, calibration: Calibration, accelerator: Accelerator, kernels: KernelSet) -> None:
        self._calibration, self._accelerator = calibration, accelerator
        self._points = from_neighbour("points", 4, (calibration, kernels), lambda: _points_of(calibration, kernels))
        alike = [load for load in calibration.loads if (load.kernels == "unfused") == (kernels == "unfused")]
        self._factor, self._throttle = _slowdown(alike or list(calibration.loads))
        self._scaled: dict[tuple[str, OpPrecision], _Scaled] = {}
        self.notes: dict[str, str] = {}
        self._correction = lru_cache(maxsize=2**14)(self._correction_within_range)
        self.time_ps = lru_cache(maxsize=2**16)(self._time_ps)
        self.measured_kinds = frozenset(row.op for row in calibration.measurements if row.time_ns)
        self.scaled_from = None
        if note := scaling_note(calibration, accelerator):
            self.notes["gpu"], self.scaled_from = note, calibration.gpu

    def _scale(self, kind: str, wanted: OpPrecision) -> _Scaled:
        precision: Precision = "fp8" if wanted == "fp8-block" else wanted
        accelerator, sheet = self._accelerator, self._calibration.datasheet
        # Only GEMMs compute in FP4. Hardware without a format unpacks it and computes in BF16.
        is_gemm = kind.endswith("gemm")
        rate = accelerator.flops("fp8" if precision == "fp4" and not is_gemm else precision)
        measured: OpPrecision = "fp8" if precision != "bf16" and rate and (kind, "fp8") in self._points else "bf16"
        if (kind, measured) not in self._points:
            measured = "fp8"
        # A calibration or a kernel set without block-scaled kernels lends those with one scale for each tensor.
        if measured == "fp8" and wanted == "fp8-block" and (kind, wanted) in self._points:
            measured = wanted
        if not (points := self._points.get((kind, measured))):
            raise InputError(f"the calibration of {self._calibration.gpu} has no {kind}; finish `fabricsim calibrate`")
        if precision == "fp4":
            self.notes["fp4"] = "FP4 kernel times are scaled by datasheet from those measured in FP8 and BF16"
        if is_gemm and rate is None:
            self.notes["unpack"] = f"{accelerator.name} has no {precision.upper()} arithmetic: GEMMs compute in BF16"
        rate = rate if is_gemm and rate else accelerator.bf16_flops
        traffic = sheet.memory_bandwidth_Bps / accelerator.memory_bandwidth_Bps
        return _Scaled(fit_curve(tuple(points.items())), sheet.flops(kind, measured) / rate, traffic, rate)

    def _correction_within_range(self, kind: str, precision: OpPrecision, shape: tuple[int, ...]) -> float:
        curve = self._scaled[kind, precision].curve
        for name, size, largest in zip(DIMENSIONS[kind], shape, curve.largest, strict=True):
            if size > RANGE_MARGIN * largest:
                note = f"{kind} times are extrapolated: `{name}` goes past {largest:,}, the largest that was measured"
                self.notes.setdefault(kind, note)
        return curve.correction(shape)

    def _time_ps(self, op: Op) -> int:
        kind, shape, precision = op
        if kind in OPTIONAL_KINDS and kind not in self.measured_kinds:
            lacking = ", ".join(each for each in OPTIONAL_KINDS if each not in self.measured_kinds)
            note = f"the calibration of {self._calibration.gpu} lacks {lacking}, so ops of the same work stand in"
            self.notes["same work"] = f"{note}; `fabricsim calibrate` adds them"
            return self.time_ps(same_work(op))
        if (kind, precision) not in self._scaled:
            self._scaled[kind, precision] = self._scale(kind, precision)
        curve, flops_scale, traffic_scale, rate = self._scaled[kind, precision]
        flops, traffic_bytes = tiled_work(op)
        correction = self._correction(kind, precision, tuple(map(_coarse, shape)))
        alone_ns = curve.roofline_ns(flops * flops_scale, traffic_bytes * traffic_scale) * correction
        return self.in_step_ps(alone_ns, op.work()[0] / rate)

    def in_step_ps(self, alone_ns: float, arithmetic_s: float) -> int:
        return round((alone_ns * self._factor + arithmetic_s * 1e9 * self._throttle) * PS_PER_NS)

    def experts_ps(self, ops: Sequence[Op], routing: Routing) -> int:
        return sum(map(self.time_ps, [*ops, routing.permutation] if routing.permutation else ops))
