"""All shortest paths of a plane, as the set of ports to choose from at each node for each GPU."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Mask, Plane

UNREACHABLE = np.iinfo(np.int16).max
# Few enough rows to stay in the processor's cache.
_NODES_AT_ONCE = 32
_PORT_BITS = np.array([[128 >> port] for port in range(8)], dtype=np.uint8)

# GPU `g` is bit `g`, so one operation on two integers serves every destination.
GpuSet = int


@dataclass(frozen=True, eq=False)
class Routes:
    # choices[table[node, gpu]] is a count, and that many ports follow it. Entry 0 is the empty set.
    table: NDArray[np.int32]
    choices: NDArray[np.int32]
    hops: NDArray[np.int16]
    # Virtual channels that keep these routes free of deadlock.
    layers: int
    forwards: Mask

    def ports(self, node: int, gpu: int) -> NDArray[np.int32]:
        at = self.table[node, gpu]
        return self.choices[at + 1 : at + 1 + self.choices[at]]

    @property
    def has_alternatives(self) -> bool:
        """Whether two packets that leave a GPU by one link can take different paths."""
        return bool((self.choices[self.table[self.forwards]] > 1).any())


def find_routes(plane: Plane, alive: Mask | None = None) -> Routes:
    """Routes over the links that are `alive` (default: all)."""
    hops, served = _search(plane, np.ones(plane.links, dtype=bool) if alive is None else alive)
    return Routes(*_tabulate(plane, served), hops, _count_layers(plane, served), plane.forwards)


def _members(sets: Sequence[GpuSet], gpus: int) -> NDArray[np.uint8]:
    """A row of ones and zeros for each set."""
    width = ceil_div(gpus, 8)
    packed = np.frombuffer(b"".join([each.to_bytes(width, "little") for each in sets]), np.uint8)
    return np.unpackbits(packed.reshape(-1, width), axis=1, count=gpus, bitorder="little")


def _search(plane: Plane, alive: Mask) -> tuple[NDArray[np.int16], list[GpuSet]]:
    """Breadth-first from every GPU at once: the hops, and the GPUs to which each link is on a shortest path."""
    arriving: list[list[tuple[int, int]]] = [[] for _ in range(plane.nodes)]
    for link, tail, head in np.column_stack([np.arange(plane.links), plane.tail, plane.head])[alive].tolist():
        arriving[head].append((link, tail))
    forwards, served = plane.forwards.tolist(), [0] * plane.links
    frontier = {gpu: 1 << gpu for gpu in range(plane.gpus)}
    unreached = [(1 << plane.gpus) - 1 - frontier.get(node, 0) for node in range(plane.nodes)]
    # For each power of two, the GPUs whose distance from each node has that binary digit.
    digits, distance = defaultdict[int, list[GpuSet]](lambda: [0] * plane.nodes), 0
    while frontier:
        distance += 1
        reached = defaultdict[int, GpuSet](int)
        for head, gpus in frontier.items():
            for link, tail in arriving[head]:
                if new := gpus & unreached[tail]:
                    served[link] |= new
                    reached[tail] |= new
        own_digits = [digits[1 << place] for place in range(distance.bit_length()) if distance >> place & 1]
        for node, new in reached.items():
            unreached[node] ^= new
            for digit in own_digits:
                digit[node] |= new
        frontier = {node: new for node, new in reached.items() if forwards[node]}
    hops = np.zeros((plane.nodes, plane.gpus), dtype=np.int16)
    for first in range(0, plane.nodes, _NODES_AT_ONCE):
        nodes = slice(first, first + _NODES_AT_ONCE)
        for value, sets in [*digits.items(), (UNREACHABLE, unreached)]:
            if any(sets[nodes]):
                hops[nodes] += _members(sets[nodes], plane.gpus) * np.int16(value)
    return hops, served


def _tabulate(plane: Plane, served: list[GpuSet]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The table and the choices of `Routes`. Each set of ports is listed once, whichever nodes have it."""
    table = np.zeros((plane.nodes, plane.gpus), dtype=np.int32)
    choices = [0]

    @functools.cache
    def entry(port_bits: bytes) -> int:
        if not port_bits:
            return 0
        ports = np.flatnonzero(np.unpackbits(np.frombuffer(port_bits, np.uint8)))
        choices.extend([len(ports), *ports.tolist()])
        return len(choices) - len(ports) - 1

    only_port = np.int32(entry(b"\x80"))
    for node, (first, last) in enumerate(itertools.pairwise(plane.first_link.tolist())):
        if last - first == 1:
            np.multiply(_members(served[first:last], plane.gpus)[0], only_port, out=table[node])
        elif last > first:
            usable = _members(served[first:last] + [0] * ((first - last) % 8), plane.gpus).reshape(-1, 8, plane.gpus)
            # A row for each GPU, with a bit for each port. Single bytes sort far quicker than strings do.
            rows = np.ascontiguousarray(np.bitwise_or.reduce(usable * _PORT_BITS, axis=1).T)
            keys = rows if len(usable) == 1 else rows.view(f"S{len(usable)}")
            _, examples, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
            entries = [entry(bits) for bits in rows[examples].view(f"S{len(usable)}").ravel().tolist()]
            table[node] = np.array(entries, dtype=np.int32)[inverse]
    return table, np.array(choices, dtype=np.int32)


def _count_layers(plane: Plane, served: list[GpuSet]) -> int:
    """One more than the most turns, on any route, from a link down to a link up the node numbers.

    A packet moves to the next virtual channel at each such turn. Within one channel every route
    climbs and then descends, so its links cannot wait for each other in a cycle.
    """
    # Links are in the order of their tails, so each pass below has finished a link's head before it takes the link.
    links = list(zip(plane.tail.tolist(), plane.head.tolist(), served, strict=True))
    down, up = [each for each in links if each[1] < each[0]], [each for each in links[::-1] if each[1] > each[0]]
    # The GPUs to which a packet that climbed into each node may have `turns` turns ahead. At first that is all.
    climbed, turns = [-1] * plane.nodes, 0
    while any(climbed[: plane.gpus]):
        turns += 1
        descended, ahead = [0] * plane.nodes, [0] * plane.nodes
        for tail, head, gpus in up:
            descended[tail] |= gpus & climbed[head]
        for tail, head, gpus in down:
            if onward := gpus & descended[head]:
                descended[tail] |= onward
                ahead[tail] |= onward
        for tail, head, gpus in up:
            ahead[tail] |= gpus & ahead[head]
        climbed = ahead
    return turns
