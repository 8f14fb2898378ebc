"""Which slow or dirty links the routes leave, as they would a dead one.

Left out: giving a slow link a smaller share, in place of none.
"""

import math
from collections.abc import Sequence

import numpy as np

from fabricsim.packet.fec import frame_loss
from fabricsim.spec.topology import Fault
from fabricsim.topology.plane import Ints
from fabricsim.topology.reach import Reach, Strike
from fabricsim.topology.wiring import Network, Wiring


def _is_better_without(network: Network, fault: Fault, links: Ints) -> bool:
    """Stripes are even, so a slow link holds all that run beside it to its own rate."""
    plane, fabric = network.plane, network.fabric
    local = (links - network.first_link) % plane.links
    local = local[plane.tail[local] < plane.head[local]]
    # The links up from a node stand in for each other, and one between GPUs has only its twins in other planes.
    beside = np.where(plane.head < plane.gpus, plane.nodes + np.arange(plane.links), plane.tail)
    whole_Bps = network.planes * np.bincount(beside, plane.rate_Bps * (plane.tail < plane.head))
    left = 1 - (np.bincount(beside[local], plane.rate_Bps[local], len(whole_Bps)) / np.maximum(1, whole_Bps)).max()
    if fault.rate_Bps:
        return bool(fault.rate_Bps / plane.rate_Bps[local].max() < left)
    link = fabric.links[int(plane.is_uplink[local].any())]
    return frame_loss(link, fabric.framing.max_payload_bytes, fault) > fabric.dirty_above


def _end_ps(fault: Fault) -> float:
    return fault.at_ps + (fault.duration_ps or math.inf) + fault.detection_ps


def steered_faults(wiring: Wiring, faults: Sequence[tuple[Fault, Ints]]) -> set[int]:
    """Their places in the list. Routes stay on links that some GPU would need at any time during the fault."""
    networks, found = {network.name: network for network in wiring.networks}, set[int]()
    for number, (fault, links) in enumerate(faults):
        network = networks[fault.network]
        is_noticed = (fault.duration_ps or 2**62) > fault.detection_ps
        if fault.kind in ("down", "corrupt") or not (is_noticed and network.fabric.steers):
            continue
        if _is_better_without(network, fault, links):
            avoided = [each for place, (each, _) in enumerate(faults) if each.kind == "down" or place in found]
            overlapping = [each for each in avoided if each.at_ps < _end_ps(fault) and fault.at_ps < _end_ps(each)]
            *others, own = (
                Strike.of(wiring, [each.model_copy(update={"kind": "down"})]) for each in (*overlapping, fault)
            )
            reach = Reach(wiring)
            if not reach.under([*others, own]).cut_off(range(wiring.topology.gpus)):
                found.add(number)
    return found
