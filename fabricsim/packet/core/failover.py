"""After routes change: moving the data of connections that lost their path to those that remain."""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import ceil_div
from fabricsim.packet.core.pools import give_back, pop
from fabricsim.packet.core.sender import message_number
from fabricsim.packet.core.state import REROUTE, Connection, Core
from fabricsim.packet.core.striping import stripe
from fabricsim.packet.core.transport import forget_sent, rewind


def _has_path(core: Core, connection: Connection) -> bool:
    if connection.dst < 0:
        return not core.links[connection.link].avoided
    node = core.nodes[core.links[connection.link].near]
    at = node.choices + core.routes[node.routes + connection.dst]
    found = False
    for choice in range(core.choices[at]):
        found |= node.first_link + core.choices[at + 1 + choice] == connection.link
    return found


def _move_piece(core: Core, number: int) -> None:
    message = message_number(core.pieces[number].message)
    size_bytes = core.pieces[number].left_bytes
    core.pieces[number].left_bytes = 0
    give_back(core.piece_pool, core.pieces, number)
    core.messages[message].unsent_pieces -= 1
    stripe(core, message, size_bytes)


def _evacuate(core: Core, connection: Connection) -> None:
    """Stops early when the pools need room; calling it again goes on."""
    rewind(core, connection)
    connection.received = connection.next_seq
    connection.since_ack = 0
    connection.retries = 0
    while connection.resend and not core.needs_room:
        record = connection.resend
        sent = core.sent[record]
        connection.resend = sent.next
        if not sent.arrival:
            core.retransmits += max(1, ceil_div(sent.payload_bytes, _packet_bytes(core, connection)))
            stripe(core, message_number(sent.message), sent.payload_bytes)
        forget_sent(core, record)
    while connection.pieces.head and not core.needs_room:
        _move_piece(core, pop(core.pieces, connection.pieces))


def _packet_bytes(core: Core, connection: Connection) -> int:
    return core.fabrics[core.links[connection.link].fabric].format.payload_bytes


def reroute(core: Core, first: int, parked: int) -> None:
    """Try the first `parked` parked pieces again, then check the connections from `first` on."""
    while parked and core.parked.head and not core.needs_room:
        _move_piece(core, pop(core.pieces, core.parked))
        parked -= 1
    while first < core.connection_pool.used and not core.needs_room:
        connection = core.connections[first]
        busy = connection.pieces.head or connection.unacked.head or connection.resend
        if busy and not _has_path(core, connection):
            _evacuate(core, connection)
        else:
            first += 1
    if core.needs_room:
        schedule(core, core.now_ps, REROUTE, first, parked)
