"""Loading a mix. Each job's workload is a document of its own, and `--set jobs.NAME.KEY` reaches into it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fabricsim.spec import presets
from fabricsim.spec.base import keys_of, validate
from fabricsim.spec.document import Document, parse_value
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.mix import MAX_JOBS, Mix, MixJob, Workload
from fabricsim.spec.resolve import Source, override, resolve_inside

Resolve = Callable[[Source], Document]
Finish = Callable[[Document, Mapping[str, Any]], Workload]

_EXAMPLE = '{name: chat, workload: llama-70b-chat, gpus: "0-7"}'


def _items(document: Document) -> list[dict[str, Any]]:
    """The jobs as the file gives them. One with no name takes that of its workload's preset or file."""
    jobs = document.data.get("jobs")
    if not isinstance(jobs, list):
        raise document.error("jobs", f"{'missing' if jobs is None else 'expected a list'}; write '- {_EXAMPLE}'")
    if len(jobs) > MAX_JOBS:
        raise document.error("jobs", f"has {len(jobs):,} entries; the limit is {MAX_JOBS:,}")
    known = keys_of(MixJob)
    for number, job in enumerate(jobs):
        if not isinstance(job, dict):
            raise document.error(("jobs", number), f"expected a mapping such as {_EXAMPLE}")
        if unknown := [key for key in job if key not in known]:
            fix = f"{suggest(unknown[0], known)} (a workload's own keys go in `workload: {{extends: NAME, ...}}`)"
            raise document.error(("jobs", number, unknown[0]), f"unknown key; {fix}")
        if job.get("name") is None and isinstance(job.get("workload"), str):
            job["name"] = Path(job["workload"]).name.partition(".")[0]
    return jobs


def _job_and_key(key: str, names: list[str]) -> tuple[int, str]:
    """`jobs.chat.start` to the job's number and `start`. A job goes by its name, or else by its number."""
    labels = {str(number): number for number in range(len(names))} | {name: names.index(name) for name in names}
    rest = key.removeprefix("jobs.")
    if fitting := [label for label in labels if rest.startswith(f"{label}.")]:
        label = max(fitting, key=len)
        return labels[label], rest.removeprefix(f"{label}.")
    if rest in labels:
        raise InputError(f"--set: {key}: name one of the job's keys, as in '{key}.start'")
    first = rest.partition(".")[0]
    raise InputError(f"--set: {key}: no job is named '{first}'; {suggest(first, names)}")


def _set_own(document: Document, number: int, key: str, value: Any) -> None:
    job = document.data["jobs"][number]
    job[key] = parse_value(value, f"--set {key}") if isinstance(value, str) else value
    if job[key] is not None and (other := {"gpus": "placement", "placement": "gpus"}.get(key)):
        job.pop(other, None)
    document.forget(("jobs", number, key))
    document.places["jobs", number, key] = "--set"
    document.folders["jobs", number, key] = Path()


def _workload_document(document: Document, number: int, resolve_source: Resolve) -> Document:
    key, job = ("jobs", number, "workload"), document.data["jobs"][number]
    given, folder = job.get("workload"), document.folders.get(key, document.folders.get(("jobs",), Path()))
    if isinstance(given, Mapping):
        own = resolve_inside(document, key, given, str(job.get("name")), folder)
    elif isinstance(given, str | Path):
        try:
            own = resolve_source(presets.find("workload", given, folder))
        except LookupError as error:
            raise document.error(key, str(error)) from None
    else:
        problem = "missing" if given is None else f"'{str(given)[:40]}' is not a workload"
        raise document.error(key, f"{problem}; name a preset or file, or give its keys as a mapping")
    if own.data.get("kind") == "mix":
        raise document.error(key, "is itself a mix; list its jobs here")
    return own


def load_mix(document: Document, overrides: Mapping[str, Any], resolve_source: Resolve, finish: Finish) -> Mix:
    """`finish` applies a workload's overrides and validates it. The jobs' documents become `document.parts`."""
    inner = {key: value for key, value in overrides.items() if key.startswith("jobs.")}
    for key, value in overrides.items():
        if key in keys_of(Mix):
            override(document, key, value)
        elif key not in inner:
            raise InputError(f"--set: {key}: a mix has no such key; set it on one job, as in 'jobs.NAME.{key}'")
    jobs = _items(document)
    names, changes = [str(job.get("name")) for job in jobs], [dict[str, Any]() for _ in jobs]
    for key, value in inner.items():
        number, rest = _job_and_key(key, names)
        if rest in keys_of(MixJob):
            _set_own(document, number, rest, value)
        else:
            changes[number][rest.removeprefix("workload.")] = value
    loaded, seen = [], set()
    for number, job in enumerate(jobs):
        if (name := job.get("name")) is not None and str(name) in seen:
            raise document.error(("jobs", number, "name"), f"two jobs are named '{name}'; give each its own name")
        seen.add(str(name))
        document.parts.append(own := _workload_document(document, number, resolve_source))
        workload = finish(own, changes[number])
        if isinstance(workload, Mix):
            raise document.error(("jobs", number, "workload"), "is itself a mix; list its jobs here")
        loaded.append({key: value for key, value in job.items() if value is not None} | {"workload": workload})
    return validate(Mix, replace(document, data=document.data | {"jobs": loaded}))
