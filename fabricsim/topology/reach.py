"""Which GPUs can still reach each other while links are down, and which links a group of GPUs uses.

Left out: a GPU with several links in one plane is taken to pass on packets, even where it does not.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fabricsim.spec.topology import Fault
from fabricsim.topology.plane import Ints, Mask
from fabricsim.topology.routes import UNREACHABLE
from fabricsim.topology.wiring import Network, Wiring

# The number of a network, and of a plane in it.
PlaneKey = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Strike:
    """What one failure hits: GPUs that crash, and in each plane the links that are down, slow or dirty."""

    gpus: frozenset[int]
    links: dict[PlaneKey, frozenset[int]]
    is_down: bool

    @classmethod
    def of(cls, wiring: Wiring, faults: Sequence[Fault]) -> Self:
        gpus = frozenset(int(each.node.removeprefix("gpu")) for each in faults if each.crash and each.node)
        links = defaultdict[PlaneKey, set[int]](set)
        for fault in faults:
            struck = wiring.links_of(fault)
            for number, network in enumerate(wiring.networks):
                # The links of a GPU that passes on nothing matter to nobody else.
                if not fault.crash or network.plane.forwards[0]:
                    for link in struck[(network.links.start <= struck) & (struck < network.links.stop)].tolist():
                        plane, local = divmod(link - network.first_link, network.plane.links)
                        links[number, plane].add(local)
        return cls(gpus, {key: frozenset(each) for key, each in links.items()}, faults[0].kind == "down")


@dataclass(frozen=True)
class Damage:
    """The fabric under some strikes."""

    crashed: frozenset[int]
    # GPUs outside the main part of half the planes or more. Any two others meet in some plane.
    suspects: frozenset[int]
    # For each network that has no whole plane, the part that each GPU is in, as [planes, GPUs].
    parts: dict[int, Ints]
    domain_gpus: int

    def _apart(self, rows: Ints, others: Ints, scale_out: bool) -> Mask:
        """Which pairs have no path. With `scale_out` they take that network even inside a domain."""
        apart = np.zeros((len(rows), len(others)), dtype=bool)
        crosses = (rows[:, None] // self.domain_gpus != others // self.domain_gpus) | scale_out
        for network, parts in self.parts.items():
            apart |= (crosses == bool(network)) & (parts[:, rows, None] != parts[:, None, others]).all(axis=0)
        return apart

    def joins(self, gpus: Sequence[int], others: Sequence[int], scale_out: bool) -> bool:
        """Whether each of these has a path to each of the others."""
        return not (self.suspects and self._apart(np.array(gpus), np.array(others), scale_out).any())

    def cut_off(self, gpus: Collection[int], scale_out: bool = False) -> set[int]:
        """Few of these GPUs without which the others can all reach each other."""
        suspects = sorted(self.suspects.intersection(gpus))
        if not suspects:
            return set()
        others = np.array(sorted(set(gpus) - self.crashed))
        apart, found = self._apart(np.array(suspects), others, scale_out), set()
        while apart.any():
            worst = int(apart.sum(axis=1).argmax())
            found.add(suspects[worst])
            apart[worst] = apart[:, others == suspects[worst]] = False
        return found


class Reach:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self._domain_gpus = wiring, wiring.topology.domain_gpus
        self._parts = functools.lru_cache(1024)(self._parts_of_plane)
        # The switch that each GPU hangs from in the scale-up fabric, or -1 where GPUs are wired to each other.
        plane = wiring.networks[0].plane
        heads = np.append(plane.head, 0)[plane.first_link[: plane.gpus]]
        self.first_hops: Ints = np.where(heads < plane.gpus, -1, heads)
        self.links_used = functools.lru_cache(4096)(self._links_used)

    def _parts_of_plane(self, number: int, dead: frozenset[frozenset[int]]) -> tuple[Ints, Mask]:
        """The part that each GPU is in, and whether that is not the largest of its domain or network."""
        from scipy.sparse import coo_array, csgraph

        plane = self.wiring.networks[number].plane
        alive = plane.tail < plane.head
        alive[[link for links in dead for link in links]] = False
        edges = np.ones(int(alive.sum())), (plane.tail[alive], plane.head[alive])
        of_nodes = csgraph.connected_components(coo_array(edges, (plane.nodes,) * 2), directed=False)[1]
        parts, span = of_nodes[: plane.gpus], plane.gpus if number else self._domain_gpus
        firsts = np.arange(0, plane.gpus, span)
        # Of parts with as many GPUs, one that still has a switch, and else the first.
        has_switch = np.bincount(of_nodes[plane.gpus :], minlength=plane.nodes)[parts] > 0
        standing = (2 * np.bincount(parts)[parts] + has_switch) * plane.nodes - parts
        return parts, standing < np.repeat(np.maximum.reduceat(standing, firsts), span)[: plane.gpus]

    def under(self, strikes: Iterable[Strike]) -> Damage:
        crashed, dead = set[int](), defaultdict[PlaneKey, list[frozenset[int]]](list)
        for strike in strikes:
            crashed |= strike.gpus
            for key, links in strike.links.items() if strike.is_down else ():
                dead[key].append(links)
        suspects, parts = set[int](), {}
        for number, network in enumerate(self.wiring.networks):
            if all((number, plane) in dead for plane in range(network.planes)):
                found = [self._parts(number, frozenset(dead[number, plane])) for plane in range(network.planes)]
                outside = np.flatnonzero(2 * np.sum([each for _, each in found], axis=0) >= network.planes)
                if len(outside):
                    parts[number] = np.array([each for each, _ in found])
                    suspects.update(outside.tolist())
        return Damage(frozenset(crashed), frozenset(suspects - crashed), parts, self._domain_gpus)

    def _links_used(self, gpus: tuple[int, ...]) -> list[Mask]:
        """For each network, the links of a plane that lie on a route of the collectives among these GPUs."""
        members = np.array(gpus)
        crosses = members[:, None] // self._domain_gpus != members // self._domain_gpus
        return [_on_routes(each, members, crosses == bool(number)) for number, each in enumerate(self.wiring.networks)]


def _on_routes(network: Network, gpus: Ints, sends: Mask) -> Mask:
    """`sends` says which of the GPUs sends to which."""
    plane, hops = network.plane, network.routes.hops[:, gpus]
    used, reached = np.zeros(plane.links, dtype=bool), np.zeros(hops.shape, dtype=bool)
    reached[gpus] = sends & (hops[gpus] < UNREACHABLE)
    while len(links := np.flatnonzero(np.take(reached.any(axis=1), plane.tail))):
        tails, heads = plane.tail[links], plane.head[links]
        taken = reached[tails] & (hops[heads] == hops[tails] - 1) & (plane.forwards[heads, None] | (hops[heads] == 0))
        used[links] |= taken.any(axis=1)
        rows, columns = taken.nonzero()
        reached[:] = False
        reached[heads[rows], columns] = hops[heads[rows], columns] > 0
    return used
