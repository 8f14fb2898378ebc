"""Fitting the costs of a kernel's terms to its timings, and scoring them on shapes that the fit did not see."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from fabricsim.compute.calibration import Datasheet, KernelFit
from fabricsim.compute.operators.tables import Timing
from fabricsim.compute.operators.terms import FORMATS, Term, amounts, total
from fabricsim.compute.ops import Op
from fabricsim.topology.plane import Floats

LEAST_SHAPES, FOLDS = 12, 3
# No kernel takes this long over its smallest shape. Such a time is the host's, launching it outside a graph.
_HOST_BOUND_NS = {"gemm": 50e3, "batched_gemm": 50e3}
_FAR_SLOWER = 1.25
# Errors beyond this, as a logarithm, count for less, so that a few odd rows do not bend the fit.
_USUAL_ERROR = 0.08
# A weak pull towards usual values settles the costs that a narrow table leaves open.
_PULL, _USUAL_SHARES, _USUAL_OVERLAP, _MOST_OVERLAP = 0.02, {"memory": 0.85, "arithmetic": 0.65}, 2.5, 8.0


class Fitted(NamedTuple):
    fit: KernelFit
    timings: list[Timing]
    # Predicted over measured, less 1, by the fit that left that timing's family out. NaN if there is one family.
    errors: Floats


def _peak_costs_ns(timing: Timing, sheet: Datasheet) -> dict[Term, float]:
    rate = sheet.rate(FORMATS[timing.number_format].computes)
    return {"memory": 1e9 / sheet.memory_bandwidth_Bps, "arithmetic": 1e9 / rate}


class _Problem:
    """Unknowns are logarithms: of each term's cost, and then of the overlap."""

    def __init__(self, timings: Sequence[Timing], sheet: Datasheet, included_ns: Callable[[Op], float]) -> None:
        rows = [amounts(each.op, each.number_format, each.shape) for each in timings]
        self.terms = list(rows[0])
        self._amounts = np.array([list(row.values()) for row in rows], float).T
        self._included_ns = np.array([sum(map(included_ns, each.includes)) for each in timings], float)
        self.times_ns = np.array([each.time_ns for each in timings])
        self._peaks_ns = _peak_costs_ns(timings[0], sheet)

    def predict_ns(self, unknowns: Floats, rows: np.ndarray) -> Floats:
        parts = np.exp(unknowns[:-1, None]) * self._amounts[:, rows]
        own_ns = total(dict(zip(self.terms, parts, strict=True)), np.exp(unknowns[-1]))
        return np.asarray(self._included_ns[rows] + own_ns)

    def solve(self, rows: np.ndarray) -> Floats:
        # A term that took a whole row's time would cost this much.
        whole_ns = (self.times_ns[rows] / self._amounts[:, rows]).min(axis=1)
        usual, least = whole_ns / 10, whole_ns / 1e4
        for place, term in enumerate(self.terms):
            if term in self._peaks_ns:
                usual[place], least[place] = self._peaks_ns[term] / _USUAL_SHARES[term], self._peaks_ns[term]
        start = np.log([*usual, _USUAL_OVERLAP])

        def residuals(unknowns: Floats) -> Floats:
            errors = np.log(self.predict_ns(unknowns, rows) / self.times_ns[rows])
            return np.concatenate([errors, _PULL * (unknowns - start)])

        bounds = np.log([*least, 0.5]), np.log([*(usual * 1e3), _MOST_OVERLAP])
        found = least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-5)
        return np.asarray(found.x)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _fit(timings: list[Timing], sheet: Datasheet, included_ns: Callable[[Op], float]) -> Fitted:
    problem, first = _Problem(timings, sheet, included_ns), timings[0]
    families = sorted({each.family for each in timings})
    folds = np.array([families.index(each.family) % FOLDS for each in timings])
    held_out_ns, errors = np.full(len(timings), np.nan), {}
    if len(families) > 1:
        for fold in set(folds.tolist()):
            held_out_ns[folds == fold] = problem.predict_ns(problem.solve(folds != fold), folds == fold)
        median, worse = np.percentile(abs(held_out_ns / problem.times_ns - 1), [50, 90])
        errors = {"median_error": round(median, 3), "p90_error": round(worse, 3)}
    *costs_ns, overlap = map(_rounded, np.exp(problem.solve(folds >= 0)))
    fit = KernelFit(
        op=first.op,
        number_format=first.number_format,
        engine=first.engine or None,
        dispatched=first.dispatched,
        costs_ns=dict(zip(problem.terms, costs_ns, strict=True)),
        overlap=overlap,
        largest=tuple(map(max, zip(*(each.shape for each in timings), strict=True))),
        shapes=len(timings),
        **errors,
    )
    return Fitted(fit, timings, held_out_ns / problem.times_ns - 1)


