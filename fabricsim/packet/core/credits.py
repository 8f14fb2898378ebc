"""Credit-based flow control: a virtual channel sends only what the far end has promised to hold.

Credit returns are cumulative, so a lost one would only delay the next: their loss is left out,
and so is the leak that a lost frame causes until the periodic repair.
"""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.state import CREDIT, Core, VirtualChannel
from fabricsim.packet.core.wire import send_signal


def spend_credits(vc: VirtualChannel, cost_bytes: int) -> None:
    vc.credit_bytes -= cost_bytes
    vc.held_bytes += cost_bytes


def free_credits(core: Core, index: int, cost_bytes: int, time_ps: int) -> None:
    """A packet that came by virtual channel `index` leaves the far end's buffer at `time_ps`."""
    vc = core.vcs[index]
    link = core.links[index >> core.vc_shift]
    fabric = core.fabrics[link.fabric]
    vc.held_bytes -= cost_bytes
    vc.unreturned_bytes += cost_bytes
    if vc.unreturned_bytes >= fabric.credit_spacing_bytes or vc.held_bytes == 0:
        schedule(core, time_ps + send_signal(core, link, fabric.signal_bytes), CREDIT, index, vc.unreturned_bytes)
        vc.unreturned_bytes = 0
