"""Whose measured kernels and library costs an accelerator gets. A name alone must never change a time."""

from functools import cache
from math import log

from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.library import Library
from fabricsim.spec.resolve import resolve


@cache
def preset(name: str) -> Accelerator:
    return validate(Accelerator, resolve("accelerator", presets.preset_path("accelerator", name)))


def _rates(accelerator: Accelerator) -> list[float]:
    """A format that it lacks runs at the BF16 rate."""
    flops = (accelerator.flops(precision) or accelerator.bf16_flops for precision in ("bf16", "fp8", "fp4"))
    return [accelerator.memory_bandwidth_Bps, *flops]


@cache
def nearest(accelerator: Accelerator, names: tuple[str, ...]) -> str:
    """Of those presets. Decoding waits for memory, so its bandwidth counts as much as the three matrix rates."""

    def distance(name: str) -> float:
        pairs = zip(_rates(preset(name)), _rates(accelerator), (3, 1, 1, 1), strict=True)
        return sum(weight * abs(log(theirs / ours)) for theirs, ours, weight in pairs)

    return min(names, key=distance)


@cache
def like(accelerator: Accelerator) -> str:
    """The measured preset that it says it is like, or else the nearest by its numbers."""
    name = accelerator.like or nearest(accelerator, tuple(presets.preset_names("accelerator")))
    # A preset that was not measured is like one that was.
    return preset(name).like or name


def library_accelerator(library: Library, accelerator: Accelerator) -> str:
    """A library that was calibrated on a user's own accelerator lists it by name."""
    listed = any(accelerator.name in each.accelerators for each in library.generations.values())
    if not library.generations or (listed and accelerator.name not in presets.preset_names("accelerator")):
        return accelerator.name
    return like(accelerator)


def stand_in_warnings(library: Library, accelerator: Accelerator) -> list[str]:
    if (name := library_accelerator(library, accelerator)) == accelerator.name:
        return []
    reason = "" if accelerator.like else ", the nearest by its numbers; `accelerator.like` names another"
    return [f"the costs of library '{library.name}' on {accelerator.name} are those on {name}{reason}"]
