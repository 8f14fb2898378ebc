"""`capacity`."""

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


def capacity(
    topology: TopologyArgument,
    workload: WorkloadArgument,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the highest arrival rate at which 99% of requests meet the targets, and what limits it."""
    from fabricsim.api import capacity as api
    from fabricsim.cli import saving

    changes = parse_settings(settings)
    deliver(
        lambda: api.capacity(topology, workload, set=changes, fidelity=fidelity, seed=seed, jobs=jobs),
        out,
        as_json,
        files=lambda: saving.run_table_files(topology, workload, changes),
    )


COMMANDS = {"capacity": capacity}
