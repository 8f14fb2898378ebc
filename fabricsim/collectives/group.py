"""Where a group's members sit: which share a scale-up domain, and the rings and rails through them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricsim.collectives.plan import Ints
from fabricsim.spec.topology import Topology

# Algorithms with a message for every pair are avoided in groups above the first size, and refused above the second.
USUAL_DENSE_MEMBERS, MAX_DENSE_MEMBERS = 1024, 2048


@dataclass(frozen=True)
class Group:
    """All that an algorithm needs to know of a placement, so that groups placed alike are equal."""

    # Each member's domain, numbered from 0 in the order met.
    domain_of: tuple[int, ...]
    mesh: bool = False
    switches_reduce: bool = False

    @classmethod
    def of(cls, gpus: tuple[int, ...], topology: Topology, apart: bool = False) -> "Group":
        """Members that are `apart` reach each other only by the scale-out network."""
        numbers: dict[int, int] = {}
        span, kind = 1 if apart else topology.domain_gpus, topology.fabric.layout.kind
        domain_of = tuple([numbers.setdefault(gpu // span, len(numbers)) for gpu in gpus])
        switched = kind not in ("full-mesh", "torus")
        return cls(domain_of, kind == "full-mesh", switched and topology.fabric.switch.reduction)

    @property
    def size(self) -> int:
        return len(self.domain_of)

    @cached_property
    def domain_ids(self) -> Ints:
        return np.array(self.domain_of, dtype=np.int64)

    @cached_property
    def domains(self) -> list[Ints]:
        return [np.flatnonzero(self.domain_ids == number) for number in range(max(self.domain_of) + 1)]

    @cached_property
    def rails(self) -> Ints:
        """A row per rail, with its member in each domain. In a domain with few members, each serves several."""
        count = max(map(len, self.domains))
        return np.stack([members[np.arange(count) * len(members) // count] for members in self.domains], axis=1)

    @cached_property
    def own_rails(self) -> Ints:
        """The first rail that each member serves."""
        return np.unique(self.rails, return_index=True)[1] // len(self.domains)

    def rings(self) -> Ints:
        """A row per ring. Across domains each leaves by another NIC; on a mesh they use every link alike."""
        if len(self.domains) == 1:
            if not self.mesh or self.size < 3:
                return np.arange(self.size)[None]
            others = self.size - 1
            paths = (np.arange(others)[:, None] + _zigzag(others)) % others
            return np.pad(np.vstack([paths, paths[:, ::-1]]), ((0, 0), (0, 1)), constant_values=others)
        parts = []
        for number, members in enumerate(self.domains):
            count = len(members)
            starts = np.arange(len(self.rails))[:, None] * count // len(self.rails)
            paths = members[(starts + (_zigzag(count) if self.mesh else np.arange(count))) % count]
            # Every other domain is crossed backwards, so that a ring enters it on the rail that it left by.
            parts.append(paths[:, ::-1] if number % 2 else paths)
        return np.hstack(parts)


def _zigzag(count: int) -> Ints:
    """0, 1, -1, 2, -2, ...: Walecki's path, whose rotations cover a complete graph evenly."""
    places = np.arange(count)
    return np.where(places % 2, (places + 1) // 2, -(places // 2))
