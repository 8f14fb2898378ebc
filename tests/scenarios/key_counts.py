"""Which keys of the schemas, and which of their choices, scenarios really use."""

from collections import Counter
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from fabricsim.compute.model import Model, load_model
from fabricsim.spec.base import models_in
from fabricsim.spec.scenario import load_scenario
from fabricsim.spec.serving import Serving
from fabricsim.spec.topology import Topology
from fabricsim.spec.workload import Replay
from fabricsim.traces.files import load_trace
from fabricsim.traces.format import Trace


def count_keys(cases):
    """For each `Schema.key` and `Schema.key=choice` that there is, the number of cases that use it."""
    counts = Counter()
    for case in cases:
        scenario = load_scenario(case.topology, case.workload)
        workload = scenario.workload
        named = load_trace(workload.trace) if workload.kind == "replay" else load_model(workload.model)
        counts.update(set(_used((scenario.topology, workload, named))))
    schemas, waiting = set(), [Topology, Replay, Serving, Model, Trace]
    while waiting:
        schemas.add(schema := waiting.pop())
        inner = {each for field in schema.model_fields.values() for each in models_in(field.annotation)}
        waiting += inner - schemas
    return {key: counts[key] for key in sorted(key for schema in schemas for key in _offered(schema))}


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if annotation is bool:
        return (False, True)
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _offered(schema):
    for name, field in schema.model_fields.items():
        key = f"{schema.__name__}.{name}"
        yield from [f"{key}={choice}" for choice in _choices(field.annotation)] or [key]


def _used(value):
    if isinstance(value, BaseModel):
        for name, inner in value:
            key = f"{type(value).__name__}.{name}"
            if name in value.model_fields_set:
                yield key
            for each in inner if isinstance(inner, tuple) else [inner]:
                if isinstance(each, str | int):
                    yield f"{key}={each}"
            yield from _used(inner)
    elif isinstance(value, tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _used(inner)
