"""The receiving end of a connection: accepting data, and deciding what the transport says to it."""

from fabricsim.packet.core.acks import answer, hold_ack
from fabricsim.packet.core.congestion import should_notify
from fabricsim.packet.core.credits import free_credits
from fabricsim.packet.core.gates import deliver_bytes
from fabricsim.packet.core.pieces import forget_pieces, message_number
from fabricsim.packet.core.pools import give_back, take
from fabricsim.packet.core.state import (
    ACK,
    CNP,
    CREDITS,
    DATA,
    GO_BACK_N,
    NAK,
    NO_TRANSPORT,
    Connection,
    Core,
    Fabric,
    Packet,
)
from fabricsim.packet.core.transactions import take_in

_SILENT = -1


def _deliver(core: Core, fabric: Fabric, packet: Packet, content: int) -> None:
    if fabric.transacts:
        take_in(core, fabric, packet, content)
    else:
        deliver_bytes(core, message_number(content), packet.payload_bytes)


def _accept(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> bool:
    """Deliver the payload unless it has been, or has moved to another plane."""
    sent = core.sent[packet.owner]
    if sent.connection != packet.connection or sent.seq != packet.seq or sent.arrival:
        return False
    connection.received += 1
    sent.arrival = connection.received
    _deliver(core, fabric, packet, sent.message)
    return True


def _receive_in_order(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> int:
    """Go-back-N. `answered` is one more than the round whose gap has been reported."""
    if packet.seq > connection.received:
        repeated = connection.answered == packet.round + 1
        connection.answered = packet.round + 1
        return _SILENT if repeated and not packet.wants_ack else NAK
    if packet.seq == connection.received:
        _accept(core, fabric, connection, packet)
    return ACK if packet.wants_ack else _SILENT


def _receive_any_order(core: Core, fabric: Fabric, connection: Connection, packet: Packet) -> int:
    """Selective repeat. A packet numbered below `answered` was overtaken by one that drew an answer.

    Nothing else may ask for its ACK, so it gets one at once.
    """
    fresh = packet.kind == DATA and _accept(core, fabric, connection, packet)
    urgent = not fresh or packet.seq < connection.answered or (packet.ecn and fabric.hooks.on_ack)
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
    notice.riders = 0
    answer(core, index, number, CNP)


def receive_data(core: Core, index: int, number: int) -> None:
    """A data packet, or what trimming left of one, has reached its destination by link `index`."""
    fabric = core.fabrics[core.links[index].fabric]
    packet = core.packets[number]
    if fabric.flow_control == CREDITS and packet.kind == DATA:
        free_credits(core, packet.vc, packet.cost_bytes, core.now_ps)
    reply = _SILENT
    if fabric.transport == NO_TRANSPORT:
        _deliver(core, fabric, packet, packet.owner)
        forget_pieces(core, packet.owner)
    else:
        if packet.ecn and fabric.hooks.on_notification and should_notify(core, fabric, packet.connection):
            _notify_congestion(core, index, packet)
        connection = core.connections[packet.connection]
        if fabric.transport == GO_BACK_N:
            reply = _receive_in_order(core, fabric, connection, packet)
        else:
            reply = _receive_any_order(core, fabric, connection, packet)
        packet.seq = connection.received
    if reply == _SILENT:
        give_back(core.packet_pool, core.packets, number)
    elif reply == ACK and fabric.ack_wait_ps:
        hold_ack(core, fabric, index, number)
    else:
        answer(core, index, number, reply)
