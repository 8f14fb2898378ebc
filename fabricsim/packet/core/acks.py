"""Sending the transport's answers: as packets of their own, or riding on the next frame that goes the same way."""

from fabricsim.packet.core.connections import way_back
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.link import send_control
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pools import give_back, pop, push
from fabricsim.packet.core.routing import route
from fabricsim.packet.core.state import ACK, ACK_TIMER, STORE, TIMER, Core, Fabric


def answer(core: Core, index: int, number: int, kind: int) -> None:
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


def hold_ack(core: Core, fabric: Fabric, index: int, number: int) -> None:
    """Keep packet `number` as an ACK until `tail_ps`, for a frame to take along."""
    packet = core.packets[number]
    packet.kind = ACK
    packet.tail_ps = core.now_ps + fabric.ack_wait_ps
    holder = way_back(core, fabric, index, packet.connection, STORE)
    push(core.packets, core.held[holder].acks, number)
    schedule(core, packet.tail_ps, TIMER, holder, ACK_TIMER)


def send_overdue_acks(core: Core, holder: int) -> None:
    """One ACK stands for all that its connection has had since, so those go no further."""
    acks = core.held[holder].acks
    while acks.head and core.packets[acks.head].tail_ps <= core.now_ps:
        number = pop(core.packets, acks)
        while acks.head and core.packets[acks.head].connection == core.packets[number].connection:
            core.packets[acks.head].ecn |= core.packets[number].ecn
            give_back(core.packet_pool, core.packets, number)
            number = pop(core.packets, acks)
        answer(core, core.links[core.connections[holder].link].reverse, number, ACK)
