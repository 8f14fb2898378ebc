"""The limit on what one GPU has asked for, or stored, and not had answered, over all its planes.

Links take turns at the room that answers free, and so do the connections of each.
Left out: separate limits for each port or peer.
"""

from fabricsim.packet.core.connections import activate
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import format_of, round_up
from fabricsim.packet.core.pieces import message_number
from fabricsim.packet.core.pools import pop, push
from fabricsim.packet.core.state import AT_LIMIT, LOAD, RELEASE, STORE, Connection, Core, Fabric

# A limit that the path can hold is handed out in this many parts for each link, so that, as with single stores,
# hardly any of a round trip goes on sending one of them.
PARTS_PER_LINK = 32
# An event's value has 32 bits.
MOST_RELEASED_BYTES = 2**30


def is_answered_by_ack(fabric: Fabric, connection: Connection) -> bool:
    return fabric.ack_answers != 0 and fabric.outstanding_bytes > 0 and connection.role == STORE and connection.dst >= 0


def limit_of(core: Core, connection: Connection) -> int:
    """The limit that its next piece is under, or 0."""
    if connection.role > LOAD:
        return 0
    return core.messages[message_number(core.pieces[connection.pieces.head].message)].limit_bytes


def _account(core: Core, link: int, gpu: int) -> int:
    return core.links[link].fabric * core.gpus + gpu


def _grant(core: Core, index: int, limit_bytes: int) -> bool:
    """Returns whether there was room. What exceeds the path's own bytes waits at the ports, and fills frames."""
    connection = core.connections[index]
    fabric = core.fabrics[core.links[connection.link].fabric]
    format = format_of(fabric, connection.role)
    account = core.outstanding[_account(core, connection.link, connection.src)]
    unit_bytes = format.command_data_bytes
    size_bytes = limit_bytes // PARTS_PER_LINK + max(0, limit_bytes - fabric.path_bytes)
    # A frame that may wait takes the room that comes free meanwhile.
    size_bytes += int(limit_bytes * (fabric.pack_wait_ps / max(1, fabric.round_trip_ps + 4 * fabric.endpoint_ps)))
    size_bytes = min(size_bytes // (fabric.planes * fabric.gpu_ports), format.payload_bytes * format.train_packets)
    piece = core.pieces[connection.pieces.head]
    if piece.next == 0:
        size_bytes = min(size_bytes, round_up(piece.left_bytes, unit_bytes))
    room_bytes = limit_bytes - account.used_bytes
    if room_bytes < max(size_bytes, unit_bytes):
        if core.stops_at_limit:
            core.status = AT_LIMIT
        if account.used_bytes and (room_bytes < unit_bytes or fabric.pack_wait_ps):
            return False
    size_bytes = max(1, min(size_bytes, room_bytes) // unit_bytes) * unit_bytes
    core.grants[index].size_bytes = size_bytes
    account.used_bytes += size_bytes
    return True


def has_grant(core: Core, index: int, limit_bytes: int) -> bool:
    """Whether the connection may send now. If not, it is activated when its turn has come."""
    grant = core.grants[index]
    if grant.size_bytes or grant.limit_bytes:
        return grant.size_bytes > 0
    connection = core.connections[index]
    waiting = core.outstanding[_account(core, connection.link, connection.src)].waiting
    if waiting.head == 0 and _grant(core, index, limit_bytes):
        return True
    grant.limit_bytes = limit_bytes
    own = core.waiting[connection.link + 1].connections
    if own.head == 0:
        push(core.waiting, waiting, connection.link + 1)
    push(core.grants, own, index)
    return False


def release(core: Core, number: int, size_bytes: int) -> None:
    account = core.outstanding[number]
    account.used_bytes -= size_bytes
    while account.waiting.head:
        own = core.waiting[account.waiting.head].connections
        index = own.head
        has_pieces = core.connections[index].pieces.head != 0
        if has_pieces and not _grant(core, index, core.grants[index].limit_bytes):
            return
        core.grants[pop(core.grants, own)].limit_bytes = 0
        row = pop(core.waiting, account.waiting)
        if own.head:
            push(core.waiting, account.waiting, row)
        activate(core, index)


def release_after(core: Core, link: int, gpu: int, size_bytes: int, delay_ps: int) -> None:
    """`link` is any of the network on which `gpu` has had this much answered."""
    for first in range(0, size_bytes, MOST_RELEASED_BYTES):
        part_bytes = min(size_bytes - first, MOST_RELEASED_BYTES)
        schedule(core, core.now_ps + delay_ps, RELEASE, _account(core, link, gpu), part_bytes)


def return_grant(core: Core, index: int, sent_bytes: int) -> None:
    """Give back the part of the connection's grant that its packet did not use."""
    grant, connection = core.grants[index], core.connections[index]
    if grant.size_bytes > sent_bytes:
        release_after(core, connection.link, connection.src, grant.size_bytes - sent_bytes, 0)
    grant.size_bytes = 0
