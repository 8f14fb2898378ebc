"""What is on the wire, described roughly enough that packet runs of it can be used again."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fabricsim.collectives.plan import Phase, Plan
from fabricsim.network.fast.cache import digest
from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.network.flows import FlowSet
from fabricsim.topology.plane import Ints

# A transfer with less time on the wire is a burst, whose latency matters. A longer one is a flow, whose rate does.
BULK_PS = 30_000_000


def rounded(value: float) -> int:
    """To 1, 2, 3, 4, 6, 8, 12..."""
    if value < 2.5:
        return round(value)
    unit = 2 ** (math.floor(math.log2(value)) - 1)
    return int(unit * (2 if value < 2.45 * unit else 3 if value < 3.46 * unit else 4))


@dataclass(frozen=True, eq=False)
class Placed:
    plan: Plan
    gpus: tuple[int, ...]
    # Of the plan.
    key: str

    @classmethod
    def of(cls, plan: Plan, gpus: tuple[int, ...]) -> "Placed":
        return cls(plan, gpus, digest(plan))

    @classmethod
    def of_flows(cls, flows: FlowSet) -> "Placed":
        """Members are numbered as they first appear, so that flows which differ only in their GPUs share a plan."""
        ends = np.column_stack([flows.src, flows.dst]).ravel()
        gpus, firsts, places = np.unique(ends, return_index=True, return_inverse=True)
        order, sizes = np.argsort(firsts), np.maximum(1.0, flows.size_bytes)
        src, dst = np.argsort(order)[places].reshape(-1, 2).T.copy()
        issue_ps = flows.issue_ps.astype(np.float64) if flows.issue_ps.any() else None
        phase = Phase(src, dst, sizes, pulled=flows.pulled, issue_ps_per_byte=issue_ps)
        return cls.of(Plan("", len(gpus), 0, (phase,)), tuple(gpus[order].tolist()))

    def on(self, gpus: tuple[int, ...]) -> "Placed":
        return Placed(self.plan, gpus, self.key)

    def moved(self, to: dict[int, int]) -> "Placed":
        return self.on(tuple(map(to.__getitem__, self.gpus)))


@dataclass(frozen=True, eq=False)
class Source:
    """One party to an episode. Equal ones are made once, so that they can be told by identity.

    A `cycle` runs its stages in turn, again and again, and each GPU pauses for `gap_ps` before each. A `burst` does so
    too, with all its GPUs in step. A `bulk` transfer runs its one stage once, at whatever size fills the episode. A
    `load` starts one of its stage's flows every `gap_ps`, at random.
    """

    kind: Literal["cycle", "burst", "bulk", "load"]
    # Jobs have connections of their own.
    job: int
    traffic_class: str
    # Each stage has plans that run side by side.
    stages: tuple[tuple[Placed, ...], ...]
    # About how long its stages take alone.
    time_ps: float
    gap_ps: float = 0

    @property
    def repeats(self) -> bool:
        return self.kind in ("cycle", "burst")

    @property
    def period_ps(self) -> float:
        return self.time_ps + len(self.stages) * self.gap_ps

    @cached_property
    def gpus(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(gpu for stage in self.stages for each in stage for gpu in each.gpus))

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """All but where it runs, and for which job."""
        plans = tuple(tuple(each.key for each in stage) for stage in self.stages)
        return self.kind, self.traffic_class, plans, round(self.time_ps), round(self.gap_ps, 3)

    @property
    def key(self) -> tuple[object, ...]:
        return self.shape, self.job, tuple(each.gpus for stage in self.stages for each in stage)

    def moved(self, to: dict[int, int]) -> "Source":
        return replace(self, stages=tuple(tuple(each.moved(to) for each in stage) for stage in self.stages))


class Variant(NamedTuple):
    """A cycle that takes another's place in a further episode, and the share of the time for which it speaks."""

    source: Source
    share: float


def _lowest(gpus: Collection[int], alike: Ints) -> dict[int, int]:
    """Each in turn takes the lowest GPU that is left of those that are like it."""
    labels = alike.tolist()
    free = {label: iter(np.flatnonzero(alike == label).tolist()) for label in {labels[gpu] for gpu in gpus}}
    return {gpu: next(free[labels[gpu]]) for gpu in gpus}


def _with_first_ends(sources: Sequence[Source], link_groups: LinkGroups) -> list[Source]:
    """Cycles move to the first GPUs that have the same switches, and the rest to the first in the same groups too."""
    in_order = sorted(sources, key=lambda source: source.kind != "cycle")
    to = _lowest(dict.fromkeys(gpu for source in in_order for gpu in source.gpus), alike := link_groups.places)
    sources = [source.moved(to) for source in sources]
    cycles = (source for source in sources if source.kind == "cycle")
    for groups in dict.fromkeys(tuple(each.gpus for each in stage) for cycle in cycles for stage in cycle.stages):
        alike = alike * (len(groups) + 1)
        for number, gpus in enumerate(groups, start=1):
            alike[list(gpus)] += number
        if alike.max() > 2**40:
            alike = np.unique(alike, return_inverse=True)[1]
    to = _lowest(dict.fromkeys(gpu for source in sources if source.kind != "cycle" for gpu in source.gpus), alike)
    return [source if source.kind == "cycle" else source.moved(to) for source in sources]


def canonical(sources: Sequence[Source], link_groups: LinkGroups) -> list[Source]:
    """The same meeting on the lowest GPUs that it can take, with its jobs numbered as they appear."""
    jobs = list(dict.fromkeys(source.job for source in sources))
    found = [replace(source, job=jobs.index(source.job)) for source in sources]
    if not link_groups.tiered:
        return found
    found = _with_first_ends(found, link_groups)
    gpus = tuple(sorted({gpu for source in found for gpu in source.gpus}))
    to = dict(zip(gpus, link_groups.canonical(gpus), strict=True))
    return [source.moved(to) for source in found]