def _is_possible(timing: Timing, sheet: Datasheet) -> bool:
    """Attention's amounts hold padding that a kernel may avoid, so only products are checked."""
    flops = amounts(timing.op, timing.number_format, timing.shape)["arithmetic"]
    return timing.op not in ("gemm", "experts") or timing.time_ns > flops * _peak_costs_ns(timing, sheet)["arithmetic"]


def _host_bound(timings: list[Timing]) -> bool:
    """Whether one of its kernels never ran quickly, even on a shape that needs next to no time."""
    small = [each for each in timings if amounts(each.op, each.number_format, each.shape).get("memory", 0) < 2**23]
    quickest_ns = [min(each.time_ns for each in small if each.kernel == name) for name in {t.kernel for t in small}]
    return max(quickest_ns, default=0) > _HOST_BOUND_NS.get(timings[0].op, np.inf)


def _far_slower(fitted: Sequence[Fitted]) -> list[str]:
    """Engines' products share their libraries, so one that is far behind may have been timed with something else."""
    gemms, notes = [each for each in fitted if each.fit.op == "gemm"], []
    for fit, timings, _ in gemms:
        others_ns: dict[tuple[int, ...], float] = {}
        for other in (each for each in gemms if each.fit.number_format == fit.number_format and each.fit is not fit):
            for each in other.timings:
                others_ns[each.shape] = min(each.time_ns, others_ns.get(each.shape, np.inf))
        ratios = [each.time_ns / others_ns[each.shape] for each in timings if each.shape in others_ns]
        if len(ratios) >= LEAST_SHAPES and (ratio := np.median(ratios)) > _FAR_SLOWER:
            notes.append(
                f"{fit.engine} {fit.number_format} gemm takes {ratio:.1f} times as long as the other engines' at the "
                "median; if its served models do not, remove those rows, and the others' kernels will stand in"
            )
    return notes


def fit_kernels(
    timings: Iterable[Timing], sheet: Datasheet, included_ns: Callable[[Op], float]
) -> tuple[list[Fitted], list[str]]:
    """A fit for each engine, kind and format, and what was left out. Of an engine's kernels, the fastest counts."""
    series: dict[tuple[str, str, str, bool], list[Timing]] = {}
    for each in timings:
        series.setdefault((each.op, each.number_format, each.engine, each.dispatched), []).append(each)
    fitted, notes = [], []
    for (op, number_format, engine, _), rows in sorted(series.items()):
        label = " ".join(filter(None, (engine, number_format, op)))
        possible = [each for each in rows if _is_possible(each, sheet)]
        if impossible := len(rows) - len(possible):
            notes.append(f"{label}: {impossible} rows are left out, being faster than the peak rate of {sheet.name}")
        slowest_first = sorted(possible, key=lambda each: -each.time_ns)
        fastest = sorted({(each.shape, each.family): each for each in slowest_first}.values(), key=lambda t: t.shape)
        if len(fastest) < LEAST_SHAPES:
            notes.append(f"{label} is left out: it has {len(fastest)} shapes, and a fit needs {LEAST_SHAPES}")
        elif _host_bound(possible):
            notes.append(f"{label} is left out: its smallest shapes are so slow that the host must have been timed")
        else:
            fitted.append(_fit(fastest, sheet, included_ns))
    return fitted, notes + _far_slower(fitted)
