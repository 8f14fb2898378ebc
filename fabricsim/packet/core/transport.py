"""End-to-end recovery at the sender: go-back-N and selective repeat, and their timeout.

Packets carry the sender's round, so repeated NAKs of one gap rewind only once. The timeout runs
from the last packet sent or acknowledged. Only a transport that probes backs off.
"""

from fabricsim.packet.core.congestion import tell
from fabricsim.packet.core.connections import activate
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.outstanding import is_answered_by_ack, release_after
from fabricsim.packet.core.pieces import forget_pieces, new_piece
from fabricsim.packet.core.pools import give_back, pop, push_front, unlink
from fabricsim.packet.core.state import (
    CNP,
    GAVE_UP,
    GO_BACK_N,
    IDLE,
    NAK,
    PROBE,
    PROBING,
    RESEND_TIMER,
    SCAN,
    TIMER,
    Connection,
    Core,
    Fabric,
    Packet,
)

# Each probe that goes unanswered doubles the timeout, this many times at most.
MOST_DOUBLINGS = 6


def forget_sent(core: Core, record: int) -> None:
    forget_pieces(core, core.sent[record].message)
    core.sent[record].connection = 0
    give_back(core.sent_pool, core.sent, record)


def rewind(core: Core, connection: Connection) -> None:
    """Send again everything that is not acknowledged."""
    if connection.unacked.head:
        core.sent[connection.unacked.tail].next = connection.resend
        connection.resend = connection.unacked.head
        connection.unacked.head = 0
    connection.in_flight_bytes = 0
    connection.retries += 1
    connection.round = (connection.round + 1) & 127


def _lose(core: Core, fabric: Fabric, index: int, lost_bytes: int, sent_ps: int) -> None:
    tell(core, fabric, fabric.hooks.on_loss, index, lost_bytes, sent_ps, 0)


def _was_probe(ack: Packet) -> int:
    """1 if this answers a packet that the timer sent. Only a probe that finds a loss counts as a timeout."""
    return 1 if ack.wants_ack == PROBE else 0


def _take_cumulative(core: Core, fabric: Fabric, connection: Connection, ack: Packet) -> int:
    acked_bytes = 0
    while connection.unacked.head and core.sent[connection.unacked.head].seq < ack.seq:
        record = pop(core.sent, connection.unacked)
        acked_bytes += core.sent[record].payload_bytes
        forget_sent(core, record)
        # Looking at the next record would mean waiting for memory.
        if core.sent[record].seq == ack.seq - 1:
            break
    connection.in_flight_bytes -= acked_bytes
    while connection.resend and core.sent[connection.resend].seq < ack.seq:
        record = connection.resend
        connection.resend = core.sent[record].next
        acked_bytes += core.sent[record].payload_bytes
        forget_sent(core, record)
    if ack.kind == NAK and ack.round == connection.round:
        _lose(core, fabric, ack.connection, connection.in_flight_bytes, ack.sent_ps)
        core.timeouts += _was_probe(ack)
        rewind(core, connection)
    return acked_bytes


def _take_selective(core: Core, fabric: Fabric, connection: Connection, ack: Packet) -> int:
    """Read the ACK's bitmap, up to the packet that prompted it. A NAK also names one trimmed packet."""
    acked_bytes = 0
    previous = 0
    record = connection.unacked.head
    while record and core.sent[record].sent_ps <= ack.sent_ps:
        sent = core.sent[record]
        following = sent.next if sent.sent_ps < ack.sent_ps else 0
        arrived = 0 < sent.arrival <= ack.seq
        if ack.kind == NAK:
            lost = record == ack.owner and sent.sent_ps == ack.sent_ps
        else:
            # On one path, or a timeout later on many, a packet that was overtaken is lost.
            overdue = core.timers_on != 0 and sent.sent_ps + fabric.timeout_ps < ack.sent_ps
            lost = overdue or (fabric.in_order != 0 and sent.sent_ps < ack.sent_ps)
        if arrived or lost:
            unlink(core.sent, connection.unacked, previous, record)
            connection.in_flight_bytes -= sent.payload_bytes
        else:
            previous = record
        if arrived:
            acked_bytes += sent.payload_bytes
            forget_sent(core, record)
        elif lost:
            sent.next = connection.resend
            connection.resend = record
            _lose(core, fabric, ack.connection, sent.payload_bytes, sent.sent_ps)
        record = following
    if connection.resend:
        core.timeouts += _was_probe(ack)
    return acked_bytes


