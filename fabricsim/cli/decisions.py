"""`requirements` and `cost`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fabricsim.cli.common import (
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
from fabricsim.cli.studies import AgainstOption, MetricOption, WithinOption

_VARY_HELP = "A key to specify. Repeatable. Default: switch latency, rate, outstanding, packing, buffer, error rate."


def requirements(
    workload: WorkloadArgument,
    topology: TopologyArgument,
    against: AgainstOption,
    within: WithinOption = "5%",
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY", help=_VARY_HELP)] = None,
    metric: MetricOption = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Hold the margin with each of this many seeds.")] = 1,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the worst values that together keep a topology within a margin of another."""
    from fabricsim.api.requirements import requirements

    shared: dict[str, Any] = {"set": parse_settings(settings), "fidelity": fidelity, "seed": seed, "jobs": jobs}
    deliver(
        lambda: requirements(
            workload, topology, against, within, vary=vary or None, metric=metric, seeds=seeds, **shared
        ),
        out,
        as_json,
        ["limits", "attempts"],
    )


def cost(
    topologies: Annotated[list[str], typer.Argument(help="Topology presets or files.")],
    prices: Annotated[Path | None, typer.Option(metavar="FILE", help="Your price and power of each part.")] = None,
    workload: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A serving workload, to price tokens.")
    ] = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count switches, cables and optics, and add up their cost and power at your prices."""
    from fabricsim.api.cost import cost

    shared: dict[str, Any] = {"set": parse_settings(settings), "fidelity": fidelity, "seed": seed, "jobs": jobs}
    deliver(lambda: cost(topologies, prices, workload, **shared), out, as_json, ["parts", "totals"])


COMMANDS = {"requirements": requirements, "cost": cost}
