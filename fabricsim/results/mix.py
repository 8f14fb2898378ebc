"""The jobs inside the result of a mix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fabricsim.results.result import Result

Kind = TypeVar("Kind", bound=Result)

# What a job's result keeps of its run alone: those of these metrics that it has.
BASELINES = {
    "time_s": "time_s",
    "tpot_mean_s": "serving.tpot_s.mean",
    "itl_p99_s": "serving.itl_s.p99",
    "ttft_mean_s": "serving.ttft_s.mean",
    "completion_mean_s": "messages.completion_s.mean",
}


def table_prefix(number: int) -> str:
    """Of the tables of the job at this place. A job's name need not be fit for a folder."""
    return f"job-{number + 1}/"


def each_job(runs: Sequence[Kind]) -> dict[str, list[Kind]]:
    """Of one mix on several topologies: each job's results on them all."""
    jobs = list(map(jobs_of, runs))
    return {name: [each[name] for each in jobs] for name in jobs[0]}


def jobs_of(run: Kind) -> dict[str, Kind]:
    """Each with its own tables. A run that is no mix has none."""
    jobs = {}
    for number, (name, data) in enumerate(run.sections.get("jobs", {}).items()):
        prefix = table_prefix(number)
        tables = {key.removeprefix(prefix): table for key, table in run.tables.items() if key.startswith(prefix)}
        jobs[name] = replace(type(run).from_dict(data), topology=run.topology, tables=tables)
    return jobs
