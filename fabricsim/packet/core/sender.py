"""The sending end of a connection: whose turn it is on a link, and the packet it sends."""

from fabricsim.packet.core.congestion import flow_of, pace, tell
from fabricsim.packet.core.connections import connection_for, has_work, job_of, leg_connection, window_is_open
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import format_of, frame
from fabricsim.packet.core.loss import watch_timeouts
from fabricsim.packet.core.outstanding import has_grant, is_answered_by_ack, limit_of, return_grant
from fabricsim.packet.core.packing import consume, fill, ready_ps, size_packed
from fabricsim.packet.core.pools import pop, push, take
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.state import (
    DATA,
    IDLE,
    NEVER,
    NO_TRANSPORT,
    PACE,
    PACED,
    PACKED,
    PROBE,
    PROBING,
    READY,
    STORE,
    Connection,
    Core,
    Fabric,
    Packet,
    VirtualChannel,
)


def _may_go_now(core: Core, fabric: Fabric, index: int) -> bool:
    """If not, the connection is woken once its rate, its kernel and its GPU's limit allow."""
    connection = core.connections[index]
    time_ps = flow_of(core, index).next_send_ps if fabric.controlled else 0
    takes_piece = fabric.transacts != 0 and connection.resend == 0
    if takes_piece and core.timed:
        time_ps = max(time_ps, ready_ps(core, fabric, format_of(fabric, connection.role), connection))
    if time_ps > core.now_ps:
        connection.state = PACED
        schedule(core, time_ps, PACE, index, 0)
        return False
    limit_bytes = limit_of(core, connection) if takes_piece and core.pieces[connection.pieces.head].left_bytes else 0
    return limit_bytes == 0 or has_grant(core, index, limit_bytes)


def next_packet(core: Core, fabric: Fabric, vc: VirtualChannel) -> int:
    """The packet of the connection whose turn it is, or 0 if none can send after all."""
    while vc.connections.head:
        index = pop(core.connections, vc.connections)
        prefetch(core.connections, vc.connections.head)
        connection = core.connections[index]
        connection.state = IDLE
        number = 0
        if has_work(core, fabric, index) and _may_go_now(core, fabric, index):
            number = _make_packet(core, fabric, index)
            if fabric.controlled:
                prefetch(core.flows, vc.connections.head * core.flow_rows)
                pace(core, fabric, index, core.packets[number].wire_bytes)
            if has_work(core, fabric, index):
                connection.state = READY
                push(core.connections, vc.connections, index)
        elif core.limited:
            # Room that it cannot use now must not be kept from the others.
            return_grant(core, index, 0)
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
    packet.sent_ps = core.now_ps
    packet.ecn = 0
    packet.riders = _take_held_acks(core, fabric, index) if fabric.ack_wait_ps else 0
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
        due = last or resent or connection.since_ack >= fabric.ack_every or is_answered_by_ack(fabric, connection)
        packet.wants_ack = (
            PROBE if connection.since_ack > PROBING else int(due or not window_is_open(core, fabric, index))
        )
        if packet.wants_ack:
            connection.since_ack = 0
    return number


def _take_held_acks(core: Core, fabric: Fabric, index: int) -> int:
    connection = core.connections[index]
    holder = index
    if connection.role != STORE:
        if core.held[index].holder == 0:
            link, src, group = connection.link, connection.src, connection.channel // fabric.layers
            group %= fabric.traffic_classes
            if connection.dst < 0:
                core.held[index].holder = leg_connection(core, link, src, group, STORE, False)
            else:
                dst, job = connection.dst, job_of(core, index)
                core.held[index].holder = connection_for(core, fabric, link, src, dst, group, STORE, job)
        holder = core.held[index].holder
    first = core.held[holder].acks.head
    core.held[holder].acks.head = 0
    return first


def _fill_again(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> None:
    sent = core.sent[connection.resend]
    packet.owner = connection.resend
    packet.seq = sent.seq
    connection.resend = sent.next
    format = format_of(fabric, connection.role)
    if sent.message >= PACKED:
        size_packed(core, fabric, format, packet, sent.message - PACKED)
    else:
        frame(fabric, format, packet, sent.payload_bytes, sent.message < 0)
    core.retransmits += packet.frames


def _fill_transaction(core: Core, fabric: Fabric, index: int, packet: Packet) -> int:
    connection = core.connections[index]
    format = format_of(fabric, connection.role)
    if limit_of(core, connection) == 0:
        return fill(core, fabric, format, connection, packet, NEVER)
    content = fill(core, fabric, format, connection, packet, core.grants[index].size_bytes)
    return_grant(core, index, packet.payload_bytes)
    return content


def _fill(core: Core, fabric: Fabric, index: int, packet: Packet) -> None:
    connection = core.connections[index]
    if connection.next_seq == 0:
        tell(core, fabric, fabric.hooks.start, index, 0, core.now_ps, 0)
    if fabric.transacts:
        content = _fill_transaction(core, fabric, index, packet)
    else:
        format, piece = fabric.format, core.pieces[connection.pieces.head]
        content = piece.message
        size_bytes = min(piece.left_bytes, format.payload_bytes * (1 if content < 0 else format.train_packets))
        frame(fabric, format, packet, size_bytes, content < 0)
        consume(core, connection, size_bytes, packet.wire_bytes)
    packet.seq = connection.next_seq
    connection.next_seq += 1
    packet.owner = content
    if fabric.transport != NO_TRANSPORT:
        packet.owner = take(core, core.sent_pool, core.sent)
        sent = core.sent[packet.owner]
        sent.connection = index
        sent.seq = packet.seq
        sent.message = content
        sent.payload_bytes = packet.payload_bytes
        sent.arrival = 0
