"""A framing and a kind of access, reduced to the numbers that size a packet."""

from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.core.state import Format
from fabricsim.spec.fabric import Endpoint
from fabricsim.spec.framing import Framing


def make_format(framing: Framing, endpoint: Endpoint) -> Format:
    format = Format()
    format.overhead_bytes = framing.packet_overhead_bytes
    format.pad_to_bytes = framing.pad_to_bytes
    format.min_wire_bytes = framing.min_wire_bytes
    format.flit_bytes = framing.flit_bytes
    format.flit_payload_bytes = framing.flit_payload_bytes
    room_bytes = framing.max_payload_bytes
    data_bytes = min(room_bytes, framing.max_command_data_bytes or room_bytes)
    if endpoint.access == "store" or framing.dma_commands == "every-packet":
        if endpoint.access == "store":
            data_bytes = min(data_bytes, endpoint.store_size_bytes)
        format.command_bytes = framing.command_bytes
        format.packed_command_bytes = framing.packed_command_bytes
        commands = room_bytes // data_bytes
        if framing.dma_commands == "in-payload":
            commands = 1 + (room_bytes - framing.command_bytes - data_bytes) // (
                framing.packed_command_bytes + data_bytes
            )
        format.command_data_bytes = data_bytes
        format.payload_bytes = data_bytes * max(1, min(commands, framing.commands_per_packet))
    else:
        format.first_packet_bytes = framing.command_bytes if framing.dma_commands == "first-packet" else 0
        format.command_data_bytes = format.payload_bytes = room_bytes
    format.wire_bytes = packet_wire_bytes(format, format.payload_bytes, False)
    return format


def message_wire_bytes(format: Format, size_bytes: int) -> int:
    """Wire bytes of one message on one link, without acknowledgements."""
    if size_bytes <= format.payload_bytes:
        return packet_wire_bytes(format, size_bytes, True)
    full, rest_bytes = divmod(size_bytes - format.payload_bytes, format.payload_bytes)
    last_bytes = packet_wire_bytes(format, rest_bytes, False) if rest_bytes else 0
    return packet_wire_bytes(format, format.payload_bytes, True) + full * format.wire_bytes + last_bytes
