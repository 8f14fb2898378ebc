"""Multicast and reduction in the switch, as messages that each cross one link of a tree.

Every plane carries an equal share, in chunks. A switch passes a chunk up once all its children's
have arrived, so each leg has the fabric's own framing, flow control and recovery. Left out: limits
on the switch's adders and their memory. A leg whose link dies
moves to the same link of the other planes; the rest of its tree is not built again.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from fabricsim.packet.core.framing import round_up
from fabricsim.packet.graph import MessageGraph, Tree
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


def _root(plane: Plane, routes: Routes, members: Ints) -> int | None:
    reach = np.where(plane.forwards, routes.hops[:, members].max(axis=1), UNREACHABLE)
    nearest = np.flatnonzero(reach == reach.min())
    return None if reach.min() == UNREACHABLE else int(nearest[members[0] % len(nearest)])


def _branches(plane: Plane, routes: Routes, root: int, gpus: Ints) -> _Branches:
    """A shortest-path tree from `root` to `gpus`, reusing links where it can."""
    into: dict[int, int] = {}
    served: Counter[int] = Counter()
    for gpu in gpus.tolist():
        node = root
        while node != gpu:
            links = plane.first_link[node] + routes.ports(node, gpu)
            used = [link for link in links.tolist() if plane.head[link] in into]
            link = used[0] if used else int(links[gpus[0] % len(links)])
            node = int(plane.head[link])
            served[into.setdefault(node, link)] += 1
    return _Branches(np.array(list(served), dtype=np.int64), np.array(list(served.values())) / len(gpus))


def add_tree(graph: MessageGraph, tree: Tree, hardware: Hardware, dead: Mask) -> None:
    members = np.union1d(tree.sources, tree.destinations)
    number = int(np.ptp(members // hardware.topology.domain_gpus) > 0)
    network, fabric = hardware.wiring.networks[number], hardware.sizings[number].fabric
    plane = network.plane
    plane_routes = hardware.routes_without(network, dead)
    shapes = {}
    for routes in dict.fromkeys(plane_routes):
        if (root := _root(plane, routes, members)) is not None:
            up, down = (_branches(plane, routes, root, gpus) for gpus in (tree.sources, tree.destinations))
            shapes[routes] = (root, up, down)
    usable = [index for index, routes in enumerate(plane_routes) if routes in shapes]
    if not usable:
        # Name the GPU that the fewest nodes can still reach.
        gpu = members[np.argmin(sum((routes.hops[:, members] < UNREACHABLE).sum(axis=0) for routes in plane_routes))]
        raise SimulationError(f"GPU {gpu} (gpu{gpu}) is cut off: no switch reaches it and the rest of its group")
    share_bytes = round_up(max(1, ceil_div(tree.size_bytes, len(usable))), fabric.stripe_bytes)
    chunk_bytes = round_up(max(SMALL_CHUNK_BYTES, ceil_div(share_bytes, tree.max_chunks)), fabric.format.payload_bytes)
    for turn, offset in enumerate(range(0, max(1, tree.size_bytes), share_bytes)):
        index = usable[(members[0] + turn) % len(usable)]
        size_bytes = min(share_bytes, tree.size_bytes - offset)
        chunks = np.minimum(chunk_bytes, size_bytes - np.arange(0, max(1, size_bytes), chunk_bytes))
        first_link = network.first_link + index * plane.links
        _add_share(graph, tree, plane, first_link, *shapes[plane_routes[index]], chunks)


def _add_share(
    graph: MessageGraph,
    tree: Tree,
    plane: Plane,
    first_link: int,
    root: int,
    to_sources: _Branches,
    to_destinations: _Branches,
    chunks: Ints,
) -> None:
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
    for links, gates, shares, split in (
        (up, summed, to_sources.shares, "gather"),
        (down, copied, to_destinations.shares, "scatter"),
    ):
        sizes = np.ceil(shares[:, None] * chunks - 1e-6) if tree.split == split else chunks
        near, far = plane.tail[links], plane.head[links]
        src, dst = (np.where(end < plane.gpus, end, -1)[:, None] for end in (near, far))
        graph.send(src, dst, sizes, after=gates[near], done=gates[far], link=first_link + links[:, None])
