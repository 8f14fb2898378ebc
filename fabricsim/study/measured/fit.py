"""Fitting a library's parameters to measurements.

Packet runs are too slow for an optimiser's inner loop, so it works on the formula that `auto` uses,
corrected row by row to the simulator's last answer.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from fabricsim.collectives.choice import Candidate, candidates, formula_bytes
from fabricsim.collectives.estimate import Wire, estimate, wires_of
from fabricsim.collectives.plan import Floats
from fabricsim.spec.base import Spec
from fabricsim.spec.library import FREE, Factors, Library
from fabricsim.spec.stand_ins import library_accelerator
from fabricsim.spec.units import PS_PER_S
from fabricsim.study.measured.cases import Case

PROTOCOL_VALUES = ["setup_ps", "peer_ps", "sync_ps", "network_sync_ps", "efficiency", "network_efficiency"]
PROTOCOL_VALUES += ["copy_rate_Bps", "reduce_rate_Bps", "buffer_bytes"]
# Errors past this count linearly, so that one outlier does not pull the rest.
TYPICAL_ERROR = 0.07
# The pull towards the starting values, per factor of e: what the data does not show stays put.
PRIOR = 0.1
MAX_FACTOR = 50.0
CORRECTIONS, ROUNDS = 2, 5


class FittedValue(NamedTuple):
    """A protocol's value; or, with `generation`, one of the factors on it there."""

    protocol: str
    attribute: str
    generation: str = ""

    def of(self, library: Library) -> float:
        holders = library.generations[self.generation].factors if self.generation else library.protocols
        return float(getattr(holders[self.protocol], self.attribute) or 0)


def fitted_values_of(library: Library, protocols: Collection[str]) -> list[FittedValue]:
    """The values to fit: those that the library's file gives these protocols."""
    holders: list[tuple[str, Mapping[str, Spec]]] = [("", library.protocols)]
    holders += [(name, generation.factors) for name, generation in library.generations.items()]
    given = [
        FittedValue(name, attribute, generation)
        for generation, holder in holders
        for name in holder
        for attribute in (Factors.model_fields if generation else PROTOCOL_VALUES)
        if name in protocols and attribute in holder[name].model_fields_set
    ]
    return [each for each in given if each.of(library)]


def with_values(library: Library, values: dict[FittedValue, float]) -> Library:
    protocols = dict(library.protocols)
    generations = {
        name: each.model_copy(update={"factors": dict(each.factors)}) for name, each in library.generations.items()
    }
    for (name, attribute, generation), value in values.items():
        holders: dict[str, Any] = generations[generation].factors if generation else protocols
        whole = attribute.endswith(("_ps", "_bytes"))
        holders[name] = holders[name].model_copy(update={attribute: round(value) if whole else value})
    return library.model_copy(update={"protocols": protocols, "generations": generations})


@dataclass
class _Row:
    accelerator: str
    size_bytes: int
    wires: tuple[Wire, Wire]
    candidates: list[Candidate]
    time_ps: float
    # Simulated over formula, for the candidates that have been simulated.
    corrections: dict[tuple[str, str], float]


