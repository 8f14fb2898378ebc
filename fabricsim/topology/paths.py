"""The links that traffic between some GPUs takes, if it spreads evenly over the shortest paths."""

import numpy as np

from fabricsim.topology.plane import Floats, Ints
from fabricsim.topology.wiring import Network, Wiring

_GPUS_AT_ONCE = 256


def _plane_loads(network: Network, src: Ints, dst: Ints, amounts: Floats) -> Floats:
    plane, hops = network.plane, network.routes.hops
    loads, (targets, column) = np.zeros(plane.links), np.unique(dst, return_inverse=True)
    for first in range(0, len(targets), _GPUS_AT_ONCE):
        left, rows = hops[:, targets[first : first + _GPUS_AT_ONCE]], column // _GPUS_AT_ONCE == first // _GPUS_AT_ONCE
        ahead = left[plane.head]
        links, columns = np.nonzero((ahead == left[plane.tail] - 1) & (plane.forwards[plane.head, None] | (ahead == 0)))
        # A cell is a node and a destination.
        leaves, enters = (nodes[links] * left.shape[1] + columns for nodes in (plane.tail, plane.head))
        ways = np.bincount(leaves, minlength=left.size)[leaves]
        waiting = np.bincount(src[rows] * left.shape[1] + column[rows] - first, amounts[rows], left.size)
        while (moving := waiting[leaves] / ways).any():
            loads += np.bincount(links, moving, plane.links)
            waiting = np.bincount(enters, moving, left.size)
    return loads


def link_loads(wiring: Wiring, src: Ints, dst: Ints, amounts: Floats, scale_out: bool = False) -> Floats:
    """What each of the system's links carries of these amounts, with no fault. `scale_out` holds inside domains too."""
    span, parts = wiring.topology.domain_gpus, []
    for number, network in enumerate(wiring.networks):
        rows = ((src // span != dst // span) | scale_out) == number
        loads = _plane_loads(network, src[rows], dst[rows], amounts[rows])
        parts.append(np.tile(loads / network.planes, network.planes))
    return np.concatenate(parts)
