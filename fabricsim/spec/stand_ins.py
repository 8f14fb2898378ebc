"""Whose library costs a user's own accelerator gets. A name alone must never change a time."""

from functools import cache
from math import log

from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.library import Library
from fabricsim.spec.resolve import resolve


@cache
def _nearest_preset(accelerator: Accelerator) -> str:
    names = presets.preset_names("accelerator")
    if accelerator.name in names:
        return accelerator.name

    def distance(name: str) -> float:
        other = validate(Accelerator, resolve("accelerator", name))
        keys = ("memory_bandwidth_Bps", "bf16_flops")
        return sum(abs(log(getattr(other, key) / getattr(accelerator, key))) for key in keys)

    return min(names, key=distance)


def library_accelerator(library: Library, accelerator: Accelerator) -> str:
    """Its own name if the library or a preset has that, and else the preset nearest in memory and matrix rates."""
    if not library.generations or any(accelerator.name in each.accelerators for each in library.generations.values()):
        return accelerator.name
    return _nearest_preset(accelerator)


def stand_in_warnings(library: Library, accelerator: Accelerator) -> list[str]:
    if (name := library_accelerator(library, accelerator)) == accelerator.name:
        return []
    return [f"the costs of library '{library.name}' on {accelerator.name} are those on {name}, the nearest preset"]
