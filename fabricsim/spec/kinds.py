"""The kinds of workload. Each one's models are imported when first wanted, since a short run would wait for them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabricsim.spec.mix import Workload

# Each kind's module, in which its model has its name.
KINDS = {"traffic": "workload", "replay": "workload", "serving": "serving", "mix": "mix"}


def model_of(kind: str) -> "type[Workload]":
    model: type[Workload] = getattr(import_module(f"fabricsim.spec.{KINDS[kind]}"), kind.capitalize())
    return model
