"""The transmitter of a link: which packet goes next, and sending it.

Replays go first, then control packets, then the lanes by weighted fair shares.
"""

from fabricsim.packet.core.chance import uniform
from fabricsim.packet.core.credits import free_credits, spend_credits
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pfc import let_go
from fabricsim.packet.core.pools import pop, push
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.retry import can_send, next_ack_ps, replay_next, send_ack, send_kept
from fabricsim.packet.core.sender import next_packet
from fabricsim.packet.core.state import ACKS_ONLY, CREDITS, KEEPS_FRAMES, NEVER, PFC, WAKE, Core, Fabric, Lane, Link
from fabricsim.packet.core.wire import loses_frame, occupy, propagate, serialisation_ps, wake


def poke(core: Core, index: int) -> None:
    """The link may have new work."""
    link = core.links[index]
    if link.waking:
        return
    if link.busy_until_ps > core.now_ps:
        wake(core, index)
    else:
        serve(core, index)


def _transmit(core: Core, fabric: Fabric, index: int, number: int) -> None:
    link = core.links[index]
    if link.retry == KEEPS_FRAMES:
        send_kept(core, index, number)
        return
    packet = core.packets[number]
    start_ps = occupy(core, link, packet.wire_bytes)
    if loses_frame(core, index, packet.frames, packet.wire_bytes):
        discard(core, index, number, link.busy_until_ps + link.latency_ps)
    else:
        propagate(core, index, number, start_ps)
    if link.retry == ACKS_ONLY:
        send_ack(core, fabric, link, packet.wire_bytes)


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


def _may_send(core: Core, fabric: Fabric, lane: Lane) -> bool:
    if lane.packets.head == 0 and lane.connections.head == 0:
        return False
    blocked = lane.paused != 0
    if fabric.flow_control == CREDITS:
        cost_bytes = fabric.largest_cost_bytes if lane.connections.head else core.packets[lane.packets.head].cost_bytes
        blocked = lane.allowance_bytes < cost_bytes
    if blocked and not lane.blocked:
        lane.blocked = 1
        lane.blocked_since_ps = core.now_ps
    return not blocked


def _choose_lane(core: Core, fabric: Fabric, index: int) -> int:
    """The lane that can send and is furthest behind its share, or -1."""
    first = index << core.lane_shift
    if core.lane_shift == 0:
        return first if _may_send(core, fabric, core.lanes[first]) else -1
    best = -1
    for lane in range(first, first + fabric.classes * fabric.layers):
        if _may_send(core, fabric, core.lanes[lane]):
            # A lane earns nothing while it has nothing to send.
            share = core.lane_shares[lane]
            share.served = max(share.served, core.link_shares[index].served)
            if best < 0 or share.served < core.lane_shares[best].served:
                best = lane
    return best


def _dequeue(core: Core, fabric: Fabric, link: Link, lane: Lane) -> int:
    """Take the lane's first packet out of the switch's buffer, marking it if a queue remains."""
    number = pop(core.packets, lane.packets)
    prefetch(core.packets, lane.packets.head)
    packet = core.packets[number]
    lane.queued_bytes -= packet.cost_bytes
    core.nodes[link.near].used_bytes -= packet.cost_bytes
    if fabric.flow_control == CREDITS:
        gone_ps = max(core.now_ps, link.busy_until_ps) + serialisation_ps(link, packet.wire_bytes)
        free_credits(core, packet.lane, packet.cost_bytes, gone_ps)
    elif fabric.flow_control == PFC:
        let_go(core, packet.lane, packet.cost_bytes, fabric.xon_gap_bytes)
    if lane.queued_bytes > fabric.ecn_min_bytes and core.nodes[link.near].marks_ecn:
        fill = (lane.queued_bytes - fabric.ecn_min_bytes) / (fabric.ecn_max_bytes - fabric.ecn_min_bytes)
        if fill > 1 or uniform(core) < fill * fabric.ecn_probability:
            packet.ecn = 1
    return number


def serve(core: Core, index: int) -> None:
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    if link.retry == KEEPS_FRAMES and _serve_retry(core, fabric, index):
        return
    chosen = _choose_lane(core, fabric, index)
    if chosen < 0:
        return
    lane = core.lanes[chosen]
    if lane.blocked:
        lane.blocked = 0
        core.stats[index].blocked_ps += core.now_ps - lane.blocked_since_ps
    # A GPU that also forwards alternates between its own packets and those passing through.
    lane.own_turn = lane.packets.head == 0 or (lane.connections.head != 0 and not lane.own_turn)
    number = next_packet(core, fabric, lane) if lane.own_turn else _dequeue(core, fabric, link, lane)
    if number:
        packet = core.packets[number]
        packet.lane = chosen
        if fabric.flow_control == CREDITS:
            spend_credits(lane, packet.cost_bytes)
        if core.lane_shift:
            share = core.lane_shares[chosen]
            core.link_shares[index].served = share.served
            cost = core.class_costs[(link.fabric << core.lane_shift) + packet.channel]
            share.served += packet.wire_bytes * cost
        _transmit(core, fabric, index, number)
    if lane.packets.head or lane.connections.head or core.lane_shift:
        wake(core, index)
