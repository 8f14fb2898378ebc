"""Payload bytes to wire bytes. Commands are packed within a message, never across messages."""

from fabricsim.packet.core.state import Fabric, Format, Packet


def ceil_div(dividend: int, divisor: int) -> int:
    """The core's own, since only functions in this folder are compiled."""
    return (dividend + divisor - 1) // divisor


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def packet_wire_bytes(format: Format, payload_bytes: int, first: bool) -> int:
    """One packet on the wire. `first` is the packet that opens a write."""
    commands = max(1, ceil_div(payload_bytes, format.command_data_bytes))
    headers = format.overhead_bytes + format.command_bytes + (commands - 1) * format.packed_command_bytes
    if first:
        headers += format.first_packet_bytes
    size = max(format.min_wire_bytes, headers + round_up(payload_bytes, format.pad_to_bytes))
    return ceil_div(size * format.flit_bytes, format.flit_payload_bytes)


def frame(fabric: Fabric, packet: Packet, payload_bytes: int, first: bool) -> None:
    """Size `packet` as the train that carries `payload_bytes`. A `first` packet travels alone."""
    format = fabric.format
    packet.payload_bytes = payload_bytes
    if payload_bytes == fabric.train_packets * format.payload_bytes and not first:
        packet.frames = fabric.train_packets
        packet.wire_bytes = fabric.train_wire_bytes
        packet.cost_bytes = fabric.train_cost_bytes
        return
    full = max(0, payload_bytes - 1) // format.payload_bytes
    last_bytes = packet_wire_bytes(format, payload_bytes - full * format.payload_bytes, first)
    packet.frames = full + 1
    packet.wire_bytes = full * format.wire_bytes + last_bytes
    packet.cost_bytes = full * fabric.packet_cost_bytes + round_up(last_bytes, fabric.cell_bytes)


def first_frame_bytes(fabric: Fabric, packet: Packet) -> int:
    return packet.wire_bytes if packet.frames == 1 else fabric.format.wire_bytes


def last_frame_bytes(fabric: Fabric, packet: Packet) -> int:
    return packet.wire_bytes - (packet.frames - 1) * fabric.format.wire_bytes
