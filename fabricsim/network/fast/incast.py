"""Exchanges whose hot receiver sets off DCQCN.

Its cuts fall by chance and the unluckiest plane decides, so neither one plane nor another size or routing
predicts the time. Such an exchange runs whole, as far as the run can afford it.
"""

import math

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.traffic import Traffic
from fabricsim.packet.core import state
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.units import PS_PER_S

# About 3 s for one operation and 10 s for a run. Packets are counted, not seconds, so that results repeat.
OPERATION_PACKETS, RUN_PACKETS = 4_000_000, 12_000_000


class Incasts:
    def __init__(self, hardware: Hardware) -> None:
        self._fabrics = [each.fabric for each in hardware.sizings if each.fabric.congestion_control == state.DCQCN]
        self._whole: dict[Operation, float] = {}
        # Whether a deep queue was timed without a run of its own.
        self.was_estimated = False

    def afford(self, operation: Operation, traffic: Traffic) -> bool:
        """Whether to run it whole."""
        wanted = any(_cuts_can_bite(fabric, traffic) for fabric in self._fabrics)
        if wanted and traffic.packets <= min(OPERATION_PACKETS, RUN_PACKETS - sum(self._whole.values())):
            self._whole[operation] = traffic.packets
        return operation in self._whole

    def note(self, operation: Operation, traffic: Traffic) -> None:
        deep = any(_queue_bytes(fabric, traffic) > fabric.ecn_max_bytes for fabric in self._fabrics)
        self.was_estimated |= deep and operation not in self._whole


def _queue_bytes(fabric: state.Fabric, traffic: Traffic) -> float:
    """What waits for one link of the busiest receiver when the last sender is done."""
    return float(traffic.receiving_ps.max() - traffic.sending_ps.max()) * fabric.line_Bps / PS_PER_S


def _cuts_can_bite(fabric: state.Fabric, traffic: Traffic) -> bool:
    """A connection has 1/fan of its link. It takes a marked packet for each halving to cut it below that."""
    link_packets = traffic.receiving_ps.max() * fabric.line_Bps / PS_PER_S / fabric.train_wire_bytes
    return _queue_bytes(fabric, traffic) > fabric.ecn_min_bytes and link_packets / traffic.fan > math.log2(traffic.fan)
