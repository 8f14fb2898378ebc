"""An op's time on an accelerator, from a calibration that may have been measured on another."""

from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np

from fabricsim.compute.calibration import Calibration, Load
from fabricsim.compute.curve import Curve, fit_curve, tiled_work
from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op, OpPrecision, Precision
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import PS_PER_NS, ceil_div

# A size this many times the largest measured one earns a warning.
_RANGE_MARGIN = 2


class _Scaled(NamedTuple):
    curve: Curve
    # The op's FLOPs and bytes count this many times on the measured GPU.
    flops: float
    traffic: float
    # What each of its FLOPs adds in a step that reaches the power limit.
    throttle_ns: float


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


class OpTimes:
    def __init__(self, calibration: Calibration, accelerator: Accelerator, kernels: KernelSet) -> None:
        self._calibration, self._accelerator = calibration, accelerator
        sets = get_args(KernelSet)
        allowed = sets[: sets.index(kernels) + 1]
        self._points: dict[tuple[str, OpPrecision], dict[Op, float]] = {}
        for measurement in calibration.measurements:
            times = [ns for name, ns in measurement.time_ns.items() if calibration.implementations[name] in allowed]
            if times:
                self._points.setdefault((measurement.op, measurement.precision), {})[measurement.key] = min(times)
        alike = [load for load in calibration.loads if (load.kernels == "unfused") == (kernels == "unfused")]
        self._factor, self._throttle = _slowdown(alike or list(calibration.loads))
        self._scaled: dict[tuple[str, OpPrecision], _Scaled] = {}
        self._notes: dict[str, str] = {}
        self._correction = lru_cache(maxsize=2**14)(self._correction_within_range)
        self.time_ps = lru_cache(maxsize=2**16)(self._time_ps)
        sheet = calibration.datasheet
        rates = accelerator.memory_bandwidth_Bps, accelerator.bf16_flops, accelerator.fp8_flops
        if rates != (sheet.memory_bandwidth_Bps, sheet.bf16_flops, sheet.fp8_flops):
            self._notes["gpu"] = f"kernel times on {accelerator.name} are scaled by datasheet from {calibration.gpu}"

    @property
    def warnings(self) -> list[str]:
        return list(self._notes.values())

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
            self._notes["fp4"] = "FP4 kernel times are scaled by datasheet from those measured in FP8 and BF16"
        if is_gemm and rate is None:
            self._notes["unpack"] = f"{accelerator.name} has no {precision.upper()} arithmetic: GEMMs compute in BF16"
        rate = rate if is_gemm and rate else accelerator.bf16_flops
        traffic = sheet.memory_bandwidth_Bps / accelerator.memory_bandwidth_Bps
        return _Scaled(
            fit_curve(tuple(points.items())), sheet.flops(kind, measured) / rate, traffic, self._throttle * 1e9 / rate
        )

    def _correction_within_range(self, kind: str, precision: OpPrecision, shape: tuple[int, ...]) -> float:
        curve = self._scaled[kind, precision].curve
        for name, size, largest in zip(DIMENSIONS[kind], shape, curve.largest, strict=True):
            if size > _RANGE_MARGIN * largest:
                note = f"{kind} times are extrapolated: `{name}` goes past {largest:,}, the largest that was measured"
                self._notes.setdefault(kind, note)
        return curve.correction(shape)

    def _time_ps(self, op: Op) -> int:
        kind, shape, precision = op
        if (kind, precision) not in self._scaled:
            self._scaled[kind, precision] = self._scale(kind, precision)
        curve, flops_scale, traffic_scale, throttle_ns = self._scaled[kind, precision]
        flops, traffic_bytes = tiled_work(op)
        correction = self._correction(kind, precision, tuple(map(_coarse, shape)))
        alone_ns = curve.roofline_ns(flops * flops_scale, traffic_bytes * traffic_scale) * correction
        return round((alone_ns * self._factor + op.work()[0] * throttle_ns) * PS_PER_NS)
