"""The sending end of a connection: whose turn it is on a link, and the packet it sends."""

from fabricsim.packet.core.chance import mix
from fabricsim.packet.core.dcqcn import pace
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import frame
from fabricsim.packet.core.gates import signal_gate
from fabricsim.packet.core.loss import watch_timeouts
from fabricsim.packet.core.nscc import window_of
from fabricsim.packet.core.pools import give_back, pop, push, take
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.state import (
    DATA,
    DCQCN,
    IDLE,
    NO_TRANSPORT,
    NSCC,
    PACE,
    PACED,
    READY,
    Connection,
    Core,
    Fabric,
    Packet,
    VirtualChannel,
)
from fabricsim.packet.core.wire import serialisation_ps, wake

# After this many rewinds with no progress, one packet goes at a time. Otherwise the burst that
# follows each rewind can overflow the same buffer at the same packet for ever.
PROBE_AFTER_RETRIES = 4


def _window_is_open(core: Core, fabric: Fabric, index: int) -> bool:
    in_flight_bytes = core.connections[index].in_flight_bytes
    if core.connections[index].retries >= PROBE_AFTER_RETRIES:
        return in_flight_bytes == 0
    if fabric.congestion_control == NSCC and in_flight_bytes:
        return in_flight_bytes < window_of(core, fabric, index).size_bytes
    return in_flight_bytes < fabric.window_bytes


def _has_work(core: Core, fabric: Fabric, index: int) -> bool:
    connection = core.connections[index]
    if connection.pieces.head == 0 and connection.resend == 0:
        return False
    # A window that shrank must still let out the packet that asks for the ACK.
    return connection.since_ack > 0 or _window_is_open(core, fabric, index)


def activate(core: Core, index: int) -> None:
    """Put an idle connection that can send in line on its link."""
    connection = core.connections[index]
    if connection.state == IDLE and _has_work(core, core.fabrics[core.links[connection.link].fabric], index):
        connection.state = READY
        vc = core.vcs[(connection.link << core.vc_shift) + connection.channel]
        push(core.connections, vc.connections, index)
        wake(core, connection.link)


def next_packet(core: Core, fabric: Fabric, vc: VirtualChannel) -> int:
    """The packet of the connection whose turn it is, or 0 if none can send after all."""
    while vc.connections.head:
        index = pop(core.connections, vc.connections)
        prefetch(core.connections, vc.connections.head)
        connection = core.connections[index]
        connection.state = IDLE
        limited = fabric.congestion_control == DCQCN and connection.controlled
        number = 0
        if limited and core.rates[index].next_send_ps > max(core.now_ps, core.links[connection.link].busy_until_ps):
            connection.state = PACED
            schedule(core, core.rates[index].next_send_ps, PACE, index, 0)
        elif _has_work(core, fabric, index):
            number = _make_packet(core, fabric, index)
            if limited:
                pace(core, fabric, index, core.packets[number].wire_bytes)
            if _has_work(core, fabric, index):
                connection.state = READY
                push(core.connections, vc.connections, index)
        if connection.state == IDLE and connection.unacked.head:
            watch_timeouts(core)
        if number:
            return number
    return 0


def _make_packet(core: Core, fabric: Fabric, index: int) -> int:
    connection = core.connections[index]
    number = take(core, core.packet_pool, core.packets)
    packet = core.packets[number]
    packet.kind = DATA
    packet.connection = index
    packet.dst = connection.dst
    packet.channel = connection.channel
    packet.round = connection.round
    packet.entropy = mix(index + core.seed) >> 1
    packet.sent_ps = core.now_ps
    packet.ecn = 0
    resent = connection.resend != 0
    packet.resent = resent
    if resent:
        _fill_again(core, fabric, connection, packet)
    else:
        _fill(core, fabric, index, packet)
    if connection.src >= 0:
        core.wire_bytes += packet.wire_bytes
    if fabric.transport != NO_TRANSPORT:
        core.sent[packet.owner].sent_ps = core.now_ps
        push(core.sent, connection.unacked, packet.owner)
        connection.in_flight_bytes += packet.payload_bytes
        connection.active_ps = core.now_ps
        connection.since_ack += 1
        last = connection.pieces.head == 0 and connection.resend == 0
        packet.wants_ack = (
            last or resent or connection.since_ack >= fabric.ack_every or not _window_is_open(core, fabric, index)
        )
        if packet.wants_ack:
            connection.since_ack = 0
    return number


def _fill_again(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> None:
    sent = core.sent[connection.resend]
    packet.owner = connection.resend
    packet.seq = sent.seq
    connection.resend = sent.next
    frame(fabric, packet, sent.payload_bytes, sent.message < 0)
    core.retransmits += packet.frames


def _fill(core: Core, fabric: Fabric, index: int, packet: Packet) -> None:
    connection = core.connections[index]
    piece = core.pieces[connection.pieces.head]
    # A complemented message number marks the packet that opens a write, where that one is longer.
    first = piece.message < 0
    message = message_number(piece.message)
    payload_bytes = min(piece.left_bytes, fabric.format.payload_bytes * (1 if first else fabric.train_packets))
    frame(fabric, packet, payload_bytes, first)
    packet.seq = connection.next_seq
    connection.next_seq += 1
    packet.owner = message
    if fabric.transport != NO_TRANSPORT:
        packet.owner = take(core, core.sent_pool, core.sent)
        sent = core.sent[packet.owner]
        sent.connection = index
        sent.seq = packet.seq
        sent.message = piece.message
        sent.payload_bytes = payload_bytes
        sent.arrival = 0
    piece.message = message
    piece.left_bytes -= payload_bytes
    if piece.left_bytes == 0:
        give_back(core.piece_pool, core.pieces, pop(core.pieces, connection.pieces))
        link = core.links[connection.link]
        _piece_sent(core, message, max(core.now_ps, link.busy_until_ps) + serialisation_ps(link, packet.wire_bytes))


def _piece_sent(core: Core, index: int, time_ps: int) -> None:
    message = core.messages[index]
    message.unsent_pieces -= 1
    if message.unsent_pieces == 0 and message.sent_gate:
        signal_gate(core, message.sent_gate, time_ps)
        message.sent_gate = 0


def message_number(marked: int) -> int:
    return ~marked if marked < 0 else marked
