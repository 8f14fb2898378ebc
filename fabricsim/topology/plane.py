"""One plane's graph as arrays of directed links."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fabricsim.spec.fabric import Fabric

if TYPE_CHECKING:
    import networkx as nx

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Cable(NamedTuple):
    """A full-duplex link between two nodes, by their numbers."""

    a: int
    b: int
    rate_Bps: float
    latency_ps: int


@dataclass(frozen=True, eq=False)
class Plane:
    """Node `g` is GPU `g`. Links are sorted by the node they leave, so port `p` is link `first_link[node] + p`."""

    gpus: int
    names: list[str]
    roles: NDArray[np.str_]
    node_latency_ps: Ints
    forwards: Mask
    first_link: Ints
    tail: Ints
    head: Ints
    reverse: Ints
    rate_Bps: Floats
    latency_ps: Ints

    @classmethod
    def of(cls, nodes: dict[str, str], cables: list[Cable], fabric: Fabric) -> Self:
        """`nodes` has each one's name and role."""
        names, roles = list(nodes), np.array(list(nodes.values()))
        ends = np.array([cable[:2] for cable in cables], dtype=np.int64).reshape(-1, 2)
        rates = np.array([cable.rate_Bps for cable in cables], dtype=np.float64)
        delays = np.array([cable.latency_ps for cable in cables], dtype=np.int64)
        tail, head = ends.ravel(), ends[:, ::-1].ravel()
        order = np.lexsort((head, tail))
        gpus = int((roles == "gpu").sum())
        return cls(
            gpus=gpus,
            names=names,
            roles=roles,
            # A shared NIC's own delay is in `endpoint.latency`.
            node_latency_ps=np.where(roles == "nic", 0, fabric.switch.latency_ps),
            # GPUs pass on others' packets only where they are wired to each other.
            forwards=(roles != "gpu") | bool((ends < gpus).all(axis=1).any()),
            first_link=np.searchsorted(tail[order], np.arange(len(names) + 1)),
            tail=tail[order],
            head=head[order],
            reverse=np.argsort(order)[order ^ 1],
            rate_Bps=rates[order // 2],
            latency_ps=delays[order // 2],
        )

    @cached_property
    def graph(self) -> "nx.MultiGraph":
        """An edge for each cable. A run needs none of it, and networkx takes longer to import than a short run."""
        import networkx as nx

        graph = nx.MultiGraph()
        graph.add_nodes_from((name, {"role": role}) for name, role in zip(self.names, self.roles.tolist(), strict=True))
        for link in np.flatnonzero(self.tail < self.head):
            ends = self.names[self.tail[link]], self.names[self.head[link]]
            graph.add_edge(*ends, rate_Bps=float(self.rate_Bps[link]), latency_ps=int(self.latency_ps[link]))
        return graph

    @property
    def nodes(self) -> int:
        return len(self.names)

    @property
    def links(self) -> int:
        return len(self.tail)

    @property
    def is_uplink(self) -> Mask:
        return np.asarray((self.roles[self.tail] == "spine") | (self.roles[self.head] == "spine"))

    @property
    def degree(self) -> Ints:
        return np.diff(self.first_link)
