"""Where queues decide an operation's time, so that no shortened or interpolated run can tell it.

A hot receiver sets off DCQCN's rate cuts, or overflows a buffer that no flow control guards. Both strike by chance,
and the unluckiest plane decides.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricsim.packet.core import state
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats

# About 3 s. Packets are counted, not seconds, so that results repeat.
WHOLE_RUN_PACKETS = 4_000_000


@dataclass(frozen=True)
class PortTimes:
    """Each member's payload in full frames at its line rate, as [networks, ..., members]."""

    sending_ps: Floats
    receiving_ps: Floats

    def __iter__(self) -> Iterator[Floats]:
        return iter((self.sending_ps, self.receiving_ps))

    @cached_property
    def mean_ps(self) -> Floats:
        """Of the mean member, on the network that is busier."""
        return np.asarray(self.sending_ps.sum(axis=-1).max(axis=0) / self.sending_ps.shape[-1])

    @cached_property
    def busiest_ps(self) -> Floats:
        return np.asarray(np.maximum(self.sending_ps.max(axis=-1), self.receiving_ps.max(axis=-1)).max(axis=0))


class Queues:
    def __init__(self, hardware: Hardware) -> None:
        # For each network, in the time that a link takes to drain it: a packet, the queue at which trouble may start,
        # and the one at which it is certain.
        rows, self._links = [], []
        for sizing, network in zip(hardware.sizings, hardware.wiring.networks, strict=True):
            fabric, limits_bytes = sizing.fabric, (math.inf, math.inf)
            if fabric.congestion_control == state.DCQCN:
                limits_bytes = fabric.ecn_min_bytes, fabric.ecn_max_bytes
            elif network.fabric.flow_control.kind == "none":
                port_bytes = float(np.max(sizing.buffer_bytes)) / max(1, network.plane.degree.max())
                limits_bytes = port_bytes, 2 * port_bytes
            rows.append(np.array([fabric.train_wire_bytes, *limits_bytes]) * PS_PER_S / fabric.line_Bps)
            self._links.append(fabric.planes * fabric.gpu_ports)
        self._packet_ps, self._shallow_ps, self._deep_ps = np.array(rows).T
        self.shallow_bytes = self._shallow_ps * [sizing.fabric.line_Bps / PS_PER_S for sizing in hardware.sizings]
        self.react = any(
            network.fabric.flow_control.kind != "credit" or sizing.fabric.congestion_control
            for sizing, network in zip(hardware.sizings, hardware.wiring.networks, strict=True)
        )

    def _exceeds(self, times: PortTimes, fan: int, limits_ps: Floats) -> Floats:
        """A connection has 1/fan of its link, and it takes a marked packet for each halving to cut it below that."""
        busiest_ps = np.moveaxis(times.receiving_ps.max(axis=-1), 0, -1)
        queue_ps = busiest_ps - np.moveaxis(times.sending_ps.max(axis=-1), 0, -1)
        return np.asarray(((queue_ps > limits_ps) & (busiest_ps / self._packet_ps / fan > math.log2(fan))).any(axis=-1))

    def needs_whole_run(self, times: PortTimes, fan: int) -> bool:
        packets = float(times.sending_ps.sum(axis=-1) / self._packet_ps @ self._links)
        return packets <= WHOLE_RUN_PACKETS and bool(self._exceeds(times, fan, self._shallow_ps))

    def is_deep(self, times: PortTimes, fan: int) -> Floats:
        """Over the middle axes of [networks, ..., members]."""
        if np.isinf(self._deep_ps).all():
            return np.zeros(times.sending_ps.shape[1:-1])
        return self._exceeds(times, fan, self._deep_ps)
