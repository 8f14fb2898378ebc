"""What a GPU does with the commands that reach it: a load draws its data, and a store may draw a response.

An answer leaves by the port that its request came to, after the endpoint's latency inwards and outwards.
Left out: the time of the memory access itself, apart from that latency.
"""

from fabricsim.packet.core.connections import has_path, post, way_back
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.gates import deliver_bytes
from fabricsim.packet.core.outstanding import release_after
from fabricsim.packet.core.pieces import drop_piece, message_number, new_piece
from fabricsim.packet.core.state import (
    ANSWER,
    LOAD,
    LOAD_DATA,
    PACKED,
    RESPONSE,
    STORE,
    Connection,
    Core,
    Fabric,
    Packet,
)
from fabricsim.packet.core.striping import stripe


def _free_room(core: Core, connection: Connection, message: int, size_bytes: int, delay_ps: int) -> None:
    """These bytes no longer count against the limit of the GPU that issued them, if they did."""
    if connection.role == RESPONSE:
        counted = connection.dst >= 0 and core.fabrics[core.links[connection.link].fabric].outstanding_bytes > 0
    else:
        counted = core.messages[message].limit_bytes > 0
    if counted and size_bytes:
        gpu = connection.src if connection.role <= LOAD else connection.dst
        release_after(core, connection.link, gpu, size_bytes, delay_ps)


def _take_command(core: Core, fabric: Fabric, packet: Packet, message: int, size_bytes: int) -> None:
    connection = core.connections[packet.connection]
    if connection.role > LOAD:
        _free_room(core, connection, message, size_bytes, 2 * fabric.endpoint_ps)
    if message == 0:
        return
    if connection.role != LOAD:
        deliver_bytes(core, message, size_bytes)
    if connection.role == LOAD or (connection.role == STORE and fabric.responds):
        came_by = packet.vc >> core.vc_shift
        loads = connection.role == LOAD
        index = way_back(core, fabric, came_by, packet.connection, LOAD_DATA if loads else RESPONSE)
        delay_ps = 2 * fabric.endpoint_ps if core.links[came_by].far_gpu >= 0 else 0
        schedule(core, core.now_ps + delay_ps, ANSWER, index, new_piece(core, message if loads else 0, size_bytes))


def take_in(core: Core, fabric: Fabric, packet: Packet, content: int) -> None:
    """Act on a packet that has arrived for the first time. `content` is its message, or its PACKED pieces."""
    if content < PACKED:
        _take_command(core, fabric, packet, message_number(content), packet.payload_bytes)
        return
    number = content - PACKED
    while number:
        _take_command(core, fabric, packet, core.pieces[number].message, core.pieces[number].left_bytes)
        number = core.pieces[number].next


def abandon(core: Core, connection: Connection, message: int, size_bytes: int) -> None:
    """These bytes have lost their path. A store or load is issued again, and a response is taken as given."""
    _free_room(core, connection, message, size_bytes, 0)
    if message:
        stripe(core, message, size_bytes)


def post_answer(core: Core, index: int, number: int) -> None:
    connection, piece = core.connections[index], core.pieces[number]
    fabric = core.fabrics[core.links[connection.link].fabric]
    message = piece.message
    if core.rerouted and not has_path(core, connection):
        abandon(core, connection, message, drop_piece(core, number))
        return
    last = core.pieces[connection.pieces.tail]
    whole = last.left_bytes > 0 and last.left_bytes % fabric.format.command_data_bytes == 0
    if connection.pieces.head and last.message == message and whole and piece.left_bytes and not fabric.pack_wait_ps:
        # Requests may run far ahead of their data, which then takes one record and not one for each.
        last.left_bytes += drop_piece(core, number)
        return
    if core.timed:
        core.issues[number].end_ps = core.now_ps
    post(core, fabric, index, number)
