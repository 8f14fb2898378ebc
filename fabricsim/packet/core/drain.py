"""Receivers that are slower than their links: a GPU's memory, and a switch's adders.

Each takes packets in the order of their arrival. One that waits holds its buffer, so flow control
stops the link, and with none a full buffer drops.
"""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import format_of
from fabricsim.packet.core.pfc import release_held
from fabricsim.packet.core.pieces import message_number
from fabricsim.packet.core.receiver import receive_data
from fabricsim.packet.core.state import DRAIN, NO_TRANSPORT, PACKED, PFC, Core, Fabric, Packet
from fabricsim.packet.core.switch import admit


def _is_added(core: Core, fabric: Fabric, packet: Packet) -> bool:
    content = packet.owner
    if fabric.transport != NO_TRANSPORT:
        sent = core.sent[packet.owner]
        if sent.connection != packet.connection or sent.seq != packet.seq or sent.arrival:
            return False
        content = sent.message
    message = core.pieces[content - PACKED].message if content >= PACKED else message_number(content)
    return core.messages[message].added != 0


def drain(core: Core, index: int, number: int) -> None:
    """Packet `number` has come by link `index` to a receiver that has a rate."""
    link, packet = core.links[index], core.packets[number]
    fabric = core.fabrics[link.fabric]
    if not admit(core, fabric, index, number):
        return
    if link.far_gpu >= 0:
        node = core.nodes[fabric.first_node + link.far_gpu]
        has_data = format_of(fabric, core.connections[packet.connection].role).carries_data
        ps_per_byte = fabric.drain_ps_per_byte if has_data else 0.0
    else:
        node = core.nodes[link.far]
        ps_per_byte = fabric.adder_ps_per_byte if _is_added(core, fabric, packet) else 0.0
    node.drained_ps = max(node.drained_ps, core.now_ps) + max(1, int(packet.payload_bytes * ps_per_byte + 0.5))
    schedule(core, node.drained_ps, DRAIN, index, number)


def on_drained(core: Core, index: int, number: int) -> None:
    link, packet = core.links[index], core.packets[number]
    fabric = core.fabrics[link.fabric]
    core.nodes[link.far].used_bytes -= packet.cost_bytes
    if fabric.flow_control == PFC:
        release_held(core, packet.vc, packet.cost_bytes, fabric.xon_gap_bytes)
    receive_data(core, index, number)
