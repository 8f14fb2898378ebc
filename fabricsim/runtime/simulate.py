"""A scenario and a seed to a Result."""

from dataclasses import replace
from functools import partial
from importlib import import_module

from fabricsim.interruption import partial_result
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Result
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.stand_ins import like, stand_in_warnings


def simulate(scenario: Scenario, options: RunOptions) -> Result:
    if not scenario.topology.failures:
        return _simulate(scenario, options)
    from fabricsim.runtime.failures import with_failures

    return with_failures(scenario, options, _simulate)


def _simulate(scenario: Scenario, options: RunOptions) -> Result:
    """Each kind of workload has a module of its name here, whose `run` reports the `ranks` that it used."""
    # Imported only when it runs: start-up is a large part of a short run.
    runner = import_module(f"fabricsim.runtime.{scenario.workload.kind}")
    # Refusals should not wait for a large system to be wired. What `check` has read goes on to `run`.
    checked = runner.check(scenario, scenario.workload) if hasattr(runner, "check") else None
    hardware = Hardware(scenario.system)
    with partial_result(partial(_with_caveats, scenario, hardware)):
        result = runner.run(scenario, scenario.workload, hardware, options, **checked or {})
    return _with_caveats(scenario, hardware, result)


def _with_caveats(scenario: Scenario, hardware: Hardware, result: Result) -> Result:
    topology = scenario.topology
    warnings = [topology.caveat] if topology.caveat else []
    if library := getattr(scenario.workload, "library", None):
        warnings += stand_in_warnings(library, topology.accelerator)
        result.sections["accelerator"] = {"name": topology.accelerator.name, "like": like(topology.accelerator)}
    if idle := topology.gpus - result.sections["ranks"] - getattr(scenario.workload, "store_ports", 0):
        warnings.append(f"{idle} of the {topology.gpus} GPUs are idle")
    return replace(result, warnings=warnings + hardware.warnings + result.warnings)
