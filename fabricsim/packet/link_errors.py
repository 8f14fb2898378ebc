"""Each link's errors as arrays, from its own kind of link and the faults in force."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fabricsim.packet.fec import frame_loss, hazards, lock_losses_per_s
from fabricsim.spec.link import Link, LinkErrors
from fabricsim.topology.plane import Floats, Ints
from fabricsim.topology.wiring import Network, Wiring


class ErrorRates(NamedTuple):
    per_frame: Floats
    per_byte: Floats
    lock_losses_per_s: Floats
    relock_ps: Floats

    @classmethod
    def of(cls, wiring: Wiring, links: Ints, fault: LinkErrors | None = None) -> Self:
        """Of these links as they are built, or with the fault's error rate in place of their own."""
        found = np.zeros((len(links), 4))
        for network in wiring.networks:
            local = (links - network.first_link) % max(1, network.plane.links)
            inside = (network.links.start <= links) & (links < network.links.stop)
            for number, link in enumerate(network.fabric.links):
                rows = np.flatnonzero(inside)[network.plane.is_uplink[local[inside]] == number]
                found[rows] = *hazards(link, fault or link), lock_losses_per_s(link, fault), link.relock_ps
        return cls(*found.T)


def _sources(network: Network, faults: tuple[LinkErrors, ...]) -> Iterator[tuple[Link, LinkErrors]]:
    own = [fault for fault in faults if getattr(fault, "network", network.name) == network.name]
    return ((link, errors) for link in network.links_in_use for errors in (link, *own))


def worst_frame_loss(network: Network, wire_bytes: int, faults: tuple[LinkErrors, ...] = ()) -> float:
    return max(frame_loss(link, wire_bytes, errors) for link, errors in _sources(network, faults))


def worst_lock_losses_per_s(network: Network, faults: tuple[LinkErrors, ...] = ()) -> float:
    return max(lock_losses_per_s(link, errors) for link, errors in _sources(network, faults))
