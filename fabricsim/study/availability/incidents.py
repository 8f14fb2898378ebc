"""Drawn failures and listed faults in one form, with what is known of each part worked out once."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from fabricsim.spec.failures import PartKind
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.failures import Failures, Part
from fabricsim.topology.reach import Strike
from fabricsim.topology.wiring import Wiring


class Cause(NamedTuple):
    name: str
    of: PartKind


# Not a failure, but what one leaves behind: a replica whose spares hang from other switches than its own.
FAR_SPARES = Cause("far spares", "gpu")


class Damaged(NamedTuple):
    """A part in one of its ways of failing."""

    cause: Cause
    faults: tuple[Fault, ...]
    strike: Strike
    # Parts of one kind slow a replica alike. Those at one place, such as the links of one GPU, add up.
    kind: Hashable
    place: int | None
    # For each network, its links in any plane.
    links: dict[int, list[int]]


class Incident(NamedTuple):
    start_ps: float
    end_ps: float
    part: Damaged


class Incidents:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self.failures = wiring, Failures(wiring)
        self._part = functools.lru_cache(2**17)(self._drawn)
        listed = [each for each in wiring.topology.faults if each.kind != "corrupt"]
        self._listed = [
            Incident(each.at_ps, each.at_ps + (each.duration_ps or math.inf), self._damaged(_cause_of(each), [each]))
            for each in listed
        ]
        causes = [Cause(each.name, each.of) for each in self.failures.sources]
        self.causes = list(dict.fromkeys([*causes, *(each.part.cause for each in self._listed)]))

    def _drawn(self, part: Part) -> Damaged:
        return self._damaged(Cause(part.source.name, part.source.of), self.failures.faults(part))

    def _damaged(self, cause: Cause, faults: list[Fault]) -> Damaged:
        strike, fault, links = Strike.of(self._wiring, faults), faults[0], dict[int, list[int]]()
        for (network, _), struck in strike.links.items():
            links[network] = sorted({*links.get(network, ()), *struck})
        roles, place = set[str](), None
        for network, own in links.items():
            plane = self._wiring.networks[network].plane
            roles.update(plane.roles[plane.tail[own]].tolist())
            place = int(plane.tail[own[0]]) if cause.of == "link" else None
        how = fault.kind, fault.rate_Bps, fault.ber, fault.frame_loss
        kind = cause.of, tuple(links), len(strike.links), frozenset(roles), how
        return Damaged(cause, tuple(faults), strike, kind, place, links)

    def draw(self, seed: int, over_ps: int) -> list[Incident]:
        events = self.failures.draw(seed, over_ps / PS_PER_S)
        drawn = [Incident(each.start_s * PS_PER_S, each.end_s * PS_PER_S, self._part(each.part)) for each in events]
        listed = [each for each in self._listed if each.start_ps < over_ps]
        return sorted([*listed, *drawn], key=lambda each: each.start_ps)


def _cause_of(fault: Fault) -> Cause:
    of: PartKind = "gpu" if fault.crash else "link" if fault.link or (fault.node or "").startswith("gpu") else "switch"
    return Cause(fault.name or f"listed {of}", of)
