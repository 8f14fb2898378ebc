"""Op times from fitted kernels, with those of another calibration for the ops that no table timed."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from fabricsim.compute.calibration import Calibration, KernelFit
from fabricsim.compute.operators.terms import FORMATS, SHAPES, Term, amounts, total
from fabricsim.compute.ops import Fp4Format, KernelSet, Op, OpPrecision, Precision
from fabricsim.compute.same_work import same_work
from fabricsim.compute.timing import RANGE_MARGIN, Routing, Times, scaling_note
from fabricsim.spec.accelerator import Accelerator

# Sizes that only count work, so that time goes on in proportion to them past what was measured.
_PROPORTIONAL = ("m", "requests", "new_tokens", "kv_heads", "experts_read", "rows", "tokens")


class KernelChoice(NamedTuple):
    """Which of a calibration's fits apply."""

    # None takes the fastest of all engines'.
    engine: str | None = None
    fp4_scales: Fp4Format = "nvfp4"


class FittedTimes:
    def __init__(
        self,
        calibration: Calibration,
        accelerator: Accelerator,
        kernels: KernelSet,
        choice: KernelChoice,
        base: Callable[[KernelSet], Times],
    ) -> None:
        self._calibration, self._accelerator, self._choice = calibration, accelerator, choice
        self._base = base(kernels)
        self._fused = self._base if kernels == "fused" else base("fused")
        self._fits, self._notes, self._unfitted = cache(self._choose), dict[str, str](), set[str]()
        self.time_ps = lru_cache(maxsize=2**16)(self._time_ps)
        self.in_step_ps, self.measured_kinds = self._base.in_step_ps, self._base.measured_kinds
        self.scaled_from = calibration.gpu if scaling_note(calibration, accelerator) else None
        engines = sorted({fit.engine for fit in calibration.fits if fit.engine})
        if choice.engine and engines and choice.engine not in engines:
            self._notes["engine"] = (
                f"the calibration of {calibration.gpu} has no kernels of {choice.engine}, so the fastest of "
                f"{', '.join(engines)} stand in; `engine.operators` chooses one"
            )

    @property
    def notes(self) -> dict[str, str]:
        """That the base is of another GPU matters only where it times more than the small ops between products."""
        notes = {key: note for key, note in self._base.notes.items() if key != "gpu"} | self._notes
        if self._unfitted and (source := self._base.scaled_from):
            kinds, gpu = " and ".join(sorted(self._unfitted)), self._calibration.gpu
            notes[f"base of {gpu}"] = f"no table has {kinds} on {gpu}: times are scaled from {source}"
        return notes

    def _choose(self, kind: str, wanted: OpPrecision, dispatched: bool) -> list[tuple[KernelFit, dict[Term, float]]]:
        """The fits that may run such an op, each with its costs on this accelerator."""
        precision = wanted.removesuffix("-block")
        scales = {"fp8-block": "block", "fp4": self._choice.fp4_scales}.get(wanted, "tensor")
        fits = [
            fit
            for fit in self._calibration.fits
            if (fit.op, FORMATS[fit.number_format].precision) == (kind, precision) and fit.dispatched <= dispatched
        ]
        if not fits and kind in SHAPES:
            self._unfitted.add(f"{precision} {kind}")
        if scales == "int4":
            # No table times integers. They are unpacked to BF16, as in the kernels that do so with MXFP4.
            return self._with_costs([fit for fit in fits if FORMATS[fit.number_format].computes == "bf16"] or fits)
        alike = [fit for fit in fits if FORMATS[fit.number_format].scales == scales] or fits
        # An engine whose own kernel was not timed runs the fastest that can, and block scales may all be the same.
        if scales == "tensor" and self._choice.engine and self._choice.engine not in {fit.engine for fit in alike}:
            return self._with_costs(fits)
        fits = alike
        fits += self._for_narrower_weights(fits) if dispatched else []
        fits = [fit for fit in fits if fit.engine == self._choice.engine] or fits
        return self._with_costs(fits)

    def _with_costs(self, fits: Sequence[KernelFit]) -> list[tuple[KernelFit, dict[Term, float]]]:
        return [(fit, self._scaled_costs_ns(fit)) for fit in fits]

    def _for_narrower_weights(self, fits: Sequence[KernelFit]) -> list[KernelFit]:
        """DeepGEMM's kernel for dispatched rows was timed on FP8 weights, and takes MXFP4 ones in the same products."""
        if not any(fit.number_format == "w4a8" for fit in fits):
            return []
        timed = (fit for fit in self._calibration.fits if fit.dispatched and fit.number_format == "fp8_block")
        return [fit.model_copy(update={"number_format": "w4a8"}) for fit in timed]

    def _scaled_costs_ns(self, fit: KernelFit) -> dict[Term, float]:
        """Launches and serial work take as long on any accelerator."""
        accelerator, sheet = self._accelerator, self._calibration.datasheet
        if note := scaling_note(self._calibration, accelerator):
            self._notes["gpu"] = note
        precision, _, computes, _ = FORMATS[fit.number_format]
        if not accelerator.flops(precision) and fit.op in ("gemm", "experts"):
            self._notes["unpack"] = f"{accelerator.name} has no {precision.upper()} arithmetic: GEMMs compute in BF16"
        traffic = sheet.memory_bandwidth_Bps / accelerator.memory_bandwidth_Bps
        factors = {
            **dict.fromkeys(("memory", "inputs", "outputs"), traffic),
            "arithmetic": sheet.rate(computes) / self._rate(computes),
            "softmax": sheet.bf16_flops / accelerator.bf16_flops,
        }
        return {term: cost_ns * factors.get(term, 1) for term, cost_ns in fit.costs_ns.items()}

    def _rate(self, precision: Precision) -> float:
        return self._accelerator.flops(precision) or self._accelerator.bf16_flops

    def _fitted_ps(self, fit: KernelFit, costs_ns: dict[Term, float], shape: tuple[int, ...], flops: float) -> int:
        for name, size, largest in zip(SHAPES[fit.op], shape, fit.largest, strict=True):
            if size > RANGE_MARGIN * largest and name not in _PROPORTIONAL:
                note = f"{fit.op} times are extrapolated: `{name}` goes past {largest:,}, the largest that was measured"
                self._notes.setdefault(fit.op, note)
        parts_ns = {term: costs_ns[term] * amount for term, amount in amounts(fit.op, fit.number_format, shape).items()}
        return self.in_step_ps(total(parts_ns, fit.overlap), flops / self._rate(FORMATS[fit.number_format].computes))

    def _in_kernel_set(self, time_ps: int, ops: Sequence[Op]) -> int:
        """Tables time fused kernels. Another set keeps the ratio to them that our own kernels have."""
        if self._base is self._fused:
            return time_ps
        return round(time_ps * sum(map(self._base.time_ps, ops)) / sum(map(self._fused.time_ps, ops)))

    def _time_ps(self, op: Op) -> int:
        if op.kind == "sparse_mla_decode":
            # Tables time dense MLA, and our own kernels give what gathering adds to it.
            dense = same_work(op)
            return round(self.time_ps(dense) * self._base.time_ps(op) / self._base.time_ps(dense))
        if op.kind in ("index_scores", "state_update"):
            self._unfitted.add(op.kind)
        if not (fits := self._fits(op.kind, op.precision, False)):
            return self._base.time_ps(op)
        return self._in_kernel_set(min(self._fitted_ps(*fit, op.shape, op.work()[0]) for fit in fits), [op])

    def experts_ps(self, ops: Sequence[Op], routing: Routing) -> int:
        products = [op for op in ops if op.kind in ("gemm", "grouped_gemm")]
        if not (fits := self._fits("experts", products[0].precision, routing.dispatched)):
            return self._base.experts_ps(ops, routing)
        first, weights = products[0].sizes, sum(op.sizes["n"] * op.sizes["k"] for op in products)
        rows, times_ps = first["m"], []
        for fit, costs_ns in fits:
            tokens = round(rows * routing.tokens_per_row)
            if routing.dispatched and not fit.dispatched:
                # It was timed on the whole group's tokens, and a dispatch gives it only its own.
                tokens = min(tokens, rows)
            shape = first.get("groups", 1), rows, tokens, first["k"], weights
            # The other kernels start from tokens, and so permute them themselves.
            permutation_ps = self._fused.time_ps(routing.permutation) if routing.permutation and fit.dispatched else 0
            times_ps.append(self._fitted_ps(fit, costs_ns, shape, 2 * rows * weights) + permutation_ps)
        return self._in_kernel_set(min(times_ps), ops)
