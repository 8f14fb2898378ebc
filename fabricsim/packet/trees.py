"""Multicast and reduction in the switch, as messages that each cross one link of a tree.

A plane has a tree for each of a GPU's ports, and each tree carries a share in proportion to its rate, in chunks.
A switch passes a chunk up once all its children's have arrived, so each leg has the fabric's own framing, flow control
and recovery. Left out: a limit on the adders' memory. A leg whose link dies moves to the same link of the other planes;
the rest of its tree is not built again.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from fabricsim.packet.core.framing import round_up
from fabricsim.packet.graph import ADDED, PUSHED, MessageGraph, Tree
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Floats, Ints, Mask, Plane
from fabricsim.topology.routes import UNREACHABLE, Routes

# Smaller chunks would cost more events than the nanoseconds that they save.
SMALL_CHUNK_BYTES = 512


class _Branches(NamedTuple):
    """Links that lead away from the root, and the share of the tree's GPUs that lie beyond each."""

    links: Ints
    shares: Floats


class _Shape(NamedTuple):
    root: int
    to_sources: _Branches
    to_destinations: _Branches

    @property
    def links(self) -> Ints:
        return np.union1d(self.to_sources.links, self.to_destinations.links)


def _branches(plane: Plane, routes: Routes, root: int, gpus: Ints, turn: int, trees_on: Ints) -> _Branches:
    """A shortest-path tree from `root` to `gpus`. It reuses its own links, and avoids those of other trees."""
    into: dict[int, int] = {}
    served: Counter[int] = Counter()
    for gpu in gpus.tolist():
        node = root
        while node != gpu:
            links = plane.first_link[node] + routes.ports(node, gpu)
            used = [link for link in links.tolist() if plane.head[link] in into]
            if used:
                link = used[0]
            else:
                free = links[trees_on[links] == trees_on[links].min()]
                link = int(free[turn % len(free)])
            node = int(plane.head[link])
            served[into.setdefault(node, link)] += 1
    return _Branches(np.array(list(served), dtype=np.int64), np.array(list(served.values())) / len(gpus))


def _shapes(plane: Plane, routes: Routes, tree: Tree, members: Ints) -> list[tuple[_Shape, float]]:
    """One plane's trees, with their rates. Each takes the root from which it meets the earlier ones least."""
    reach = np.where(plane.forwards, routes.hops[:, members].max(axis=1), UNREACHABLE)
    if reach.min() == UNREACHABLE:
        return []
    ports, first = int(plane.degree[members].min()), int(members[0])
    roots = np.roll(np.flatnonzero(reach == reach.min()), -first)
    trees_on, found = np.zeros(plane.links, dtype=np.int64), list[_Shape]()

    def grown_from(root: int) -> _Shape:
        ends = tree.sources, tree.destinations
        return _Shape(root, *(_branches(plane, routes, root, gpus, first, trees_on) for gpus in ends))

    for _ in range(ports):
        options = []
        for root in roots.tolist():
            options.append(grown_from(root))
            if not trees_on[options[-1].links].any():
                break
        found.append(min(options, key=lambda shape: trees_on[shape.links].sum()))
        trees_on[found[-1].links] += 1
        roots = np.append(roots[roots != found[-1].root], found[-1].root)
    return [(shape, float((plane.rate_Bps[shape.links] / trees_on[shape.links]).min())) for shape in found]


def add_tree(graph: MessageGraph, tree: Tree, hardware: Hardware, dead: Mask) -> None:
    members = np.union1d(tree.sources, tree.destinations)
    number = int(np.ptp(members // hardware.topology.domain_gpus) > 0)
    network, fabric = hardware.wiring.networks[number], hardware.sizings[number].fabric
    plane = network.plane
    plane_routes = hardware.routes_without(network, dead)
    shapes = {routes: _shapes(plane, routes, tree, members) for routes in dict.fromkeys(plane_routes)}
    usable = [(index, *each) for index, routes in enumerate(plane_routes) for each in shapes[routes]]
    if not usable:
        # Name the GPU that the fewest nodes can still reach.
        gpu = members[np.argmin(sum((routes.hops[:, members] < UNREACHABLE).sum(axis=0) for routes in plane_routes))]
        raise SimulationError(f"GPU {gpu} (gpu{gpu}) is cut off: no switch reaches it and the rest of its group")
    total_Bps, left_bytes = sum(rate_Bps for *_, rate_Bps in usable), tree.size_bytes
    for turn in range(len(usable)):
        index, shape, rate_Bps = usable[(members[0] + turn) % len(usable)]
        share_bytes = round_up(max(1, math.ceil(tree.size_bytes * rate_Bps / total_Bps - 1e-3)), fabric.stripe_bytes)
        chunk_bytes = max(SMALL_CHUNK_BYTES, ceil_div(share_bytes, tree.max_chunks))
        chunk_bytes = round_up(chunk_bytes, fabric.format.payload_bytes)
        size_bytes = min(share_bytes, left_bytes)
        chunks = np.minimum(chunk_bytes, size_bytes - np.arange(0, max(1, size_bytes), chunk_bytes))
        _add_share(graph, tree, plane, network.first_link + index * plane.links, shape, chunks)
        left_bytes -= size_bytes
        if not left_bytes:
            return


def _add_share(graph: MessageGraph, tree: Tree, plane: Plane, first_link: int, shape: _Shape, chunks: Ints) -> None:
    root, to_sources, to_destinations = shape
    up, down = plane.reverse[to_sources.links], to_destinations.links
    # A node's gates, a column per chunk: its sum is ready to go up; its copy is ready to go down.
    # A GPU at the edge needs none of its own.
    summed = np.zeros((plane.nodes, len(chunks)), dtype=np.int64)
    copied = summed.copy()
    summed[tree.sources], copied[tree.destinations] = tree.after[:, None], tree.done[:, None]
    adders, copiers = np.union1d(plane.head[up], [root]), np.setdiff1d(plane.tail[down], [root])
    summed[adders] = graph.gates((len(adders), len(chunks)))
    copied[copiers] = graph.gates((len(copiers), len(chunks)))
    copied[root] = summed[root]
    inner = np.isin(tree.sources, adders)
    graph.then(tree.after[inner, None], summed[tree.sources[inner]])
    inner = np.isin(tree.destinations, [*copiers, root])
    graph.then(copied[tree.destinations[inner]], tree.done[inner, None])
    adds = len(tree.sources) > 1 and tree.split != "gather"
    for links, gates, shares, split, kind in (
        (up, summed, to_sources.shares, "gather", ADDED if adds else PUSHED),
        (down, copied, to_destinations.shares, "scatter", PUSHED),
    ):
        sizes = np.ceil(shares[:, None] * chunks - 1e-6) if tree.split == split else chunks
        near, far = plane.tail[links], plane.head[links]
        src, dst = (np.where(end < plane.gpus, end, -1)[:, None] for end in (near, far))
        graph.send(src, dst, sizes, gates[near], gates[far], link=first_link + links[:, None], kind=kind)
