"""What becomes of a packet that the network gives up on."""

from fabricsim.packet.core.credits import free_credits
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.pools import give_back, push
from fabricsim.packet.core.state import CREDITS, DATA, DATA_LOST, NO_TRANSPORT, SCAN, Core


def watch_timeouts(core: Core) -> None:
    if core.timers_on and not core.scanning:
        core.scanning = 1
        schedule(core, core.now_ps, SCAN, 1, 0)


def discard(core: Core, index: int, number: int, time_ps: int) -> None:
    """Packet `number` ends on link `index` at `time_ps`, holding no buffer but that link's credits."""
    packet = core.packets[number]
    fabric = core.fabrics[core.links[index].fabric]
    if packet.kind == DATA and fabric.flow_control == CREDITS:
        free_credits(core, packet.vc, packet.cost_bytes, time_ps)
    while packet.riders:
        rider = packet.riders
        packet.riders = core.packets[rider].next
        give_back(core.packet_pool, core.packets, rider)
    if fabric.transport == NO_TRANSPORT:
        push(core.packets, core.lost, number)
        core.status = DATA_LOST
        core.culprit = index
    else:
        give_back(core.packet_pool, core.packets, number)
        core.timers_on = 1
        watch_timeouts(core)
