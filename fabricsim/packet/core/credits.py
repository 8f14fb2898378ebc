"""Credit-based flow control: a virtual channel sends only what the far end has promised to hold.

Credit returns are cumulative, so a lost one would only delay the next: their loss is left out,
and so is the leak that a lost frame causes until the periodic repair.
"""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.state import CREDIT, Core, Fabric, Link, VirtualChannel
from fabricsim.packet.core.wire import send_signal


def spend_credits(vc: VirtualChannel, cost_bytes: int) -> None:
    vc.credit_bytes -= cost_bytes
    vc.held_bytes += cost_bytes


def _lasts(fabric: Fabric, link: Link, vc: VirtualChannel, time_ps: int) -> bool:
    """Whether the sender cannot run out of credits in this time. Those on their way to it then need no event."""
    if fabric.transacts and fabric.request.prepaid:
        return False
    spare_bytes = vc.credit_bytes - 2 * fabric.largest_cost_bytes
    return spare_bytes * link.ps_per_byte > time_ps * fabric.cost_per_wire_byte


def free_credits(core: Core, index: int, cost_bytes: int, time_ps: int) -> None:
    """A packet that came by virtual channel `index` leaves the far end's buffer at `time_ps`."""
    vc = core.vcs[index]
    link = core.links[index >> core.vc_shift]
    fabric = core.fabrics[link.fabric]
    vc.held_bytes -= cost_bytes
    vc.unreturned_bytes += cost_bytes
    if vc.unreturned_bytes >= fabric.credit_spacing_bytes or vc.held_bytes == 0:
        arrival_ps = time_ps + send_signal(core, link, fabric.signal_bytes)
        if _lasts(fabric, link, vc, arrival_ps - core.now_ps):
            vc.credit_bytes += vc.unreturned_bytes
        else:
            schedule(core, arrival_ps, CREDIT, index, vc.unreturned_bytes)
        vc.unreturned_bytes = 0
