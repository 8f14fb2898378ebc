"""Telling the user, before it starts, that a packet run will be long."""

import logging

from fabricsim.packet.hardware import Hardware

TYPICAL_HOPS_PER_S = 3e6

log = logging.getLogger(__name__)


def warn_if_long(hardware: Hardware, payload_bytes: float) -> None:
    fabric, network = hardware.sizings[0].fabric, hardware.wiring.networks[0]
    packets = payload_bytes / (fabric.format.train_packets * fabric.format.payload_bytes)
    minutes = packets * len(network.longest_path) / TYPICAL_HOPS_PER_S / 60
    if minutes > 10:
        length = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        log.warning("following %.2g packets will take roughly %s; Ctrl-C stops it", packets, length)
