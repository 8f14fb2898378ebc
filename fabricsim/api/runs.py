"""Running and comparing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fabricsim.api.views import Comparison, Result, remembering_inputs
from fabricsim.files.held import inputs_held
from fabricsim.interruption import partial_result, viewed
from fabricsim.results import comparison
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.resolve import Source
from fabricsim.spec.scenario import Overrides, load_scenario
from fabricsim.spec.topology import Topology
from fabricsim.study import compare as study


@remembering_inputs
def run(
    topology: Source,
    workload: Source | None = None,
    *,
    set: Overrides | None = None,
    fidelity: str | None = None,
    seed: int = 0,
    audit: bool = False,
) -> Result:
    """Simulate a workload on a topology. Each is a preset's name, a path, or a mapping in the file's form.

    `set` changes keys of either, as in `{"fabric.switch.latency": "400 ns"}`. `fidelity` is "fast"
    or "packet", and `audit` checks a fast run's steps and main operations packet by packet. Raises InputError for
    bad input and SimulationError when the simulated system stalls.
    """
    return viewed(Result, simulate, load_scenario(topology, workload, set), RunOptions(fidelity, seed, audit))


@remembering_inputs
@inputs_held()
def compare(
    workload: Source,
    topologies: Sequence[Source],
    *,
    set: Overrides | None = None,
    fidelity: str | None = None,
    seed: int = 0,
    audit: bool = False,
) -> Comparison:
    """Run one workload on each topology, with the same changes and seed."""
    if isinstance(topologies, str | Mapping) or not isinstance(topologies, Iterable):
        raise InputError("compare takes a workload, then a list of topologies, as in ['sue-256', 'nvlink-256']")
    scenarios = [load_scenario(topology, workload, set) for topology in topologies]
    names = told_apart([scenario.topology for scenario in scenarios])

    def view(found: comparison.Comparison) -> Comparison:
        runs = [Result(**vars(replace(each, topology=name))) for each, name in zip(found.runs, names, strict=False)]
        return Comparison([*runs], found.differences, found.warnings, partial=found.partial)

    with partial_result(view):
        return view(study.compare(scenarios, RunOptions(fidelity, seed, audit)))


def told_apart(topologies: list[Topology]) -> list[str]:
    """Unlike topologies of one name get their place in the list, or no table or figure could tell them apart."""
    return [
        f"{one.name} #{place}" if any(other.name == one.name and other != one for other in topologies) else one.name
        for place, one in enumerate(topologies, start=1)
    ]
