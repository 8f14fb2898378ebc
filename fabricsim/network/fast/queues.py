"""Where queues decide an operation's time, so that no shortened or interpolated run can tell it.

A hot receiver sets off rate cuts, DCQCN's or a user's own, or overflows a buffer that no flow control guards. Both
strike by chance, and the unluckiest plane decides.
"""

import math

import numpy as np

from fabricsim.loops.ports import SENDING
from fabricsim.network.fast.port_times import PortTimes
from fabricsim.packet.controls import built_in
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats

# About 3 s. Packets are counted, not seconds, so that results repeat.
WHOLE_RUN_PACKETS = 4_000_000
_SMALL_QUEUE_BYTES = 16 * 1024


class Queues:
    def __init__(self, hardware: Hardware) -> None:
        # For each network, in the time that a link takes to drain it: a packet, the queue at which trouble may start,
        # and the one at which it is certain.
        rows, self._links = [], []
        for sizing, network in zip(hardware.sizings, hardware.wiring.networks, strict=True):
            fabric, limits_bytes = sizing.fabric, (math.inf, math.inf)
            if sizing.control and sizing.control is not built_in("nscc"):
                limits_bytes = fabric.ecn_min_bytes, fabric.ecn_max_bytes
            elif network.fabric.flow_control.kind == "none":
                port_bytes = float(np.max(sizing.buffer_bytes)) / max(1, network.plane.degree.max())
                limits_bytes = port_bytes, 2 * port_bytes
            rows.append(np.array([fabric.format.train_wire_bytes, *limits_bytes]) * PS_PER_S / fabric.line_Bps)
            self._links.append(fabric.planes * fabric.gpu_ports)
        self._packet_ps, self._shallow_ps, self._deep_ps = np.array(rows).T
        self.has_limit = bool(np.isfinite(self._deep_ps).any())
        self.shallow_bytes = self._shallow_ps * [sizing.fabric.line_Bps / PS_PER_S for sizing in hardware.sizings]
        # Members that drift out of step build such a queue, which a sample point, started in step, does not.
        self.hair_trigger = bool((self.shallow_bytes < _SMALL_QUEUE_BYTES).any())
        # What a port has received holds up its next packets, which may be those of the next operation.
        self.slow_to_receive = any(
            each.fabric.receive_ps > each.time_ps(each.fabric.format.wire_bytes) for each in hardware.sizings
        )
        # How long a rate stays cut at least. None without congestion control.
        paths = [sizing.path for sizing in hardware.sizings if sizing.control]
        self.recovery_ps: int | None = max((getattr(path, "increase_period_ps", 0) for path in paths), default=None)

    def _exceeds(self, times: PortTimes, fan: int, limits_ps: Floats) -> Floats:
        """A connection has 1/fan of its link, and it takes a marked packet for each halving to cut it below that."""
        sending_ps, busiest_ps = times.most_ps
        limits_ps, packet_ps = (each[: len(busiest_ps), None, None] for each in (limits_ps, self._packet_ps))
        exceeds = (busiest_ps - sending_ps > limits_ps) & (busiest_ps / packet_ps / fan > math.log2(fan))
        return np.asarray(exceeds.any(axis=0))

    def needs_whole_run(self, times: PortTimes, fan: int) -> bool:
        packets = float(times.members_ps[SENDING].sum(axis=(1, 2)) / self._packet_ps @ self._links)
        return packets <= WHOLE_RUN_PACKETS and bool(self._exceeds(times, fan, self._shallow_ps).any())

    def is_deep(self, times: PortTimes, fan: int) -> Floats:
        """[draws, repeats]"""
        return self._exceeds(times, fan, self._deep_ps) if self.has_limit else np.zeros(times.mean_ps.shape)
