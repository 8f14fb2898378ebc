"""One workload on several topologies, and what differs between them."""

from collections.abc import Sequence
from dataclasses import replace

from fabricsim.interruption import Interrupted, interrupted
from fabricsim.results.comparison import Comparison
from fabricsim.results.metrics import measure
from fabricsim.results.result import Result
from fabricsim.spec.describe import flatten
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.units import format_bytes
from fabricsim.study.abreast import run_abreast
from fabricsim.study.jobs import RunJob
from fabricsim.study.like_for_like import held_equal

_NOT_SETTINGS = ("name", "caveat", "workload")


def _settings(scenario: Scenario) -> dict[str, str]:
    """A topology's settings. A named framing or accelerator is shown as its name and what was changed in it."""
    topology = scenario.topology
    values = {key: text for key, text in flatten(topology).items() if key not in _NOT_SETTINGS}
    if len(topology.fabrics) == 1:
        values = {key: text for key, text in values.items() if not key.startswith(("scale_out.", "domain"))}
    for network, fabric in topology.fabrics.items():
        values[f"{network}.framing.overhead"] = format_bytes(fabric.framing.packet_overhead_bytes)
    return {key: text for key, text in values.items() if ".framing.fields." not in key}


def _rows_that_differ(settings: list[dict[str, str]]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for values in settings for key in values)
    rows = {key: [values.get(key, "-") for values in settings] for key in keys}
    rows = {key: row for key, row in rows.items() if len(set(row)) > 1}
    # Where a kind or a named part differs, its parameters are not listed as well.
    told = [
        key.rpartition(".")[0] + "."
        for key, row in rows.items()
        if key.endswith((".kind", ".name", ".enabled")) and ".layout." not in key and ".transport.kind" not in key
    ]
    kept = (".kind", ".name", ".enabled", ".overhead", ".max_payload")
    return {key: row for key, row in sorted(rows.items()) if key.endswith(kept) or not key.startswith(tuple(told))}


def compare(
    scenarios: Sequence[Scenario], names: Sequence[str], options: RunOptions, metric: str | None = None
) -> Comparison:
    if not scenarios:
        raise InputError("nothing to compare; name two or more topologies")
    held = [held_equal(scenario) for scenario in scenarios]
    unequal = [name for name in held[0] if any(values[name] != held[0][name] for values in held)]
    warnings = [f"not like for like: the topologies differ in {', '.join(unequal)}"] if unequal else []
    finished: dict[int, Result] = {}

    def comparison() -> Comparison:
        runs = [replace(run, topology=names[place]) for place, run in finished.items()]
        for run in runs if metric else ():
            # A metric that a run lacks is refused here, and not when the result is shown.
            measure(run.to_dict(), str(metric))
        differences = _rows_that_differ([_settings(scenarios[place]) for place in finished])
        return Comparison(runs, differences, warnings, metric=metric)

    try:
        run_abreast([RunJob(scenario, options) for scenario in scenarios], finished)
    except KeyboardInterrupt as stop:
        # Part of a run cannot be held against a whole one, so it is kept only where it is all that there is.
        if not (whole := len(finished)):
            if not isinstance(stop, Interrupted):
                raise
            finished[0] = stop.result
        raise interrupted(comparison(), whole, len(scenarios), "topologies") from None
    return comparison()
