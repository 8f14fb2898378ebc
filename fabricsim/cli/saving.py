"""What each command will write under `--out`, so that a file in the way is found before the work."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fabricsim.report.folder import TIMELINE
from fabricsim.results.mix import table_prefix
from fabricsim.spec.scenario import Overrides, Scenario, load_scenario

if TYPE_CHECKING:
    from fabricsim.spec.mix import Workload

_TABLES = {
    "traffic": ["links", "messages"],
    "replay": ["links", "timeline", "collectives"],
    "serving": ["links", "requests", "message_sizes", "timeline", "itl", "worst_gaps"],
}


def _tables(workload: "Workload") -> list[str]:
    if workload.kind == "mix":
        jobs = enumerate(workload.jobs)
        return ["links", *(table_prefix(n) + name for n, job in jobs for name in _tables(job.workload)[1:])]
    return _TABLES[workload.kind] + (["ops"] if workload.kind == "serving" and workload.timeline_ranks else [])


def _run_tables(scenario: Scenario) -> list[str]:
    is_sampled = scenario.workload.kind == "traffic" and (scenario.topology.faults or scenario.topology.failures)
    return _tables(scenario.workload) + (["goodput", "faults"] if is_sampled else [])


def table_files(*tables: str) -> list[str]:
    return [f"{name}.{suffix}" for name in tables for suffix in ("csv", "parquet")]


def run_table_files(topology: str, workload: str | None, changes: Overrides) -> list[str]:
    return table_files(*_run_tables(load_scenario(topology, workload, changes)))


def run_files(topology: str, workload: str | None, changes: Overrides) -> list[str]:
    return [TIMELINE, *run_table_files(topology, workload, changes)]


def comparison_files(topologies: Sequence[str], workload: str, changes: Overrides) -> list[str]:
    runs = enumerate((_run_tables(load_scenario(each, workload, changes)) for each in topologies), start=1)
    return [TIMELINE, *table_files(*(f"run-{number}/{name}" for number, names in runs for name in names))]
