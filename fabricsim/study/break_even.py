"""The worst value of one key at which a topology still matches another."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from fabricsim.interruption import interrupted
from fabricsim.results.metrics import default_metric, loss, measure
from fabricsim.results.verdicts import BreakEven, SearchPoint
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario
from fabricsim.study.batch import run_warnings, succeeded
from fabricsim.study.jobs import RunJob
from fabricsim.study.parameters import Parameter, parameters_of

# The search ends when the values on the two sides of the crossing are this close.
PRECISION = 0.02
# Beside times, the attributes that do harm as they grow.
_COSTS = ("frame_loss", "ber", "overhead_bytes", "command_bytes", "packed_command_bytes", "oversubscription")

log = logging.getLogger(__name__)


def _coarse_values(parameter: Parameter, key: str) -> list[float]:
    """The values to try, in rising order, before any bisection."""
    if parameter.attribute == "frame_loss":
        return [0, 1e-12, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
    if parameter.attribute == "ber":
        return [0, 1e-12, 1e-9, 1e-6, 1e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3]
    if parameter.attribute.endswith("_ps"):
        return [0, *((parameter.value or 100_000) * 4.0**step for step in range(-1, 7))]
    if not parameter.value:
        raise InputError(f"--vary: {key} has no value to start from; give --between LOW,HIGH")
    return sorted({max(parameter.whole, parameter.value * 2.0**step) for step in (-6, -4, -2, -1, 0, 1, 2, 4)})


def _bracket(values: list[float], start: float, matches: Callable[[float], bool]) -> tuple[float, float] | None:
    """Two neighbours in `values`, which run from good to bad, of which only the first matches."""
    place = min(range(len(values)), key=lambda step: abs(values[step] - start))
    step = 1 if matches(values[place]) else -1
    while 0 <= place + step < len(values):
        if matches(values[place + step]) != matches(values[place]):
            return values[min(place, place + step)], values[max(place, place + step)]
        place += step
    return None


def _bisect(good: float, bad: float, parameter: Parameter, matches: Callable[[float], bool]) -> float:
    for _ in range(20):
        # Three digits keep the answer readable.
        middle = float(f"{(good * bad) ** 0.5 or (good + bad) / 2:.3g}")
        if abs(good - bad) <= PRECISION * max(good, bad) or parameter.text(middle) in (
            parameter.text(good),
            parameter.text(bad),
        ):
            break
        good, bad = (middle, bad) if matches(middle) else (good, middle)
    return good


def break_even(
    load: Callable[[Overrides], Scenario],
    against: Scenario,
    key: str,
    within: float,
    between: Sequence[Any] | None,
    metric: str | None,
    options: RunOptions,
) -> BreakEven:
    """`load` gives the scenario under study with further keys set. A value whose run fails does not match."""
    scenario = load({})
    parameters = parameters_of(scenario.topology)
    if key not in parameters:
        raise InputError(f"--vary: '{key}' is not a number in {scenario.topology.name}; {suggest(key, parameters)}")
    if between is not None and (isinstance(between, str) or len(between) != 2):
        raise InputError("--between: give the two ends of the search, as in 100ns,10us")
    parameter = parameters[key]
    values = [parameters_of(load({key: end}).topology)[key].value or 0 for end in between or ()] or _coarse_values(
        parameter, key
    )
    runs = [succeeded(RunJob(against, options).run())]
    name = metric or default_metric(runs[0])
    reference = measure(runs[0], name)
    points: dict[float, SearchPoint] = {}
    errors: list[Exception] = []

    def matches(value: float) -> bool:
        if value not in points:
            log.info("trying %s = %s", key, text := parameter.text(value))
            try:
                outcome = RunJob(load({key: text}), options).run()
            except InputError as error:
                outcome = error
            if isinstance(outcome, Exception):
                errors.append(outcome)
                points[value] = SearchPoint(text, None, str(outcome))
            else:
                runs[1:] = runs[1:] or [outcome]
                points[value] = SearchPoint(text, measure(outcome, name))
        measured = points[value].measured
        return measured is not None and loss(measured, reference, name) <= within

    def found(value: float | None) -> BreakEven:
        in_order = [points[tried] for tried in sorted(points)]
        failures = [f"{key} = {point.value} fails: {point.error}" for point in in_order if point.error]
        names = scenario.workload.name, scenario.topology.name, against.topology.name
        text = None if value is None else parameter.text(value)
        return BreakEven(*names, name, within, reference, run_warnings(runs) + failures[:1], key, in_order, text)

    try:
        if between:
            values.sort(key=matches, reverse=True)
        elif not (parameter.attribute.endswith("_ps") or parameter.attribute in _COSTS):
            values.reverse()
        bracket = _bracket(values, parameter.value or 0, matches)
        if len(errors) == len(points):
            raise errors[0]
        return found(_bisect(*bracket, parameter, matches) if bracket else None)
    except KeyboardInterrupt:
        if len(errors) >= len(points):
            raise
        crossings = (max(pair, key=matches) for pair in pairwise(sorted(points)) if len(set(map(matches, pair))) > 1)
        what = "values, so the crossing is known only as closely as those lie"
        raise interrupted(found(next(crossings, None)), len(points), None, what) from None
