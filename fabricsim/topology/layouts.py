"""One plane of a fabric, wired by its layout.

Nodes are `gpu0`, `gpu1`, ... and then the switches, lowest tier first; each has a role.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from fabricsim.spec.base import KeyProblem
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.failures import NetworkName
from fabricsim.spec.layout import FullMesh, Graph, LeafSpine, SingleTier, Torus
from fabricsim.spec.scenario import System
from fabricsim.topology.plane import Cable, Plane

# Routing compares every link with every destination.
MAX_LINKS_TIMES_GPUS = 2**29


class _Cabling:
    def __init__(self, gpus: int, fabric: Fabric) -> None:
        self.nodes = {f"gpu{index}": "gpu" for index in range(gpus)}
        self.cables: list[Cable] = []
        self._gpus, self._rate_Bps, self._latency_ps = gpus, fabric.link.rate_Bps, fabric.link.delay_ps
        self._counts: Counter[str] = Counter()

    def add(self, role: str, name: str | None = None) -> int:
        self.nodes[f"{role}{self._counts[role]}" if name is None else name] = role
        self._counts[role] += 1
        return len(self.nodes) - 1

    def join(self, a: int, b: int, rate_Bps: float | None = None, latency_ps: int | None = None) -> None:
        self.cables.append(
            Cable(a, b, rate_Bps or self._rate_Bps, self._latency_ps if latency_ps is None else latency_ps)
        )
        if 2 * len(self.cables) * self._gpus > MAX_LINKS_TIMES_GPUS:
            raise KeyProblem("kind", f"needs over {len(self.cables):,} links a plane; use fewer links or GPUs")


def build_plane(system: System, network: NetworkName) -> Plane:
    """The scale-up fabric is one island per domain; the scale-out network spans them all."""
    topology = system.topology
    fabric = topology.fabrics[network]
    plane = _Cabling(topology.gpus, fabric)
    span = topology.domain_gpus if network == "fabric" else topology.gpus
    try:
        for first in range(0, topology.gpus, span):
            gpus = range(topology.gpus)[first : first + span]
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
                    _copy_graph(plane, gpus, fabric.layout, f"domain{first // span}-" if first else "")
    except KeyProblem as problem:
        raise system.document.error(f"{network}.layout.{problem.key}", str(problem)) from None
    built = Plane.of(plane.nodes, plane.cables, fabric)
    _check_radix(system, network, built)
    return built


def _leaf_spine(plane: _Cabling, gpus: range, fabric: Fabric, layout: LeafSpine, domain_gpus: int) -> None:
    hosts: Sequence[int] = gpus
    if layout.gpus_per_nic > 1:
        hosts = [plane.add("nic") for _ in range(0, len(gpus), layout.gpus_per_nic)]
        for index, gpu in enumerate(gpus):
            plane.join(gpu, hosts[index // layout.gpus_per_nic])
    per_leaf = layout.gpus_per_leaf // layout.gpus_per_nic
    rails = max(1, domain_gpus // layout.gpus_per_nic) if layout.kind == "rail-optimised" else 1
    leaves: dict[tuple[int, int], int] = {}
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


def _torus(plane: _Cabling, gpus: range, dims: tuple[int, ...]) -> None:
    if math.prod(dims) != len(gpus):
        raise KeyProblem("dims", f"hold {math.prod(dims)} GPUs, but there are {len(gpus)}; change one of them")
    stride = 1
    for length in dims:
        for index, gpu in enumerate(gpus):
            position = index // stride % length
            if length > 1:
                plane.join(gpu, gpus[index + ((position + 1) % length - position) * stride])
        stride *= length


def _copy_graph(plane: _Cabling, gpus: range, layout: Graph, prefix: str) -> None:
    from fabricsim.topology.graph_files import nodes_by_tier, read_graph

    graph = read_graph(layout)
    own, *tiers = nodes_by_tier(graph, len(gpus))
    numbers = dict(zip(own, gpus, strict=True))
    for node in itertools.chain(*tiers):
        if prefix + node in plane.nodes:
            raise KeyProblem("file" if layout.file else "edges", f"a switch is named {node}, as a GPU is; rename it")
        numbers[node] = plane.add("switch", prefix + node)
    for a, b, attributes in graph.edges(data=True):
        if a in numbers:
            plane.join(numbers[a], numbers[b], **attributes)


def _check_radix(system: System, network: NetworkName, plane: Plane) -> None:
    ports = system.topology.fabrics[network].switch.ports
    for node, role, degree in zip(plane.names, plane.roles.tolist(), plane.degree.tolist(), strict=True):
        if ports and role not in ("gpu", "nic") and degree > ports:
            raise system.document.error(
                f"{network}.switch.ports",
                f"{node} needs {degree} ports but has {ports}; raise this, add a tier to the layout, or use fewer GPUs",
            )
