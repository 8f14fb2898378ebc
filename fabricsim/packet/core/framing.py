"""Payload bytes to wire bytes."""

from fabricsim.packet.core.state import LOAD, LOAD_DATA, STORE, Fabric, Format, Packet


def ceil_div(dividend: int, divisor: int) -> int:
    """The core's own, since only functions in this folder are compiled."""
    return (dividend + divisor - 1) // divisor


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def format_of(fabric: Fabric, role: int) -> Format:
    if role == STORE:
        return fabric.format
    if role == LOAD:
        return fabric.request
    return fabric.load_data if role == LOAD_DATA else fabric.response


def _frame_bytes(format: Format, payload_bytes: int, commands: int, first: bool) -> int:
    """Before flits."""
    size = format.overhead_bytes + format.command_bytes + (commands - 1) * format.packed_command_bytes
    if first:
        size += format.first_packet_bytes
    if format.carries_data:
        size += round_up(payload_bytes, format.pad_to_bytes)
    return max(format.min_wire_bytes, size)


def _in_flits(format: Format, size_bytes: int) -> int:
    if format.prepaid:
        # Not 0, so that time passes as they are sent.
        return 1
    if format.carries_data:
        return ceil_div(size_bytes * format.flit_bytes, format.flit_payload_bytes)
    # A request or response is a few bytes, so always rounding it up would show.
    return max(1, (2 * size_bytes * format.flit_bytes + format.flit_payload_bytes) // (2 * format.flit_payload_bytes))


def packet_wire_bytes(format: Format, payload_bytes: int, first: bool) -> int:
    """One packet on the wire. `first` is the packet that opens a write."""
    commands = max(1, ceil_div(payload_bytes, format.command_data_bytes))
    return _in_flits(format, _frame_bytes(format, payload_bytes, commands, first))


def _frame_train(fabric: Fabric, format: Format, packet: Packet, each_bytes: int, first: bool) -> None:
    """Its payload goes in frames of `each_bytes`, and the rest in a last one."""
    full = max(0, packet.payload_bytes - 1) // each_bytes
    last_bytes = packet_wire_bytes(format, packet.payload_bytes - full * each_bytes, first)
    frame_bytes = packet_wire_bytes(format, each_bytes, False) if full else 0
    packet.frames = full + 1
    packet.frame_bytes = frame_bytes
    packet.wire_bytes = full * frame_bytes + last_bytes
    packet.cost_bytes = full * round_up(frame_bytes, fabric.cell_bytes) + round_up(last_bytes, fabric.cell_bytes)
    if format.prepaid:
        packet.frames = packet.wire_bytes = 1
        packet.cost_bytes = fabric.cell_bytes


def frame(fabric: Fabric, format: Format, packet: Packet, payload_bytes: int, first: bool) -> None:
    """Size `packet` as the train of full frames that carries `payload_bytes`. A `first` packet travels alone."""
    packet.payload_bytes = payload_bytes
    if payload_bytes == format.train_packets * format.payload_bytes and format.carries_data and not first:
        packet.frames = format.train_packets
        packet.frame_bytes = format.wire_bytes if format.train_packets > 1 else 0
        packet.wire_bytes = format.train_wire_bytes
        packet.cost_bytes = format.train_cost_bytes
    else:
        _frame_train(fabric, format, packet, format.payload_bytes, first)


def frame_unpacked(fabric: Fabric, format: Format, packet: Packet, payload_bytes: int) -> None:
    """Size `packet` as a train with one command in each frame."""
    packet.payload_bytes = payload_bytes
    _frame_train(fabric, format, packet, format.command_data_bytes, False)


def frame_packed(fabric: Fabric, format: Format, packet: Packet, payload_bytes: int, commands: int) -> None:
    """Size `packet` as one frame of this many commands."""
    packet.payload_bytes = payload_bytes
    packet.frames = 1
    packet.wire_bytes = _in_flits(format, _frame_bytes(format, payload_bytes, commands, False))
    packet.cost_bytes = round_up(packet.wire_bytes, fabric.cell_bytes)


def first_frame_bytes(packet: Packet) -> int:
    return packet.wire_bytes if packet.frames == 1 else packet.frame_bytes


def last_frame_bytes(packet: Packet) -> int:
    return packet.wire_bytes - (packet.frames - 1) * packet.frame_bytes