def on_answer(core: Core, fabric: Fabric, number: int) -> None:
    ack = core.packets[number]
    connection = core.connections[ack.connection]
    if ack.kind == CNP:
        tell(core, fabric, fabric.hooks.on_notification, ack.connection, 0, 0, 1)
    else:
        outstanding = connection.in_flight_bytes
        if fabric.transport == GO_BACK_N:
            acked_bytes = _take_cumulative(core, fabric, connection, ack)
        else:
            acked_bytes = _take_selective(core, fabric, connection, ack)
        if acked_bytes or (outstanding == 0 and connection.unacked.head == 0):
            connection.active_ps = core.now_ps
            connection.retries = 0
        if acked_bytes:
            tell(core, fabric, fabric.hooks.on_ack, ack.connection, acked_bytes, ack.sent_ps, ack.ecn)
            if is_answered_by_ack(fabric, connection):
                # The ACK waited for the far GPU to execute the stores, which is charged here.
                release_after(core, connection.link, connection.src, acked_bytes, 4 * fabric.endpoint_ps)
        activate(core, ack.connection)
    give_back(core.packet_pool, core.packets, number)


def take_riders(core: Core, fabric: Fabric, packet: Packet) -> None:
    while packet.riders:
        number = packet.riders
        packet.riders = core.packets[number].next
        on_answer(core, fabric, number)


def _deadline_ps(core: Core, connection: Connection) -> int:
    fabric = core.fabrics[core.links[connection.link].fabric]
    return connection.active_ps + (fabric.timeout_ps << (min(connection.retries, MOST_DOUBLINGS) * fabric.probes))


def _probe(core: Core, index: int) -> None:
    """An empty packet follows the data, so that its answer tells a loss from a long queue."""
    connection = core.connections[index]
    connection.retries += 1
    connection.since_ack = PROBING
    if connection.resend == 0:
        push_front(core.pieces, connection.pieces, new_piece(core, 0, 0))


def _is_waiting(connection: Connection) -> bool:
    return connection.state == IDLE and connection.unacked.head != 0


def scan_timeouts(core: Core, first: int) -> None:
    """Give an event to each timer that may run out before the next scan. Most never need one."""
    core.scanning = first > 1
    for index in range(first, core.connection_pool.used):
        if core.needs_room:
            schedule(core, core.now_ps, SCAN, index, 0)
            return
        connection = core.connections[index]
        if _is_waiting(connection):
            core.scanning = 1
            deadline_ps = _deadline_ps(core, connection)
            if deadline_ps <= core.now_ps + core.scan_period_ps:
                schedule(core, max(core.now_ps, deadline_ps), TIMER, index, RESEND_TIMER)
    if core.scanning:
        schedule(core, core.now_ps + core.scan_period_ps, SCAN, 1, 0)


def on_timeout(core: Core, index: int) -> None:
    connection = core.connections[index]
    fabric = core.fabrics[core.links[connection.link].fabric]
    if not _is_waiting(connection) or core.now_ps < _deadline_ps(core, connection):
        return
    if connection.retries >= fabric.max_retries:
        core.status = GAVE_UP
        core.culprit = index
    if fabric.probes:
        _probe(core, index)
    else:
        core.timeouts += 1
        _lose(core, fabric, index, connection.in_flight_bytes, connection.active_ps)
        rewind(core, connection)
    activate(core, index)
