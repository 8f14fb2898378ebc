"""Error bars for a comparison: every topology is run again under joint draws of the assumed inputs."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from fabricsim.interruption import interrupted
from fabricsim.results.comparison import Comparison
from fabricsim.results.metrics import Run, measure
from fabricsim.results.uncertainty import (
    ENOUGH_DRAWS,
    DrawnInput,
    DrawnRun,
    Driver,
    Uncertainty,
    drawn_gap,
    gap_with_bar,
)
from fabricsim.spec.errors import InputError, SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario
from fabricsim.study.assumptions import Assumption, assumptions
from fabricsim.study.batch import Batch
from fabricsim.study.drivers import Floats, variance_shares
from fabricsim.study.jobs import Outcome, RunJob

MAX_DRAWS = 10_000

Loader = Callable[[Overrides], Scenario]


def _quantiles(assumption: Assumption, draws: int, seed: int) -> Floats:
    """A Latin hypercube: each of `draws` equal slices of the range is used once, at its middle."""
    stream = int.from_bytes(hashlib.sha256(assumption.identity.encode()).digest()[:8])
    return (np.random.default_rng([seed, stream]).permutation(draws) + 0.5) / draws


def _terms(assumption: Assumption, quantiles: Floats) -> Floats:
    """Choices have no order, so each gets a term."""
    first = assumption.targets[0].range
    if not first.is_choice:
        return quantiles[:, None]
    return np.eye(len(first.values)).take((quantiles * len(first.values)).astype(int), axis=0)


def _drawn_run(changes: dict[str, Any], outcome: Outcome, metric: str) -> DrawnRun:
    if isinstance(outcome, Exception):
        return DrawnRun(changes, None, str(outcome), isinstance(outcome, SimulationError))
    try:
        return DrawnRun(changes, measure(outcome, metric))
    except InputError as error:
        return DrawnRun(changes, None, str(error))


def _own_warnings(name: str, stated: Run, runs: list[DrawnRun], outcomes: list[Outcome]) -> list[str]:
    def gist(warning: str) -> str:
        return "".join(letter for letter in warning if letter.isalpha())[:40]

    known = {gist(warning) for warning in stated["warnings"]}
    fresh = [
        next((warning for warning in each["warnings"] if gist(warning) not in known), None)
        for each in outcomes
        if not isinstance(each, Exception)
    ]
    cases = {
        "stalls in {}, which count as lost": [run.error for run in runs if run.stalled],
        "cannot be built in {}, which its gaps leave out": [run.error for run in runs if not run.stalled],
        "has warnings of its own in {}": fresh,
    }
    found = {what: [message for message in messages if message] for what, messages in cases.items()}
    return [
        f"{name} {what.format(f'{len(messages)} of {len(runs)} draws')}; the first: {messages[0]}"
        for what, messages in found.items()
        if messages
    ]


@dataclass(frozen=True)
class Draws:
    """It is made before any run, so that a bad count or range costs none."""

    count: int
    loaders: Sequence[Loader]
    names: Sequence[str]
    assumed: list[Assumption]
    about: Uncertainty

    @classmethod
    def of(cls, count: int, loaders: Sequence[Loader], names: Sequence[str], fixed: Collection[str]) -> "Draws":
        if not isinstance(count, Integral) or not 2 <= count <= MAX_DRAWS:
            raise InputError(f"--uncertainty: {count!r} is out of range; give 2 to {MAX_DRAWS:,} draws, such as 40")
        if len(loaders) < 2:
            raise InputError("--uncertainty: a gap takes two topologies; name another")
        assumed, not_drawn = assumptions([load({}) for load in loaders], names, fixed)
        drawn = [
            DrawnInput(
                list(dict.fromkeys(target.key for target in each.targets)),
                [names[place] for place in sorted({target.place for target in each.targets})],
                each.targets[0].range.words,
                each.targets[0].source,
            )
            for each in assumed
        ]
        return cls(int(count), loaders, names, assumed, Uncertainty([], drawn, not_drawn, []))

    def _changes(self, quantiles: list[Floats]) -> dict[tuple[int, int], dict[str, Any]]:
        """By draw, and then by topology."""
        changes: dict[tuple[int, int], dict[str, Any]] = {
            (draw, place): {} for draw in range(self.count) for place in range(len(self.names))
        }
        for assumption, own in zip(self.assumed, quantiles, strict=True):
            for target in assumption.targets:
                for draw, quantile in enumerate(own.tolist()):
                    changes[draw, target.place][target.key] = target.value(quantile)
        return changes

    def _drivers(self, pair: set[int], terms: list[Floats], gaps: list[float | None]) -> list[Driver]:
        rows = [row for row, gap in enumerate(gaps) if gap is not None]
        own = [n for n, each in enumerate(self.assumed) if any(target.place in pair for target in each.targets)]
        shares = variance_shares([terms[n][rows] for n in own], [gap for gap in gaps if gap is not None])
        inputs = [self.about.drawn[own[place]] for place in shares]
        return [Driver(each.keys[0], each.of, *found) for each, found in zip(inputs, shares.values(), strict=True)]

    def _uncertainty(self, comparison: Comparison, draws: list[list[DrawnRun]], terms: list[Floats]) -> Uncertainty:
        gaps, last, metric = [], len(self.names) - 1, comparison.judged_by
        for place in range(last):
            drawn = [drawn_gap(runs[place], runs[last], metric) for runs in draws]
            gap = gap_with_bar((self.names[place], self.names[last]), metric, comparison.loss(place, last), drawn)
            gaps.append(replace(gap, drivers=self._drivers({place, last}, terms, drawn)))
        return replace(self.about, gaps=gaps, draws=draws)

    def _warnings(self, found: Uncertainty) -> list[str]:
        if not self.assumed:
            return ["no input is drawn, so the error bars have no width; give the assumed ones `ranges:`"]
        if (fewest := min(gap.draws for gap in found.gaps)) < ENOUGH_DRAWS:
            return [f"an error bar from {fewest} draws is too narrow to trust; {ENOUGH_DRAWS} or more should count"]
        return []

    def run(self, comparison: Comparison, options: RunOptions, batch: Batch) -> Comparison:
        """`comparison`, which is at the stated values, with its error bars."""
        metric, places = comparison.judged_by, range(len(self.names))
        quantiles = [_quantiles(each, self.count, options.seed) for each in self.assumed]
        changes = self._changes(quantiles)
        outcomes: dict[tuple[int, int], Outcome] = {}
        jobs: dict[tuple[int, int], RunJob] = {}
        for (draw, place), own in changes.items():
            try:
                jobs[draw, place] = RunJob(self.loaders[place](own), replace(options, audit=False))
            except InputError as error:
                outcomes[draw, place] = error
        try:
            ran = batch.run_until_ctrl_c(list(jobs.values()))
        except KeyboardInterrupt:
            raise interrupted(comparison, 0, self.count, "draws") from None
        outcomes |= {case: ran[number] for number, case in enumerate(jobs) if number in ran}
        done = [draw for draw in range(self.count) if all((draw, place) in outcomes for place in places)]
        draws = [[_drawn_run(changes[draw, at], outcomes[draw, at], metric) for at in places] for draw in done]
        terms = [_terms(each, own[done]) for each, own in zip(self.assumed, quantiles, strict=True)]
        found = self._uncertainty(comparison, draws, terms)
        warnings = comparison.warnings + self._warnings(found)
        for place, stated in enumerate(comparison.runs):
            runs, own_outcomes = [each[place] for each in draws], [outcomes[draw, place] for draw in done]
            warnings += _own_warnings(self.names[place], stated.to_dict(), runs, own_outcomes)
        comparison = replace(comparison, uncertainty=found, warnings=warnings)
        if len(done) < self.count:
            raise interrupted(comparison, len(done), self.count, "draws")
        return comparison
