"""Filling a frame from the backlog: it takes what waits for its destination, from any number of messages.

Left out: packing commands of different roles together.
"""

from fabricsim.packet.core.framing import ceil_div, frame, frame_packed, frame_unpacked
from fabricsim.packet.core.gates import signal_gate
from fabricsim.packet.core.issuing import issued_bytes, issued_ps
from fabricsim.packet.core.outstanding import limit_of
from fabricsim.packet.core.pieces import message_number, new_piece
from fabricsim.packet.core.pools import give_back, pop
from fabricsim.packet.core.state import LOAD, NEVER, PACKED, Connection, Core, Fabric, Format, Packet
from fabricsim.packet.core.wire import serialisation_ps


def _commands(format: Format, size_bytes: int) -> int:
    return max(1, ceil_div(size_bytes, format.command_data_bytes))


def _full_ps(core: Core, format: Format, number: int) -> int:
    """When the pieces from `number` on will fill a frame."""
    missing, time_ps = format.commands, 0
    while number:
        commands = min(missing, _commands(format, core.pieces[number].left_bytes))
        time_ps = max(time_ps, issued_ps(core, number, format.command_data_bytes, commands))
        missing -= commands
        if missing == 0:
            return time_ps
        number = core.pieces[number].next
    return NEVER


def ready_ps(core: Core, fabric: Fabric, format: Format, connection: Connection) -> int:
    """When its next frame may go: with its first command, or once that has waited its time or the frame is full."""
    first_ps = issued_ps(core, connection.pieces.head, format.command_data_bytes, 1)
    if fabric.pack_wait_ps == 0:
        return first_ps
    return min(first_ps + fabric.pack_wait_ps, _full_ps(core, format, connection.pieces.head))


def consume(core: Core, connection: Connection, size_bytes: int, wire_bytes: int) -> None:
    """Take bytes off the connection's first piece, for a packet of `wire_bytes`."""
    piece = core.pieces[connection.pieces.head]
    piece.message = message_number(piece.message)
    piece.left_bytes -= size_bytes
    if piece.left_bytes:
        return
    message = core.messages[piece.message]
    if connection.role <= LOAD and piece.message:
        message.unsent_pieces -= 1
        if message.unsent_pieces == 0 and message.sent_gate:
            link = core.links[connection.link]
            left_ps = max(core.now_ps, link.busy_until_ps) + serialisation_ps(link, wire_bytes)
            signal_gate(core, message.sent_gate, left_ps)
            message.sent_gate = 0
    give_back(core.piece_pool, core.pieces, pop(core.pieces, connection.pieces))


def _gather(core: Core, format: Format, connection: Connection, room_bytes: int) -> int:
    """A list of what the next frame takes from each piece."""
    number, commands = connection.pieces.head, format.commands
    limit_bytes = limit_of(core, connection)
    first = last = 0
    while number and commands:
        piece = core.pieces[number]
        size_bytes = issued_bytes(core, number, format.command_data_bytes)
        fitting = min(commands, room_bytes // format.command_data_bytes)
        size_bytes = min(size_bytes, fitting * format.command_data_bytes)
        other_limit = connection.role <= LOAD and core.messages[piece.message].limit_bytes != limit_bytes
        if other_limit or (size_bytes == 0 and piece.left_bytes):
            break
        part = new_piece(core, piece.message, size_bytes)
        core.pieces[part].next = 0
        if last:
            core.pieces[last].next = part
        first, last = first or part, part
        commands -= _commands(format, size_bytes)
        room_bytes -= size_bytes
        number = piece.next if size_bytes == piece.left_bytes else 0
    return first


def size_packed(core: Core, fabric: Fabric, format: Format, packet: Packet, number: int) -> int:
    """Size `packet` as the frame that holds this list. Returns its commands that have data."""
    commands = stores = payload_bytes = 0
    while number:
        size_bytes = core.pieces[number].left_bytes
        commands += _commands(format, size_bytes)
        stores += ceil_div(size_bytes, format.command_data_bytes)
        payload_bytes += size_bytes
        number = core.pieces[number].next
    frame_packed(fabric, format, packet, payload_bytes, commands)
    return stores


def _fill_from_one(
    core: Core, fabric: Fabric, format: Format, connection: Connection, packet: Packet, size_bytes: int
) -> None:
    number = connection.pieces.head
    piece = core.pieces[number]
    waiting_bytes = issued_bytes(core, number, format.command_data_bytes)
    if format.commands > 1 and waiting_bytes < piece.left_bytes and waiting_bytes <= core.issues[number].grain_bytes:
        # The port keeps up with the kernel, so each of this grain's stores would have found it free.
        frame_unpacked(fabric, format, packet, size_bytes)
    else:
        if size_bytes > format.payload_bytes and (piece.next or size_bytes < piece.left_bytes):
            size_bytes -= size_bytes % format.payload_bytes
        frame(fabric, format, packet, size_bytes, piece.message < 0)
    consume(core, connection, packet.payload_bytes, packet.wire_bytes)


def fill(core: Core, fabric: Fabric, format: Format, connection: Connection, packet: Packet, room_bytes: int) -> int:
    """Load `packet` with at most `room_bytes` of payload. Returns its message, or its PACKED pieces."""
    piece = core.pieces[connection.pieces.head]
    content = piece.message
    size_bytes = min(issued_bytes(core, connection.pieces.head, format.command_data_bytes), room_bytes)
    size_bytes = min(size_bytes, format.payload_bytes * (1 if content < 0 else format.train_packets))
    if piece.next and size_bytes == piece.left_bytes and _commands(format, size_bytes) < format.commands:
        number = _gather(core, format, connection, room_bytes)
        content = PACKED + number
        stores = size_packed(core, fabric, format, packet, number)
        while number:
            consume(core, connection, core.pieces[number].left_bytes, packet.wire_bytes)
            number = core.pieces[number].next
    else:
        _fill_from_one(core, fabric, format, connection, packet, size_bytes)
        stores = ceil_div(packet.payload_bytes, format.command_data_bytes)
    if stores and format.carries_data and format.commands > 1:
        core.packed_stores += stores
        core.packed_frames += packet.frames
    return content