class Formula:
    """The measured rows, in the order of their cases, ready to be timed under other values of one library."""

    def __init__(self, cases: Sequence[Case], library: Library) -> None:
        self.rows = [
            _Row(
                library_accelerator(library, case.system.topology.accelerator),
                formula_bytes(operation),
                wires_of(case.gpus, case.system.topology),
                candidates(operation, library, case.system.topology),
                time_s * PS_PER_S,
                {},
            )
            for case in cases
            for operation, time_s in zip(case.operations, case.series.times_s, strict=True)
        ]

    def _timer(self, library: Library) -> Callable[[_Row, Candidate], float]:
        scaled = {name: {"": FREE} | library.on(name).protocols for name in {row.accelerator for row in self.rows}}

        def time_ps(row: _Row, candidate: Candidate) -> float:
            protocol = scaled[row.accelerator][candidate.protocol_name]
            return library.launch_ps + estimate(candidate.load, row.size_bytes, protocol, row.wires).time_ps

        return time_ps

    def choices(self, library: Library) -> list[Candidate]:
        time_ps = self._timer(library)
        return [min(row.candidates, key=lambda each: round(time_ps(row, each))) for row in self.rows]

    def errors(self, library: Library, choices: Sequence[Candidate], rows: Sequence[int]) -> Floats:
        """Logarithms of corrected over measured time."""
        time_ps = self._timer(library)
        chosen = ((self.rows[i], choices[i]) for i in rows)
        ratios = [
            max(1, time_ps(row, choice)) * row.corrections.get(choice[:2], 1) / row.time_ps for row, choice in chosen
        ]
        return np.log(np.array(ratios, dtype=np.float64))

    def correct(self, library: Library, simulated_s: Sequence[float]) -> None:
        time_ps = self._timer(library)
        for row, choice, time_s in zip(self.rows, self.choices(library), simulated_s, strict=True):
            row.corrections[choice[:2]] = time_s * PS_PER_S / max(1.0, time_ps(row, choice))


def _descend(formula: Formula, start: Library, now: Library, parameters: Sequence[FittedValue]) -> Library:
    """One fit with each row held to its present choice, under which its time is smooth."""
    choices, everyone = formula.choices(now), range(len(formula.rows))
    prior = np.log([each.of(start) for each in parameters])
    shares = np.array([each.attribute.endswith("efficiency") and not each.generation for each in parameters])
    lower = np.where(shares, math.log(0.02), prior - math.log(MAX_FACTOR))
    upper = np.where(shares, 0, prior + math.log(MAX_FACTOR))
    touched = [[i for i in everyone if each.protocol in ("all", choices[i].protocol_name)] for each in parameters]

    def library_at(point: Floats) -> Library:
        return with_values(now, dict(zip(parameters, np.exp(point).tolist(), strict=True)))

    def errors(point: Floats, rows: Sequence[int]) -> Floats:
        return formula.errors(library_at(point), choices, rows)

    def slopes(point: Floats) -> Floats:
        here, found, step = errors(point, everyone), np.zeros((len(everyone), len(point))), -1e-3
        for column, rows in enumerate(touched):
            found[rows, column] = (errors(point + step * np.eye(len(point))[column], rows) - here[rows]) / step
        return np.vstack([found, PRIOR * np.eye(len(point))])

    best = least_squares(
        lambda point: np.concatenate([errors(point, everyone), PRIOR * (point - prior)]),
        np.clip(np.log([each.of(now) for each in parameters]), lower + 1e-6, upper - 1e-6),
        slopes,
        (lower, upper),
        loss="soft_l1",
        f_scale=TYPICAL_ERROR,
        ftol=1e-3,
        max_nfev=20,
    )
    return library_at(best.x)


def _loss(formula: Formula, library: Library) -> float:
    errors = formula.errors(library, formula.choices(library), range(len(formula.rows)))
    return float(np.hypot(errors, TYPICAL_ERROR).sum())


def fit(
    cases: Sequence[Case],
    library: Library,
    parameters: Sequence[FittedValue],
    simulate: Callable[[Sequence[Case]], Sequence[float]] | None = None,
) -> Library:
    """`simulate` gives every row's time in seconds; without it the formula stands uncorrected."""
    formula, best = Formula(cases, library), library
    for _ in range(CORRECTIONS if simulate else 1):
        if simulate:
            formula.correct(best, simulate([replace(case, library=best) for case in cases]))
        now = best
        # New values change what `auto` picks, which can undo a step: keep the best.
        for _ in range(ROUNDS):
            now = _descend(formula, library, now, parameters)
            best = min(best, now, key=lambda each: _loss(formula, each))
    return best
