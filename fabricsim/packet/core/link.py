"""The transmitter of a link: which packet goes next, and sending it.

Replays go first, then control packets, then the virtual channels by weighted fair shares.
"""

from fabricsim.packet.core.chance import uniform
from fabricsim.packet.core.credits import free_credits, spend_credits
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pfc import release_held
from fabricsim.packet.core.pools import pop, push
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.retry import can_send, next_ack_ps, replay_next, send_ack, send_kept
from fabricsim.packet.core.sender import next_packet
from fabricsim.packet.core.state import (
    ACKS_ONLY,
    CREDITS,
    KEEPS_FRAMES,
    NEVER,
    PFC,
    WAKE,
    Core,
    Fabric,
    Link,
    VirtualChannel,
)
from fabricsim.packet.core.wire import loses_frame, occupy, propagate, serialisation_ps, wake


def poke(core: Core, index: int) -> None:
    """Tell a link that it may have new work: it sends now if it is free, and else when it becomes so."""
    link = core.links[index]
    if link.waking:
        return
    if link.busy_until_ps > core.now_ps:
        wake(core, index)
    else:
        serve(core, index)


def _transmit(core: Core, fabric: Fabric, index: int, number: int) -> None:
    link = core.links[index]
    start_ps = max(core.now_ps, link.busy_until_ps)
    idle_ps = start_ps - link.busy_until_ps
    packet = core.packets[number]
    core.link_frames[index] += packet.frames
    if link.retry == KEEPS_FRAMES:
        send_kept(core, index, number)
    else:
        occupy(core, link, packet.wire_bytes)
        if loses_frame(core, index, packet.frames, packet.wire_bytes):
            discard(core, index, number, link.busy_until_ps + link.latency_ps)
        else:
            propagate(core, index, number, start_ps)
        if link.retry == ACKS_ONLY:
            send_ack(core, fabric, link, packet.wire_bytes)
    if (fabric.packet_ps or fabric.receive_ps) and link.from_gpu:
        # A port that was idle has had the time to take in what came meanwhile.
        receiving_ps = max(0, core.stats[index].receiving_ps - idle_ps)
        core.stats[index].receiving_ps = 0
        link.busy_until_ps = max(link.busy_until_ps, start_ps + fabric.packet_ps + receiving_ps)


def send_control(core: Core, index: int, number: int) -> None:
    """Having strict priority, a control packet can book the wire right behind the current frame."""
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    if link.retry == KEEPS_FRAMES and (core.retries[index].control.head or not can_send(core, index)):
        push(core.packets, core.retries[index].control, number)
        wake(core, index)
    else:
        _transmit(core, fabric, index, number)


def _serve_retry(core: Core, fabric: Fabric, index: int) -> bool:
    """Do what link retry must do before new data. Returns whether that used this turn."""
    retry = core.retries[index]
    if can_send(core, index):
        if retry.control.head == 0:
            return False
        _transmit(core, fabric, index, pop(core.packets, retry.control))
    elif retry.cursor:
        replay_next(core, index)
    else:
        # The buffer is full. With no ACK on its way, a NACK or the timer will wake the link.
        if next_ack_ps(core, retry) < NEVER:
            core.links[index].waking = 1
            schedule(core, next_ack_ps(core, retry), WAKE, index, 0)
        return True
    wake(core, index)
    return True


def _may_send(core: Core, fabric: Fabric, vc: VirtualChannel) -> bool:
    if vc.packets.head == 0 and vc.connections.head == 0:
        return False
    blocked = vc.paused != 0
    if fabric.flow_control == CREDITS:
        cost_bytes = fabric.largest_cost_bytes if vc.connections.head else core.packets[vc.packets.head].cost_bytes
        blocked = vc.credit_bytes < cost_bytes
    if blocked and not vc.blocked:
        vc.blocked = 1
        vc.blocked_since_ps = core.now_ps
    return not blocked


def _choose_vc(core: Core, fabric: Fabric, index: int) -> int:
    """The virtual channel that can send and is furthest behind its share, or -1."""
    first = index << core.vc_shift
    if core.vc_shift == 0:
        return first if _may_send(core, fabric, core.vcs[first]) else -1
    best = -1
    for vc in range(first, first + fabric.classes * fabric.layers):
        if _may_send(core, fabric, core.vcs[vc]):
            # An idle virtual channel saves up no share for later.
            share = core.vc_shares[vc]
            share.served = max(share.served, core.link_shares[index].served)
            if best < 0 or share.served < core.vc_shares[best].served:
                best = vc
    return best


def _has_waiting(core: Core, fabric: Fabric, index: int) -> bool:
    first = index << core.vc_shift
    found = False
    for vc in range(first, first + fabric.classes * fabric.layers):
        found |= core.vcs[vc].packets.head != 0 or core.vcs[vc].connections.head != 0
    return found


def _dequeue(core: Core, fabric: Fabric, link: Link, vc: VirtualChannel) -> int:
    """Take the virtual channel's first packet out of the switch's buffer, marking it if a queue remains."""
    number = pop(core.packets, vc.packets)
    prefetch(core.packets, vc.packets.head)
    packet = core.packets[number]
    vc.queued_bytes -= packet.cost_bytes
    core.nodes[link.near].used_bytes -= packet.cost_bytes
    if fabric.flow_control == CREDITS:
        gone_ps = max(core.now_ps, link.busy_until_ps) + serialisation_ps(link, packet.wire_bytes)
        free_credits(core, packet.vc, packet.cost_bytes, gone_ps)
    elif fabric.flow_control == PFC:
        release_held(core, packet.vc, packet.cost_bytes, fabric.xon_gap_bytes)
    if vc.queued_bytes > fabric.ecn_min_bytes and core.nodes[link.near].marks_ecn:
        fill = (vc.queued_bytes - fabric.ecn_min_bytes) / (fabric.ecn_max_bytes - fabric.ecn_min_bytes)
        if fill > 1 or uniform(core) < fill * fabric.ecn_probability:
            packet.ecn = 1
    return number


def serve(core: Core, index: int) -> None:
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    if link.retry == KEEPS_FRAMES and _serve_retry(core, fabric, index):
        return
    chosen = _choose_vc(core, fabric, index)
    if chosen < 0:
        return
    vc = core.vcs[chosen]
    if vc.blocked:
        vc.blocked = 0
        core.stats[index].blocked_ps += core.now_ps - vc.blocked_since_ps
    # A GPU that also forwards alternates between its own packets and those passing through.
    vc.own_turn = vc.packets.head == 0 or (vc.connections.head != 0 and not vc.own_turn)
    number = next_packet(core, fabric, vc) if vc.own_turn else _dequeue(core, fabric, link, vc)
    if number:
        packet = core.packets[number]
        packet.vc = chosen
        if fabric.flow_control == CREDITS:
            spend_credits(vc, packet.cost_bytes)
        if core.vc_shift:
            share = core.vc_shares[chosen]
            core.link_shares[index].served = share.served
            cost = core.class_costs[(link.fabric << core.vc_shift) + packet.channel]
            share.served += packet.wire_bytes * cost
        _transmit(core, fabric, index, number)
    if vc.packets.head or vc.connections.head or (core.vc_shift and _has_waiting(core, fabric, index)):
        wake(core, index)
