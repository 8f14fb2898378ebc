"""One plane's graph as arrays of directed links."""

from dataclasses import dataclass
from typing import Self

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from fabricsim.spec.fabric import Fabric

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Plane:
    """Node `g` is GPU `g`. Links are sorted by the node they leave, so port `p` is link `first_link[node] + p`."""

    graph: nx.MultiGraph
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
    def of(cls, graph: nx.MultiGraph, fabric: Fabric) -> Self:
        names = list(graph)
        index = {name: number for number, name in enumerate(names)}
        roles = np.array([role for _, role in graph.nodes(data="role")])
        edges = list(graph.edges(data=True))
        ends = np.array([(index[a], index[b]) for a, b, _ in edges], dtype=np.int64).reshape(-1, 2)
        rates = np.array([data.get("rate_Bps", fabric.link.rate_Bps) for *_, data in edges], dtype=np.float64)
        delays = np.array([data.get("latency_ps", fabric.link.delay_ps) for *_, data in edges], dtype=np.int64)
        tail, head = ends.ravel(), ends[:, ::-1].ravel()
        order = np.lexsort((head, tail))
        gpus = int((roles == "gpu").sum())
        return cls(
            graph=graph,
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
