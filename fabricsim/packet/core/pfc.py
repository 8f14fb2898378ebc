"""Priority flow control: the far end pauses a virtual channel whose packets fill their share of its buffer.

Thresholds are static, and a packet counts from the end of the switch pipeline, so the headroom
covers the pipeline too. Left out: pause quanta that run out, and lost pause frames.
"""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.state import PAUSE, Core
from fabricsim.packet.core.wire import send_signal, serialisation_ps

PAUSE_FRAME_BYTES = 84


def _send_pause(core: Core, index: int, pausing: int) -> None:
    core.vcs[index].pausing = pausing
    link = core.links[index >> core.vc_shift]
    back = core.links[link.reverse]
    fabric = core.fabrics[link.fabric]
    # A pause is a frame: it waits for the one being sent, and for nothing else.
    wait_ps = min(max(0, back.busy_until_ps - core.now_ps), serialisation_ps(back, fabric.largest_bytes))
    delay_ps = wait_ps + send_signal(core, link, PAUSE_FRAME_BYTES) + fabric.pause_reaction_ps
    schedule(core, core.now_ps + delay_ps, PAUSE, index, pausing)


def hold(core: Core, index: int, cost_bytes: int) -> None:
    vc = core.vcs[index]
    vc.held_bytes += cost_bytes
    if vc.held_bytes > vc.credit_bytes and not vc.pausing:
        _send_pause(core, index, 1)


def release_held(core: Core, index: int, cost_bytes: int, xon_gap_bytes: int) -> None:
    vc = core.vcs[index]
    vc.held_bytes -= cost_bytes
    if vc.pausing and vc.held_bytes <= max(0, vc.credit_bytes - xon_gap_bytes):
        _send_pause(core, index, 0)
