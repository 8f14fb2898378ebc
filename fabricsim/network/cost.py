"""What a packet run will cost, in packet hops, before it is made."""

import numpy as np

from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.core.issuing import GRAINS
from fabricsim.packet.graph import PULLED, MessageGraph, Messages, Tree
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.trees import SMALL_CHUNK_BYTES
from fabricsim.topology.plane import Floats, Ints

# Planning an operation and loading it into the core takes as long as this many hops.
OPERATION_HOPS = 3_000
_PACED_STORES = 2


class CostEstimator:
    """What a graph asks of the fabric, by arithmetic. Arrays have an entry per network."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        fabrics = [sizing.fabric for sizing in hardware.sizings]
        self.planes = np.array([fabric.planes for fabric in fabrics])
        self.first_hops = np.array([fabric.planes * fabric.gpu_ports for fabric in fabrics])
        self.stripe_bytes = np.array([fabric.stripe_bytes for fabric in fabrics])
        self.frame_bytes = np.array([fabric.format.payload_bytes for fabric in fabrics])
        self.train_bytes = self.frame_bytes * [fabric.format.train_packets for fabric in fabrics]
        self.store_bytes = np.array([fabric.format.command_data_bytes for fabric in fabrics])
        # A payload byte's time on all of a GPU's links, with one store in each frame.
        self.unpacked_ps_per_byte = [
            sizing.time_ps(packet_wire_bytes(fabric.format, size_bytes, False)) / size_bytes / links
            for sizing, fabric, size_bytes, links in zip(
                hardware.sizings, fabrics, self.store_bytes.tolist(), self.first_hops, strict=True
            )
        ]
        self._responds = np.array([bool(fabric.responds) for fabric in fabrics])
        self._path_links = np.array([max(1, len(network.longest_path)) for network in hardware.wiring.networks])

    def network(self, src: Ints, dst: Ints) -> Ints:
        domain_gpus = self.hardware.topology.domain_gpus
        return np.asarray(src // domain_gpus != dst // domain_gpus, dtype=np.int64)

    def network_of(self, messages: Messages) -> Ints:
        return messages.crosses(self.hardware.topology.domain_gpus).astype(np.int64)

    def tree_network(self, tree: Tree) -> int:
        return int(self.network(np.concatenate([tree.sources, tree.destinations]), tree.sources[:1]).any())

    def hops(self, graph: MessageGraph) -> float:
        """Packets times links crossed: what a packet run costs."""
        messages = graph.messages
        network = self.network_of(messages)
        pieces = np.clip(messages.size_bytes // self.stripe_bytes[network], 1, self.first_hops[network])
        packets = np.maximum(pieces, messages.size_bytes / self.train_bytes[network])
        # What is issued over time leaves a few stores at once, and what is answered crosses the fabric twice.
        paced = np.minimum(GRAINS * pieces, messages.size_bytes / (_PACED_STORES * self.store_bytes[network]))
        packets = np.where(messages.issue_ps > 0, np.maximum(packets, paced), packets)
        crossings = np.where((messages.kind == PULLED) | self._responds[network], 2, 1)
        hops = float((packets * crossings) @ self._path_links[network])
        for tree in graph.trees:
            number = self.tree_network(tree)
            chunks = tree.size_bytes / max(SMALL_CHUNK_BYTES, self.frame_bytes[number])
            chunks = max(1, min(chunks, tree.max_chunks * self.planes[number]))
            for ends, split in ((tree.sources, "gather"), (tree.destinations, "scatter")):
                whole_copies = 1 if tree.split == split else len(ends)
                hops += max(chunks * len(ends), whole_copies * tree.size_bytes / self.train_bytes[number])
        return hops

    def rough_hops(self, operations: float, messages: float, payload_bytes: float) -> float:
        """Of a whole run, from its totals."""
        pieces = min(messages * self.first_hops[0], payload_bytes / self.stripe_bytes[0])
        packets = (messages + max(pieces, payload_bytes / self.train_bytes[0])) * (2 if self._responds[0] else 1)
        return float(operations * OPERATION_HOPS + packets * self._path_links[0])

    def payload_bytes(self, graph: MessageGraph) -> Floats:
        messages = graph.messages
        network = self.network_of(messages)
        found = np.bincount(network, messages.size_bytes, len(self.planes)).astype(np.float64)
        for tree in graph.trees:
            found[self.tree_network(tree)] += tree.size_bytes * (1 if tree.split == "gather" else len(tree.sources))
        return found

    def latency_ps(self, number: int, src: Ints, dst: Ints) -> int:
        """Of the pair that is furthest apart, on an idle network."""
        network = self.hardware.wiring.networks[number]
        furthest = network.routes.hops[src, dst].argmax()
        return network.path_latency_ps(network.path(int(src[furthest]), int(dst[furthest])))
