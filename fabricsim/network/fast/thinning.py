"""What a graph of messages costs to run, and one plane's share of it, which costs far less."""

from dataclasses import replace

import numpy as np

from fabricsim.packet.graph import NO_GATE, MessageGraph, Messages, Tree
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.trees import SMALL_CHUNK_BYTES
from fabricsim.topology.plane import Floats, Ints


class Gauge:
    """What a graph asks of the fabric, by arithmetic. Arrays have an entry per network."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        fabrics = [sizing.fabric for sizing in hardware.sizings]
        self.planes = np.array([fabric.planes for fabric in fabrics])
        self.first_hops = np.array([fabric.planes * fabric.gpu_ports for fabric in fabrics])
        self.stripe_bytes = np.array([fabric.stripe_bytes for fabric in fabrics])
        self.frame_bytes = np.array([fabric.format.payload_bytes for fabric in fabrics])
        self.train_bytes = self.frame_bytes * [fabric.train_packets for fabric in fabrics]
        self._path_links = np.array([max(1, len(network.longest_path)) for network in hardware.wiring.networks])

    def network(self, src: Ints, dst: Ints) -> Ints:
        domain_gpus = self.hardware.topology.domain_gpus
        return np.asarray(src // domain_gpus != dst // domain_gpus, dtype=np.int64)

    def tree_network(self, tree: Tree) -> int:
        return int(self.network(np.concatenate([tree.sources, tree.destinations]), tree.sources[:1]).any())

    def hops(self, graph: MessageGraph) -> float:
        """Packets times links crossed: what a packet run costs."""
        messages = graph.messages
        network = self.network(messages.src, messages.dst)
        pieces = np.clip(messages.size_bytes // self.stripe_bytes[network], 1, self.first_hops[network])
        hops = float(np.maximum(pieces, messages.size_bytes / self.train_bytes[network]) @ self._path_links[network])
        for tree in graph.trees:
            number = self.tree_network(tree)
            chunks = tree.size_bytes / max(SMALL_CHUNK_BYTES, self.frame_bytes[number])
            chunks = max(1, min(chunks, tree.max_chunks * self.planes[number]))
            for ends, split in ((tree.sources, "gather"), (tree.destinations, "scatter")):
                whole_copies = 1 if tree.split == split else len(ends)
                hops += max(chunks * len(ends), whole_copies * tree.size_bytes / self.train_bytes[number])
        return hops

    def payload_bytes(self, graph: MessageGraph) -> Floats:
        messages = graph.messages
        network = self.network(messages.src, messages.dst)
        found = np.bincount(network, messages.size_bytes, len(self.planes)).astype(np.float64)
        for tree in graph.trees:
            found[self.tree_network(tree)] += tree.size_bytes * (1 if tree.split == "gather" else len(tree.sources))
        return found

    def latency_ps(self, number: int, src: Ints, dst: Ints) -> int:
        """Of the pair that is furthest apart, on an idle network."""
        network = self.hardware.wiring.networks[number]
        furthest = network.routes.hops[src, dst].argmax()
        return network.path_latency_ps(network.path(int(src[furthest]), int(dst[furthest])))


def _busiest_plane(messages: Messages, first: Ints, stripes: Ints, planes: Ints) -> int:
    """The one that brings some GPU the most bytes. Senders deal evenly, so theirs differ less."""
    width = int(planes.max(initial=1))
    rows = np.flatnonzero((planes == width) & (messages.size_bytes > 0))
    dst, stripes = messages.dst[rows], stripes[rows]
    stripe_bytes, start = messages.size_bytes[rows] / stripes, 2 * width * dst + first[rows] % width
    # A message's last, partial deal covers a run of planes, which may wrap round.
    cells = 2 * width * (int(dst.max(initial=0)) + 1)
    steps = np.bincount(start, stripe_bytes, cells) - np.bincount(start + stripes % width, stripe_bytes, cells)
    partial_bytes = steps.reshape(-1, 2 * width).cumsum(axis=1).reshape(-1, 2, width).sum(axis=1)
    whole_bytes = np.bincount(dst, stripes // width * stripe_bytes, len(partial_bytes))
    return int(np.rint(partial_bytes + whole_bytes[:, None]).max(axis=0).argmax())


def one_plane(graph: MessageGraph, gauge: Gauge, keep_flags: bool) -> MessageGraph:
    """The stripes that the busiest plane carries. Planes are alike and never meet, so it stands for all.

    A message with no stripe there becomes a delay. With `keep_flags` every empty one is sent, since
    in a pipeline it waits behind the next chunks on whichever plane it takes.
    """
    messages, gpus = graph.messages, gauge.hardware.topology.gpus
    network = gauge.network(messages.src, messages.dst)
    planes, stripe_bytes = gauge.planes[network], gauge.stripe_bytes[network]
    stripes = np.maximum(1, -(-messages.size_bytes // stripe_bytes))

    # Messages that one gate starts are dealt out in turn. A batch too small for every plane starts anywhere.
    batches, batch = np.unique(2 * messages.after + network, return_inverse=True)
    order = np.argsort(batch * gpus + (messages.dst - messages.src) % gpus, kind="stable")
    batch_stripes = np.bincount(batch, stripes).astype(np.int64)
    first = np.empty_like(stripes)
    first[order] = np.cumsum(stripes[order]) - stripes[order]
    first -= (np.cumsum(batch_stripes) - batch_stripes)[batch]
    first += np.random.default_rng(0).integers(2**20, size=len(batches))[batch] * (batch_stripes[batch] < planes)
    last = first + stripes - 1

    plane = _busiest_plane(messages, first, stripes, planes)
    count = (last - plane) // planes - (first - 1 - plane) // planes
    unused_bytes = ((last - plane) % planes == 0) * (stripes * stripe_bytes - messages.size_bytes)
    size_bytes = count * stripe_bytes - unused_bytes
    kept = (count > 0) | (keep_flags & (messages.size_bytes == 0))
    thin = MessageGraph()
    thin.gates(graph.gate_count, graph.delays_ps)
    thin.then(*graph.edges)
    thin.send(*(column[kept] for column in messages._replace(size_bytes=size_bytes)))
    for number in np.unique(network[~kept]).tolist():
        rows = ~kept & (network == number)
        latency_ps = gauge.latency_ps(number, messages.src[rows], messages.dst[rows])
        starts, start = np.unique(messages.after[rows], return_inverse=True)
        landed = thin.gates(len(starts), latency_ps)
        thin.then(starts, landed)
        for firsts, seconds in ((landed[start], messages.done[rows]), (messages.after[rows], messages.sent[rows])):
            thin.then(firsts[seconds != NO_GATE], seconds[seconds != NO_GATE])
    for tree in graph.trees:
        number = gauge.tree_network(tree)
        stripe = int(gauge.stripe_bytes[number])
        share_bytes = -(-tree.size_bytes // (stripe * int(gauge.planes[number]))) * stripe
        thin.trees.append(replace(tree, size_bytes=min(tree.size_bytes, share_bytes)))
    return thin
