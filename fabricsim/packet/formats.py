"""A framing and a kind of access, reduced to the numbers that size a packet in each role."""

from typing import NamedTuple

from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.core.state import Format
from fabricsim.spec.fabric import Endpoint
from fabricsim.spec.framing import Framing


class Formats(NamedTuple):
    """In the order of the core's roles."""

    store: Format
    request: Format
    load_data: Format
    response: Format


def _has_commands(framing: Framing, endpoint: Endpoint) -> bool:
    return endpoint.access == "store" or framing.dma_commands == "every-packet"


def make_format(framing: Framing, endpoint: Endpoint) -> Format:
    """That of stores."""
    format = Format()
    format.overhead_bytes = framing.packet_overhead_bytes
    format.pad_to_bytes = framing.pad_to_bytes
    format.min_wire_bytes = framing.min_wire_bytes
    format.flit_bytes = framing.flit_bytes
    format.flit_payload_bytes = framing.flit_payload_bytes
    format.carries_data = format.commands = 1
    room_bytes = framing.max_payload_bytes
    data_bytes = min(room_bytes, framing.max_command_data_bytes or room_bytes)
    if _has_commands(framing, endpoint):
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
        format.commands = max(1, min(commands, framing.commands_per_packet))
    else:
        format.first_packet_bytes = framing.command_bytes if framing.dma_commands == "first-packet" else 0
        format.command_data_bytes = room_bytes
    format.payload_bytes = format.command_data_bytes * format.commands
    format.wire_bytes = packet_wire_bytes(format, format.payload_bytes, False)
    return format


def make_formats(framing: Framing, endpoint: Endpoint) -> Formats:
    """A full frame has as many commands in every role."""
    store = make_format(framing, endpoint)

    def with_header(header_bytes: int | None, carries_data: bool) -> Format:
        format = Format.from_buffer_copy(store)  # type: ignore[attr-defined]
        if header_bytes is not None:
            format.command_bytes = format.packed_command_bytes = header_bytes
        format.first_packet_bytes, format.carries_data = 0, carries_data
        format.prepaid = framing.overhead_holds_answers and not carries_data
        format.wire_bytes = packet_wire_bytes(format, format.payload_bytes, False)
        return format  # type: ignore[no-any-return]

    load_header_bytes = framing.load_header_bytes
    if load_header_bytes is None and not framing.overhead_holds_answers:
        load_header_bytes = framing.response_bytes or None
    return Formats(
        store,
        with_header(framing.request_bytes, False),
        with_header(load_header_bytes if _has_commands(framing, endpoint) else None, True),
        with_header(framing.response_bytes, False),
    )


def wire_per_payload(framing: Framing, endpoint: Endpoint, pulled: bool = False) -> float:
    """Of full frames, with the requests or responses that go the other way."""
    store, request, load_data, response = make_formats(framing, endpoint)
    pair = (load_data, request) if pulled else (store, response) if framing.response_bytes else (store,)
    return sum(each.wire_bytes for each in pair if not each.prepaid) / store.payload_bytes


def message_wire_bytes(format: Format, size_bytes: int) -> int:
    """Wire bytes of one message on one link, without acknowledgements."""
    if format.prepaid:
        return 0
    if size_bytes <= format.payload_bytes:
        return packet_wire_bytes(format, size_bytes, True)
    full, rest_bytes = divmod(size_bytes - format.payload_bytes, format.payload_bytes)
    last_bytes = packet_wire_bytes(format, rest_bytes, False) if rest_bytes else 0
    return packet_wire_bytes(format, format.payload_bytes, True) + full * format.wire_bytes + last_bytes
