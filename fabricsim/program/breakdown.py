"""What a run of a Program shows: its ops in time, and a rank's time in parts that sum to the whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fabricsim.program.program import Collective, Kernel
from fabricsim.topology.plane import Ints

# An instant belongs to the first part under way. Communication counts only where no kernel hides it.
PARTS = ("compute", "library", "wire", "waiting", "host")

# Starts and ends.
Spans = tuple[Ints, Ints]


class Timeline(NamedTuple):
    """One rank's ops, from the Program's start."""

    ops: list[Kernel | Collective]
    starts_ps: Ints
    ends_ps: Ints


class CollectiveRow(NamedTuple):
    op: str
    algorithm: str
    ranks: int
    first_arrival_ps: int
    last_arrival_ps: int
    finish_ps: int


def _covered_ps(starts: Ints, ends: Ints) -> int:
    """The time in at least one span. Which start belongs to which end makes no difference to that."""
    starts, ends = np.sort(starts, kind="stable"), np.sort(ends, kind="stable")
    return int((ends - starts).sum() - np.maximum(0, ends[:-1] - starts[1:]).sum())


def split_ps(spans: Mapping[str, Spans], total_ps: int) -> dict[str, int]:
    """Time in which nothing is under way is waiting too: for slower ranks to finish."""
    parts: dict[str, int] = {}
    for count, part in enumerate(PARTS, 1):
        so_far = (np.concatenate(side) for side in zip(*(spans[name] for name in PARTS[:count]), strict=True))
        parts[part] = _covered_ps(*so_far) - sum(parts.values())
    parts["waiting"] += total_ps - sum(parts.values())
    return parts
