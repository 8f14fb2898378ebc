"""One plane of a fabric as a networkx graph.

Nodes are `gpu0`, `gpu1`, ... and then the switches, lowest tier first; each has a `role`.
An edge is one full-duplex link and may carry its own `rate_Bps` and `latency_ps`.
"""

import itertools
import math
from collections import Counter

import networkx as nx

from fabricsim.spec.base import KeyProblem
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.failures import NetworkName
from fabricsim.spec.layout import FullMesh, Graph, LeafSpine, SingleTier, Torus
from fabricsim.spec.scenario import System
from fabricsim.topology.graph_files import read_graph

# Routing compares every link with every destination.
MAX_LINKS_TIMES_GPUS = 2**29


class _Plane:
    def __init__(self, gpus: int) -> None:
        self.gpus = [f"gpu{index}" for index in range(gpus)]
        self.graph = nx.MultiGraph()
        self.graph.add_nodes_from(self.gpus, role="gpu")
        self._counts: Counter[str] = Counter()
        self._links = 0

    def add(self, role: str) -> str:
        name = f"{role}{self._counts[role]}"
        self._counts[role] += 1
        self.graph.add_node(name, role=role)
        return name

    def join(self, a: str, b: str, **attributes: float) -> None:
        self._links += 2
        if self._links * len(self.gpus) > MAX_LINKS_TIMES_GPUS:
            raise KeyProblem("kind", f"needs over {self._links // 2:,} links a plane; use fewer links or GPUs")
        self.graph.add_edge(a, b, **attributes)


def build_plane(system: System, network: NetworkName) -> nx.MultiGraph:
    """The scale-up fabric is one island per domain; the scale-out network spans them all."""
    topology = system.topology
    fabric = topology.fabrics[network]
    plane = _Plane(topology.gpus)
    span = topology.domain_gpus if network == "fabric" else topology.gpus
    try:
        for first in range(0, topology.gpus, span):
            gpus = plane.gpus[first : first + span]
            match fabric.layout:
                case SingleTier():
                    switch = plane.add("switch")
                    for gpu in gpus:
                        plane.join(gpu, switch)
                case LeafSpine():
                    _leaf_spine(plane, gpus, fabric, fabric.layout, topology.domain_gpus)
                case FullMesh():
                    for a, b in itertools.combinations(gpus, 2):
                        plane.join(a, b)
                case Torus():
                    _torus(plane, gpus, fabric.layout.dims)
                case Graph():
                    _copy_graph(plane, gpus, read_graph(fabric.layout), f"domain{first // span}-" if first else "")
    except KeyProblem as problem:
        raise system.document.error(f"{network}.layout.{problem.key}", str(problem)) from None
    _check_radix(system, network, plane.graph)
    return plane.graph


def _leaf_spine(plane: _Plane, gpus: list[str], fabric: Fabric, layout: LeafSpine, domain_gpus: int) -> None:
    hosts = gpus
    if layout.gpus_per_nic > 1:
        hosts = [plane.add("nic") for _ in range(0, len(gpus), layout.gpus_per_nic)]
        for index, gpu in enumerate(gpus):
            plane.join(gpu, hosts[index // layout.gpus_per_nic])
    per_leaf = layout.gpus_per_leaf // layout.gpus_per_nic
    rails = max(1, domain_gpus // layout.gpus_per_nic) if layout.kind == "rail-optimised" else 1
    leaves: dict[tuple[int, int], str] = {}
    for index, host in enumerate(hosts):
        place = (index // (rails * per_leaf), index % rails)
        if place not in leaves:
            leaves[place] = plane.add("leaf")
        plane.join(host, leaves[place])
    if len(leaves) == 1:
        return
    uplink = fabric.links[-1]
    uplinks = per_leaf * fabric.link.rate_Bps / uplink.rate_Bps / (layout.oversubscription or 1)
    for _ in range(layout.spines or math.ceil(uplinks / layout.links_per_spine - 1e-9)):
        spine = plane.add("spine")
        for leaf, _ in itertools.product(leaves.values(), range(layout.links_per_spine)):
            plane.join(leaf, spine, rate_Bps=uplink.rate_Bps, latency_ps=uplink.delay_ps)


def _torus(plane: _Plane, gpus: list[str], dims: tuple[int, ...]) -> None:
    if math.prod(dims) != len(gpus):
        raise KeyProblem("dims", f"hold {math.prod(dims)} GPUs, but there are {len(gpus)}; change one of them")
    stride = 1
    for length in dims:
        for index, gpu in enumerate(gpus):
            position = index // stride % length
            if length > 1:
                plane.join(gpu, gpus[index + ((position + 1) % length - position) * stride])
        stride *= length


def _copy_graph(plane: _Plane, gpus: list[str], graph: nx.MultiGraph, prefix: str) -> None:
    key = "file" if graph.graph["from_file"] else "edges"
    own = [node for node, role in graph.nodes(data="role") if role == "gpu"]
    if len(own) != len(gpus):
        fix = "name the GPUs gpu0, gpu1, ... or change `gpus`"
        raise KeyProblem(key, f"the graph has {len(own)} GPUs, but {len(gpus)} are needed; {fix}")
    islands = {node: island for island, nodes in enumerate(nx.connected_components(graph)) for node in nodes}
    if apart := [gpu for gpu in own if islands[gpu] != islands[own[0]]]:
        raise KeyProblem(key, f"{apart[0]} cannot reach {own[0]}; add a link")
    # Numbering switches by their distance from the GPUs lets tiered graphs run on one virtual channel.
    # Within a layer they keep the file's order, since networkx's depends on Python's hash seed.
    order = {node: place for place, node in enumerate(graph)}
    layers = [sorted(layer, key=order.__getitem__) for layer in nx.bfs_layers(graph, own)]
    names = dict(zip(own, gpus, strict=True)) | {node: prefix + node for layer in layers[1:] for node in layer}
    plane.graph.add_nodes_from((names[node] for layer in layers[1:] for node in layer), role="switch")
    for a, b, attributes in graph.edges(data=True):
        if a in names:
            plane.join(names[a], names[b], **attributes)


def _check_radix(system: System, network: NetworkName, graph: nx.MultiGraph) -> None:
    ports = system.topology.fabrics[network].switch.ports
    for node, role in graph.nodes(data="role"):
        if ports and role not in ("gpu", "nic") and graph.degree(node) > ports:
            raise system.document.error(
                f"{network}.switch.ports",
                f"{node} needs {graph.degree(node)} ports but has {ports}; "
                "raise this, add a tier to the layout, or use fewer GPUs",
            )
