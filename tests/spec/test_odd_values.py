"""Values that make no sense are refused in every key, whoever adds it."""

import math
from typing import get_args

import pytest
from pydantic import ValidationError

from fabricsim.compute.model import Model
from fabricsim.spec.base import models_in
from fabricsim.spec.schema import FILES
from fabricsim.spec.strategy import resolve_inner


def all_models():
    resolve_inner()
    found = [Model, *(model for models in FILES.values() for model in models)]
    for model in found:
        found += {inner for field in model.model_fields.values() for inner in models_in(field.annotation)} - set(found)
    return sorted(found, key=lambda model: model.__name__)


def is_number(annotation):
    holds = getattr(annotation, "__origin__", None) in (tuple, dict)
    return annotation in (int, float) or (not holds and any(map(is_number, get_args(annotation))))


@pytest.mark.parametrize("model", all_models(), ids=lambda model: model.__name__)
def test_nan_infinity_and_negative_numbers(model):
    units = ("", " ns", " B", " Gb/s", " FLOP/s", "/s")
    values = [math.nan, math.inf, -1, True, *(number + unit for number in ("nan", "inf", "-1") for unit in units)]
    for field in filter(lambda field: is_number(field.annotation), model.model_fields.values()):
        for value in values:
            with pytest.raises(ValidationError) as refusal:
                model.model_validate({field.alias: value})
            assert (field.alias,) in [problem["loc"] for problem in refusal.value.errors()], (field.alias, value)


@pytest.mark.parametrize(
    ("workload", "setting"),
    [
        *(("pair", f"{key}=0") for key in ("gpus", "domain", "ranks", "fabric.layout.planes", "fabric.link.rate")),
        *(("pair", f"fabric.{key}=0") for key in ("switch.buffer", "framing.max_payload", "transport.timeout")),
        *(("llama-70b-chat", f"requests.{key}=0") for key in ("count", "concurrency", "rate", "output_tokens")),
        *(("llama-70b-chat", f"{key}=0") for key in ("parallel.tp", "engine.step_tokens", "engine.memory_share")),
    ],
)
def test_zero_where_it_makes_no_sense(workload, setting, cli):
    status, _, err = cli("run", "sue-256", workload, "--set", setting)
    assert status == 2
    assert setting.partition("=")[0] in err
