"""`run` and `compare`."""

from typing import Annotated, Any

import typer

from fabricsim.cli.common import (
    AuditOption,
    FidelityOption,
    JobsOption,
    JsonOption,
    OutOption,
    SeedOption,
    SetOption,
    TopologyArgument,
    WorkloadArgument,
    deliver,
    parse_settings,
)
from fabricsim.cli.studies import MetricOption, SchedulerOption


def run(
    topology: TopologyArgument,
    workload: Annotated[str | None, typer.Argument(help="A workload preset or file; default: the topology's.")] = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    audit: AuditOption = False,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a workload on a topology."""
    from fabricsim.api import runs
    from fabricsim.cli import saving

    changes = parse_settings(settings)
    deliver(
        lambda: runs.run(topology, workload, set=changes, fidelity=fidelity, seed=seed, audit=audit, jobs=jobs),
        out,
        as_json,
        files=lambda: saving.run_files(topology, workload, changes),
    )


def compare(
    workload: WorkloadArgument,
    topologies: Annotated[list[str], typer.Argument(help="Topology presets or files.")],
    uncertainty: Annotated[
        int | None, typer.Option(metavar="N", help="Give the gaps error bars, from N draws of the assumed inputs.")
    ] = None,
    metric: MetricOption = None,
    scheduler: SchedulerOption = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    audit: AuditOption = False,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one workload on several topologies, and say which wins."""
    from fabricsim.api import runs
    from fabricsim.cli import saving

    changes = parse_settings(settings)
    shared: dict[str, Any] = {"set": changes, "fidelity": fidelity, "seed": seed, "audit": audit, "jobs": jobs}
    shared |= {"uncertainty": uncertainty, "metric": metric, "scheduler": scheduler, "out": out}
    deliver(
        lambda: runs.compare(workload, topologies, **shared),
        out,
        as_json,
        ["draws"] if uncertainty else [],
        files=lambda: saving.comparison_files(topologies, workload, changes),
    )


COMMANDS = {"run": run, "compare": compare}
