"""What the members of an operation send and receive: their payload in full frames at their line rate."""

from typing import NamedTuple

import numpy as np

from fabricsim.loops import ports
from fabricsim.packet.native.loops import compiled
from fabricsim.topology.plane import Floats, Ints


class Leaves(NamedTuple):
    # [networks, members]: each one's leaf, numbered from 0.
    of_members: Ints
    # On each network, a GPU's share of the leaf that has most.
    shares: Floats
    most: int


NO_LEAVES = Leaves(np.zeros((0, 0), np.int64), np.zeros(0), 0)


class PortTimes:
    def __init__(self, sent: Floats, received: Floats, each_ps: Floats, leaves: Leaves = NO_LEAVES) -> None:
        """The amounts are [networks, draws, repeats, members], and one takes `each_ps` on its network."""
        self.amounts, self.each_ps = (sent, received), each_ps
        networks, draws, repeats, members = sent.shape
        # Each starts with the direction. The first is on the network that is busier, and the last in a mean repeat.
        self.times_ps: Ints = np.empty((2, draws, repeats, members), np.int64)
        self.most_ps, self.members_ps = np.empty((2, networks, draws, repeats)), np.zeros((2, networks, draws, members))
        # Of the senders on each network; and the rows of `loops/ports.py`.
        self.means_ps, self.overall_ps = (
            np.empty((networks, draws, repeats)),
            np.zeros((ports.LEAF + 1, draws, repeats)),
        )
        found = self.times_ps, self.most_ps, self.members_ps, self.means_ps, self.overall_ps
        compiled(ports.port_times)(
            sent, received, each_ps, leaves.of_members, leaves.shares, np.empty(leaves.most), *found
        )
        self.mean_ps: Floats = self.overall_ps[ports.MEAN]
        self.busiest_ps: Floats = self.overall_ps[ports.BUSIEST]
