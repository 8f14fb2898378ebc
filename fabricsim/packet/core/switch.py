"""An output-queued switch with one shared buffer, accounted by the virtual channel that each packet came by.

Head-of-line blocking and the spreading of pauses follow from that accounting. Left out: the
crossbar, cells, dynamic thresholds and limits on its packets per second.
"""

from fabricsim.packet.core.credits import free_credits
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import last_frame_bytes
from fabricsim.packet.core.link import poke, send_control
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pfc import hold
from fabricsim.packet.core.pools import push
from fabricsim.packet.core.routing import route
from fabricsim.packet.core.state import CREDITS, ENQUEUE, PFC, TRIMMED, Core, Fabric, Packet
from fabricsim.packet.core.wire import serialisation_ps


def _overflows(core: Core, fabric: Fabric, index: int, packet: Packet) -> bool:
    node = core.nodes[index]
    if fabric.flow_control == CREDITS:
        return False
    if fabric.flow_control == PFC:
        vc = core.vcs[packet.vc]
        if vc.held_bytes + packet.cost_bytes > vc.credit_bytes + fabric.headroom_bytes:
            return True
    return node.used_bytes + packet.cost_bytes > node.buffer_bytes


def admit(core: Core, fabric: Fabric, index: int, number: int) -> bool:
    """Take the packet into the buffer at the far end of link `index`, or drop it if there is no room."""
    packet, node = core.packets[number], core.links[index].far
    if _overflows(core, fabric, node, packet):
        core.stats[index].drops += packet.frames
        discard(core, index, number, core.now_ps)
        return False
    core.nodes[node].used_bytes += packet.cost_bytes
    if fabric.flow_control == PFC:
        hold(core, packet.vc, packet.cost_bytes)
    return True


def _trim(core: Core, fabric: Fabric, out: int, number: int) -> None:
    """Cut a packet to its header, which tells the receiver at once what is missing."""
    packet = core.packets[number]
    if fabric.flow_control == CREDITS:
        free_credits(core, packet.vc, packet.cost_bytes, core.now_ps)
    core.stats[out].trims += packet.frames
    packet.kind = TRIMMED
    packet.frames = 1
    packet.wire_bytes = fabric.ack_bytes
    send_control(core, out, number)


def forward_control(core: Core, index: int, number: int) -> None:
    link = core.links[index]
    out = route(core, core.fabrics[link.fabric], link.far, core.packets[number])
    if out < 0:
        discard(core, index, number, core.now_ps)
    else:
        send_control(core, out, number)


def forward(core: Core, index: int, number: int) -> None:
    """Data packet `number`, which came by link `index`, has passed the switch's pipeline."""
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    packet = core.packets[number]
    out = route(core, fabric, link.far, packet)
    if out < 0:
        discard(core, index, number, core.now_ps)
        return
    out_link = core.links[out]
    # Turning from down to up the node numbers takes the next virtual channel, which rules out deadlock.
    turns_up = fabric.layers > 1 and out_link.far > link.far and link.near > link.far
    if turns_up and (packet.channel + 1) % fabric.layers:
        packet.channel += 1
    queued_bytes = core.vcs[(out << core.vc_shift) + packet.channel].queued_bytes
    if fabric.trimming and (queued_bytes >= fabric.trim_above_bytes or _overflows(core, fabric, link.far, packet)):
        _trim(core, fabric, out, number)
        return
    if not admit(core, fabric, index, number):
        return
    if out_link.ps_per_byte < link.ps_per_byte:
        # A faster link must not run ahead of the bits that are still arriving.
        unsent_bytes = packet.wire_bytes - (0 if fabric.cut_through else last_frame_bytes(packet))
        earliest_ps = packet.tail_ps - serialisation_ps(out_link, unsent_bytes)
        if earliest_ps > core.now_ps:
            schedule(core, earliest_ps, ENQUEUE, out, number)
            return
    enqueue(core, out, number)


def enqueue(core: Core, index: int, number: int) -> None:
    packet = core.packets[number]
    vc = core.vcs[(index << core.vc_shift) + packet.channel]
    vc.queued_bytes += packet.cost_bytes
    push(core.packets, vc.packets, number)
    poke(core, index)
    vc.peak_bytes = max(vc.peak_bytes, vc.queued_bytes)
