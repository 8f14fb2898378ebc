"""After routes change: moving the data of connections that lost their path to those that remain."""

from fabricsim.packet.core.connections import has_path
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import ceil_div
from fabricsim.packet.core.outstanding import is_answered_by_ack, release_after, return_grant
from fabricsim.packet.core.pieces import drop_piece, message_number
from fabricsim.packet.core.pools import pop
from fabricsim.packet.core.state import LOAD, PACKED, REROUTE, Connection, Core, Sent
from fabricsim.packet.core.striping import stripe
from fabricsim.packet.core.transactions import abandon
from fabricsim.packet.core.transport import forget_sent, rewind


def _move_piece(core: Core, number: int) -> None:
    message = message_number(core.pieces[number].message)
    size_bytes = drop_piece(core, number)
    if message:
        core.messages[message].unsent_pieces -= 1
        stripe(core, message, size_bytes)


def _abandon_sent(core: Core, connection: Connection, sent: Sent) -> None:
    fabric = core.fabrics[core.links[connection.link].fabric]
    core.retransmits += max(1, ceil_div(sent.payload_bytes, fabric.format.payload_bytes))
    if sent.message < PACKED:
        abandon(core, connection, message_number(sent.message), sent.payload_bytes)
        return
    number = sent.message - PACKED
    while number:
        abandon(core, connection, core.pieces[number].message, core.pieces[number].left_bytes)
        number = core.pieces[number].next


def evacuate(core: Core, index: int) -> None:
    """Stops early when the pools need room; calling it again goes on."""
    connection = core.connections[index]
    fabric = core.fabrics[core.links[connection.link].fabric]
    rewind(core, connection)
    connection.received = connection.next_seq
    connection.since_ack = 0
    connection.retries = 0
    while connection.resend and not core.needs_room:
        record = connection.resend
        sent = core.sent[record]
        connection.resend = sent.next
        if not sent.arrival:
            _abandon_sent(core, connection, sent)
        elif is_answered_by_ack(fabric, connection):
            release_after(core, connection.link, connection.src, sent.payload_bytes, 0)
        forget_sent(core, record)
    while connection.pieces.head and not core.needs_room:
        number = pop(core.pieces, connection.pieces)
        if connection.role <= LOAD:
            _move_piece(core, number)
        else:
            message = core.pieces[number].message
            abandon(core, connection, message, drop_piece(core, number))
    if core.limited:
        return_grant(core, index, 0)


def reroute(core: Core, first: int, parked: int) -> None:
    """Try the first `parked` parked pieces again, then check the connections from `first` on."""
    while parked and core.parked.head and not core.needs_room:
        _move_piece(core, pop(core.pieces, core.parked))
        parked -= 1
    while first < core.connection_pool.used and not core.needs_room:
        connection = core.connections[first]
        busy = connection.pieces.head or connection.unacked.head or connection.resend
        if busy and not has_path(core, connection):
            evacuate(core, first)
        else:
            first += 1
    if core.needs_room:
        schedule(core, core.now_ps, REROUTE, first, parked)
