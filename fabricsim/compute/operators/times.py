"""Op times from fitted kernels, with those of another calibration for the ops that no table timed."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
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


class _Runners(NamedTuple):
    """The formats of the timed kernels that can run one format."""

    own: tuple[str, ...]
    # They stand in where none of its own was timed.
    others: tuple[str, ...] = ()
    # Whether those compute it as it is. An engine that was timed on none of its own then takes the fastest of both.
    others_are_exact: bool = False
    # False if no engine was timed on it, so that all take the fastest.
    by_engine: bool = True


_MXFP4 = ("mxfp4", "w4a8", "w4a16")
_RUNNERS = {
    "bf16": _Runners(("bf16",)),
    # Block scales may all be the same.
    "fp8": _Runners(("fp8",), ("fp8_block",), others_are_exact=True),
    "fp8-block": _Runners(("fp8_block",), ("fp8",)),
    "nvfp4": _Runners(("nvfp4",), _MXFP4),
    "mxfp4": _Runners(_MXFP4, ("nvfp4",)),
    # No table times integers. They are unpacked to BF16, as in the kernels that do so with MXFP4.
    "int4": _Runners(("w4a16",), ("nvfp4", "mxfp4", "w4a8"), by_engine=False),
}


def _with_lent(fits: Sequence[KernelFit]) -> list[KernelFit]:
    """DeepGEMM's kernel for dispatched rows was timed on FP8 weights. Where the GPU can, it takes MXFP4 ones too."""
    can = any((fit.op, fit.number_format) == ("experts", "w4a8") for fit in fits)
    timed = [fit for fit in fits if can and fit.dispatched and fit.number_format == "fp8_block"]
    return [*fits, *(fit.model_copy(update={"number_format": "w4a8"}) for fit in timed)]


class _Kernel(NamedTuple):
    """A fit on this accelerator."""

    fit: KernelFit
    costs_ns: dict[Term, float]
    # The peak for its products, in FLOP/s.
    rate: float
    # Places in its shape, each with the size past which it earns a warning.
    limits: list[tuple[int, int]]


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

    def _choose(self, kind: str, wanted: OpPrecision, dispatched: bool) -> list[_Kernel]:
        """The fits that may run such an op."""
        runners, engine = _RUNNERS[self._choice.fp4_scales if wanted == "fp4" else wanted], self._choice.engine
        timed = [fit for fit in _with_lent(self._calibration.fits) if fit.op == kind and fit.dispatched <= dispatched]
        own, others = ([fit for fit in timed if fit.number_format in each] for each in (runners.own, runners.others))
        if not (fits := own or others) and kind in SHAPES:
            self._unfitted.add(f"{wanted.removesuffix('-block')} {kind}")
        if engine and engine not in {fit.engine for fit in fits}:
            fits = own + others if runners.others_are_exact else fits
        elif runners.by_engine:
            fits = [fit for fit in fits if fit.engine == engine] or fits
        return list(map(self._kernel, fits))

    def _kernel(self, fit: KernelFit) -> _Kernel:
        names, rate = SHAPES[fit.op], self._rate(FORMATS[fit.number_format].computes)
        limits = [(at, RANGE_MARGIN * most) for at, most in enumerate(fit.largest) if names[at] not in _PROPORTIONAL]
        return _Kernel(fit, self._scaled_costs_ns(fit), rate, limits)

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

    def _fitted_ps(self, kernel: _Kernel, shape: tuple[int, ...], flops: float) -> int:
        fit, costs_ns, rate, limits = kernel
        for at, limit in limits:
            if shape[at] > limit:
                past = f"`{SHAPES[fit.op][at]}` goes past {fit.largest[at]:,}, the largest that was measured"
                self._notes.setdefault(fit.op, f"{fit.op} times are extrapolated: {past}")
        parts_ns = {term: costs_ns[term] * amount for term, amount in amounts(fit.op, fit.number_format, shape).items()}
        return self.in_step_ps(total(parts_ns, fit.overlap), flops / rate)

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
        flops = op.work()[0]
        return self._in_kernel_set(min([self._fitted_ps(each, op.shape, flops) for each in fits]), [op])

    def experts_ps(self, ops: Sequence[Op], routing: Routing) -> int:
        products = [op for op in ops if op.kind in ("gemm", "grouped_gemm")]
        if not (fits := self._fits("experts", products[0].precision, routing.dispatched)):
            return self._base.experts_ps(ops, routing)
        first, weights = products[0].sizes, sum(prod(op.shape[-2:]) for op in products)
        rows, times_ps = first["m"], []
        for kernel in fits:
            fit, tokens = kernel.fit, round(rows * routing.tokens_per_row)
            if routing.dispatched and not fit.dispatched:
                # It was timed on the whole group's tokens, and a dispatch gives it only its own.
                tokens = min(tokens, rows)
            shape = first.get("groups", 1), rows, tokens, first["k"], weights
            # The other kernels start from tokens, and so permute them themselves.
            permutation_ps = self._fused.time_ps(routing.permutation) if routing.permutation and fit.dispatched else 0
            times_ps.append(self._fitted_ps(kernel, shape, 2 * rows * weights) + permutation_ps)
        return self._in_kernel_set(min(times_ps), ops)
