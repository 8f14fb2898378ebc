"""The replicas as they are first placed, and what all seeds share: an example of each kind of damage, and its risk."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fabricsim.packet.hardware import Hardware
from fabricsim.runtime.serving.exposure import fatal_window_ps
from fabricsim.runtime.serving.placement import Stages
from fabricsim.runtime.serving.roster import gpus_of
from fabricsim.spec.failures import NetworkName
from fabricsim.spec.serving import Serving
from fabricsim.spec.topology import Fault
from fabricsim.study.availability.degradation import Degradation, Example
from fabricsim.study.availability.incidents import Damaged
from fabricsim.topology.plane import Mask
from fabricsim.topology.reach import Reach


class Slowing(NamedTuple):
    """Failed parts of one kind on a replica's routes: the most at one place."""

    kind: Hashable
    pool: int
    parts: int


def users_of(used: Sequence[Mask], part: Damaged) -> list[int]:
    """The replicas whose routes cross it. `used` is [replicas, links of a plane] for each network."""
    found = [np.flatnonzero(used[network][:, links].any(axis=1)).tolist() for network, links in part.links.items()]
    return found[0] if len(found) == 1 else sorted(set().union(*found))


class Pod:
    def __init__(
        self,
        hardware: Hardware,
        reach: Reach,
        workload: Serving,
        gpus: Sequence[int],
        placed: Sequence[Sequence[Stages]],
        degradation: Degradation,
    ) -> None:
        self.hardware, self.reach, self.workload, self.degradation = hardware, reach, workload, degradation
        # All that it may use, with the spares.
        self.gpus = gpus
        self.placed = [stages for pool in placed for stages in pool]
        self.pool_of = [number for number, pool in enumerate(placed) for _ in pool]
        self.first_gpus = [gpus_of(stages) for stages in self.placed]
        self.used = [np.array(each) for each in zip(*map(reach.links_used, self.first_gpus), strict=True)]
        # The first that is met stands for all that are like it.
        self.examples: dict[Slowing, Example] = {}
        self._chances: dict[Hashable, float] = {}
        self._windows_ps = functools.lru_cache(1024)(self._windows_of)

    def example(self, replica: int, gpus: tuple[int, ...], parts: Sequence[Damaged]) -> Example:
        """On GPUs as they were first placed if any such replica uses these parts, since those have tables already."""
        pool, users = self.pool_of[replica], set.intersection(*(set(users_of(self.used, part)) for part in parts))
        alike = [each for each in (replica, *sorted(users)) if each in users and self.pool_of[each] == pool]
        faults = tuple(fault for part in parts for fault in part.faults)
        return Example(pool, self.first_gpus[alike[0]] if alike else gpus, faults)

    def spread(self, replica: int, gpus: tuple[int, ...]) -> Slowing | None:
        """If on these GPUs it hangs from more switches than at first, which makes its routes longer."""
        first, pool = self.first_gpus[replica], self.pool_of[replica]
        before, after = (len(set(self.reach.first_hops[list(each)].tolist())) for each in (first, gpus))
        if after <= before:
            return None
        self.examples.setdefault(slowing := Slowing(("spread", before), pool, 1), Example(pool, gpus, (), first))
        return slowing

    def _windows_of(self, network: NetworkName, detection_ps: int, length_ps: int) -> tuple[int, int]:
        fault = Fault.model_construct(network=network, detection_ps=detection_ps, duration_ps=length_ps)
        return fatal_window_ps(self.hardware, fault), min(length_ps, self.hardware.as_noticed(fault).detection_ps)

    def windows_ps(self, part: Damaged, length_ps: float) -> tuple[int, int]:
        """Of a part that is down this long: while its frames are lost for good, and while routes still send it any."""
        fault = part.faults[0]
        return self._windows_ps(fault.network, fault.detection_ps, max(1, int(min(length_ps, fault.detection_ps + 1))))

    def chance(self, replica: int, gpus: tuple[int, ...], part: Damaged, window_ps: int) -> float:
        """That the replica loses data."""
        if (key := (part.kind, self.pool_of[replica], f"{window_ps:.2g}")) not in self._chances:
            self._chances[key] = self.degradation.chance(self.example(replica, gpus, [part]), window_ps)
        return self._chances[key]
