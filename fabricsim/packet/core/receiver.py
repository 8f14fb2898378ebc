"""The receiving end of a connection: accepting data and answering it.

A GPU drains its links at line rate. ACKs are packets of their own; none rides on reverse data.
"""

from fabricsim.packet.core.credits import free_credits
from fabricsim.packet.core.dcqcn import should_notify
from fabricsim.packet.core.gates import deliver_bytes
from fabricsim.packet.core.link import send_control
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pools import give_back, take
from fabricsim.packet.core.routing import route
from fabricsim.packet.core.sender import message_number
from fabricsim.packet.core.state import (
    ACK,
    CNP,
    CREDITS,
    DATA,
    DCQCN,
    GO_BACK_N,
    NAK,
    NO_TRANSPORT,
    NSCC,
    Connection,
    Core,
    Fabric,
    Packet,
)

_SILENT = -1


def _answer(core: Core, index: int, number: int, kind: int) -> None:
    """Turn packet `number`, which came by link `index`, into its answer and send that back."""
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    packet = core.packets[number]
    packet.kind = kind
    packet.frames = 1
    packet.wire_bytes = fabric.ack_bytes
    out = link.reverse
    if packet.dst >= 0:
        packet.dst = core.connections[packet.connection].src
        out = route(core, fabric, link.far, packet)
    if out < 0:
        discard(core, index, number, core.now_ps)
        return
    if link.far_gpu >= 0:
        core.wire_bytes += packet.wire_bytes
    send_control(core, out, number)


def _accept(core: Core, connection: Connection, packet: Packet) -> bool:
    """Deliver the payload unless it has been, or has moved to another plane."""
    sent = core.sent[packet.owner]
    if sent.connection != packet.connection or sent.seq != packet.seq or sent.arrival:
        return False
    connection.received += 1
    sent.arrival = connection.received
    deliver_bytes(core, message_number(sent.message), packet.payload_bytes)
    return True


def _receive_in_order(core: Core, connection: Connection, packet: Packet) -> int:
    """Go-back-N. `answered` is one more than the round whose gap has been reported."""
    if packet.seq > connection.received:
        repeated = connection.answered == packet.round + 1
        connection.answered = packet.round + 1
        return _SILENT if repeated and not packet.wants_ack else NAK
    if packet.seq == connection.received:
        _accept(core, connection, packet)
    return ACK if packet.wants_ack else _SILENT


def _receive_any_order(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> int:
    """Selective repeat. A packet numbered below `answered` was overtaken by one that drew an answer.

    Nothing else may ask for its ACK, so it gets one at once.
    """
    fresh = packet.kind == DATA and _accept(core, connection, packet)
    urgent = not fresh or packet.seq < connection.answered or (packet.ecn and fabric.congestion_control == NSCC)
    if packet.wants_ack or urgent:
        # A resent packet may have overtaken any that was sent before it.
        connection.answered = max(connection.answered, connection.next_seq if packet.resent else packet.seq)
        return ACK if packet.kind == DATA else NAK
    return _SILENT


def _notify_congestion(core: Core, index: int, packet: Packet) -> None:
    number = take(core, core.packet_pool, core.packets)
    notice = core.packets[number]
    notice.connection = packet.connection
    notice.owner = packet.owner
    notice.dst = packet.dst
    notice.entropy = packet.entropy
    _answer(core, index, number, CNP)


def receive_data(core: Core, index: int, number: int) -> None:
    """A data packet, or what trimming left of one, has reached its destination by link `index`."""
    fabric = core.fabrics[core.links[index].fabric]
    packet = core.packets[number]
    if fabric.flow_control == CREDITS and packet.kind == DATA:
        free_credits(core, packet.vc, packet.cost_bytes, core.now_ps)
    reply = _SILENT
    if fabric.transport == NO_TRANSPORT:
        deliver_bytes(core, packet.owner, packet.payload_bytes)
    else:
        if packet.ecn and fabric.congestion_control == DCQCN and should_notify(core, fabric, packet.connection):
            _notify_congestion(core, index, packet)
        connection = core.connections[packet.connection]
        if fabric.transport == GO_BACK_N:
            reply = _receive_in_order(core, connection, packet)
        else:
            reply = _receive_any_order(core, fabric, connection, packet)
        packet.seq = connection.received
    if reply == _SILENT:
        give_back(core.packet_pool, core.packets, number)
    else:
        _answer(core, index, number, reply)
