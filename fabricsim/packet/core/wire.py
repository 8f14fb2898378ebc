"""A link's wire: serialisation, propagation, frame errors and the link's own small signals.

A link is first-in first-out with a fixed delay, so a frame's fate is settled as it is sent.
Left out: forwarding a damaged frame with a poisoned checksum.
"""

import math

from fabricsim.packet.core.chance import uniform
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.framing import first_frame_bytes
from fabricsim.packet.core.state import (
    ARRIVE,
    ARRIVE_ANSWER,
    DATA,
    FORWARD,
    FORWARD_CONTROL,
    NEVER,
    TRIMMED,
    WAKE,
    Core,
    Errors,
    Link,
)


def serialisation_ps(link: Link, size_bytes: int) -> int:
    return int(size_bytes * link.ps_per_byte + 0.5)


def occupy(core: Core, link: Link, size_bytes: int) -> int:
    """Put bytes on the wire after those already there. Returns when their first bit leaves."""
    start_ps = max(core.now_ps, link.busy_until_ps)
    link.busy_until_ps = start_ps + serialisation_ps(link, size_bytes)
    link.wire_bytes += size_bytes
    return start_ps


def wake(core: Core, index: int) -> None:
    """Have the link look for work as soon as it is free."""
    link = core.links[index]
    if not link.waking:
        link.waking = 1
        schedule(core, max(core.now_ps, link.busy_until_ps), WAKE, index, 0)


def send_signal(core: Core, link: Link, size_bytes: int) -> int:
    """Send an ordered set back to the near end of `link`. Returns how long it takes.

    It slips in between the blocks of a frame, so it does not wait, but it delays the frames behind.
    """
    if size_bytes == 0:
        return link.latency_ps
    back = core.links[link.reverse]
    time_ps = serialisation_ps(back, size_bytes)
    back.wire_bytes += size_bytes
    if back.busy_until_ps >= core.now_ps:
        back.busy_until_ps += time_ps
    if back.from_gpu:
        core.wire_bytes += size_bytes
    return time_ps + link.latency_ps


def is_unlocked(core: Core, errors: Errors) -> bool:
    """Losses of lock have no memory, so those that came and went on an idle link need never be drawn."""
    if not errors.lock_period_ps:
        return False
    since_ps = core.now_ps - errors.relock_ps
    if errors.unlocked_ps <= since_ps:
        errors.unlocked_ps = since_ps + 1 + int(min(-math.log(uniform(core)) * errors.lock_period_ps, NEVER / 2))
    return errors.unlocked_ps <= core.now_ps


def _strikes(core: Core, index: int, frames: int, size_bytes: int) -> bool:
    errors = core.errors[index]
    if is_unlocked(core, errors):
        return True
    errors.budget -= frames * errors.per_frame + size_bytes * errors.per_byte
    if errors.budget >= 0:
        return False
    errors.budget = -math.log(uniform(core))
    return True


def loses_frame(core: Core, index: int, frames: int, size_bytes: int) -> bool:
    """Whether this packet is lost. A train is lost whole; trains are kept short enough for that to be rare."""
    link = core.links[index]
    if not link.lossy:
        return False
    errors = core.errors[index]
    forced = 0 < errors.forced_in <= frames
    errors.forced_in = max(0, errors.forced_in - frames)
    if forced or link.down or _strikes(core, index, frames, size_bytes):
        core.stats[index].lost_frames += 1
        return True
    return False


def loses_signal(core: Core, link: Link, size_bytes: int) -> bool:
    """Whether a signal sent back along `link` is lost."""
    back = core.links[link.reverse]
    return back.lossy != 0 and (back.down != 0 or _strikes(core, link.reverse, 1, size_bytes))


def propagate(core: Core, index: int, number: int, start_ps: int) -> None:
    """Carry the packet that was just put on the wire to where the far node can act on it."""
    link = core.links[index]
    packet = core.packets[number]
    last_bit_ps = link.busy_until_ps + link.latency_ps
    if packet.dst == link.far_gpu or packet.dst < 0:
        packet.tail_ps = last_bit_ps + (link.far_latency_ps if link.far_gpu < 0 else 0)
        schedule(core, packet.tail_ps, ARRIVE_ANSWER if packet.kind > TRIMMED else ARRIVE, index, number)
        return
    packet.tail_ps = last_bit_ps + link.far_latency_ps
    ready_ps = start_ps + link.latency_ps + link.far_latency_ps
    if not core.fabrics[link.fabric].cut_through:
        ready_ps += serialisation_ps(link, first_frame_bytes(packet))
    schedule(core, ready_ps, FORWARD if packet.kind == DATA else FORWARD_CONTROL, index, number)
