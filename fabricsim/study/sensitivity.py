"""Whether a verdict survives the inputs that are only assumed: each is moved down and up, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fabricsim.interruption import interrupted
from fabricsim.results.metrics import default_metric, loss, measure
from fabricsim.results.verdicts import Sensitivity, Swing
from fabricsim.spec.document import RangedSource, dotted
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario
from fabricsim.study.batch import Batch, run_warnings, succeeded
from fabricsim.study.jobs import Outcome, RunJob
from fabricsim.study.parameters import Parameter, parameters_of

Loader = Callable[[Overrides], Scenario]


@dataclass(frozen=True)
class _Input:
    key: str
    parameter: Parameter
    in_workload: bool


def _assumed(scenario: Scenario) -> dict[_Input, str]:
    """Assumed numbers, with their sources. A topology's counts are what is being compared, so they stay."""
    found = {}
    for in_workload, (prefix, spec, document) in enumerate(scenario.parts):
        sources = {prefix + dotted(key): source for key, source in document.sources.items()}
        for key, parameter in parameters_of(spec, prefix).items():
            idle = key.startswith("scale_out.") and len(scenario.topology.fabrics) == 1
            stays = idle or (parameter.is_count and not in_workload)
            if sources.get(key, "").startswith("assumed") and parameter.value and not stays:
                found[_Input(key, parameter, bool(in_workload))] = sources[key]
    return found


def _moved(load: Loader, one: _Input, source: str | None, end: int, factor: float) -> tuple[str, Scenario | InputError]:
    """To the low `end`, 0, or the high one: that of the source's range if it has one, and else by the factor."""
    if not isinstance(source, RangedSource):
        return _scaled(load, one.key, one.parameter, factor if end else 1 / factor)
    text = str(source.range[-end])
    try:
        return text, load({one.key: text})
    except InputError as error:
        return text, error


def _scaled(load: Loader, key: str, parameter: Parameter, factor: float) -> tuple[str, Scenario | InputError]:
    """A step that leaves the key's range, as twice a share of 0.7 does, is shortened until it fits."""
    for attempt in range(4):
        text = parameter.text((parameter.value or 0) * factor ** (0.5**attempt))
        try:
            return text, load({key: text})
        except InputError as error:
            refusal = error
    return text, refusal


def sensitivity(
    loaders: tuple[Loader, Loader],
    within: float,
    factor: float,
    ranges: bool,
    only: Sequence[str],
    metric: str | None,
    options: RunOptions,
    batch: Batch,
) -> Sensitivity:
    """`loaders` give the scenario under study and the one that it is held against, with further keys set."""
    if not 1 < factor <= 1e6:
        raise InputError(f"--factor: {factor} is out of range; give a number above 1, such as 2")
    scenarios = [load({}) for load in loaders]
    assumed = [_assumed(scenario) for scenario in scenarios]
    # An input that both assume, at one value, is one assumption and moves in both.
    sources = assumed[1] | assumed[0]
    for prefix in only:
        if not any(one.key.startswith(prefix) for one in sources):
            keys = dict.fromkeys(one.key for one in sources)
            raise InputError(f"--only: no assumed input starts with '{prefix}'; {suggest(prefix, keys)}")
    inputs = [one for one in sources if one.key.startswith(tuple(only) or "")]
    bases = [succeeded(outcome) for outcome in batch.run([RunJob(scenario, options) for scenario in scenarios])]
    name = metric or default_metric(bases[0])
    base = [measure(run, name) for run in bases]
    moves = {
        (one, side, end): _moved(loaders[side], one, sources[one] if ranges else None, end, factor)
        for one in inputs
        for side in (0, 1)
        for end in (0, 1)
        if one in assumed[side]
    }
    jobs = {move: RunJob(moved, options) for move, (_, moved) in moves.items() if isinstance(moved, Scenario)}
    ran, places = batch.run_until_ctrl_c(list(jobs.values())), {move: place for place, move in enumerate(jobs)}
    unfinished = {move[0] for move, place in places.items() if place not in ran}
    outcomes: dict[tuple[_Input, int, int], Outcome] = {
        move: ran[places[move]] if isinstance(moved, Scenario) else moved
        for move, (_, moved) in moves.items()
        if move[0] not in unfinished
    }
    if unfinished and not outcomes:
        raise KeyboardInterrupt
    warnings = run_warnings(bases)
    if not inputs:
        warnings.append("no input is marked `assumed` under `sources:`")
    warnings += [
        f"{move[0].key} = {moves[move][0]} is not judged, since it fails: {outcome}"
        for move, outcome in outcomes.items()
        if isinstance(outcome, Exception)
    ]

    def swing(one: _Input) -> Swing:
        sides = [side for side in (0, 1) if one in assumed[side]]
        found = [[outcomes.get((one, side, end), bases[side]) for end in (0, 1)] for side in (0, 1)]
        ours, theirs = ([None if isinstance(run, Exception) else measure(run, name) for run in row] for row in found)
        owners = [scenarios[0].workload.name] if one.in_workload else [scenarios[side].topology.name for side in sides]
        values = [moves[one, sides[0], end][0] for end in (0, 1)]
        return Swing(one.key, owners, sources[one], one.parameter.text(one.parameter.value or 0), values, ours, theirs)

    def width(one: Swing) -> float:
        pairs = [(base[0], base[1]), *zip(one.measured, one.references, strict=True)]
        losses = [loss(ours, theirs, name) for ours, theirs in pairs if ours is not None and theirs is not None]
        return max(losses) - min(losses)

    names = scenarios[0].workload.name, scenarios[0].topology.name, scenarios[1].topology.name
    swings = sorted((swing(one) for one in inputs if one not in unfinished), key=width, reverse=True)
    found = Sensitivity(*names, name, within, base[1], list(dict.fromkeys(warnings)), base[0], swings)
    if unfinished:
        raise interrupted(found, len(swings), len(inputs), "inputs")
    return found
