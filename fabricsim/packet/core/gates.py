"""Dependencies between messages. A gate counts its inputs, waits, and starts what follows it."""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.state import OPEN, START, Core, Message


def signal_gate(core: Core, index: int, time_ps: int) -> None:
    gate = core.gates[index]
    gate.ready_ps = max(gate.ready_ps, time_ps)
    gate.waiting -= 1
    if gate.waiting == 0:
        schedule(core, gate.ready_ps + gate.delay_ps, OPEN, index, 0)


def _endpoint_ps(core: Core, message: Message) -> int:
    """Stripes are staged while others are on the wire, so only one's copy adds to the latency."""
    fabric = core.fabrics[message.fabric]
    return fabric.endpoint_ps + int(min(message.size_bytes, fabric.stripe_bytes) * fabric.staging_ps_per_byte)


def open_gate(core: Core, index: int) -> None:
    gate = core.gates[index]
    for position in range(gate.first_follower, gate.first_follower + gate.followers):
        follower = core.followers[position]
        if follower < 0:
            signal_gate(core, ~follower, core.now_ps)
            continue
        message = core.messages[follower]
        message.start_ps = core.now_ps
        schedule(core, core.now_ps + (_endpoint_ps(core, message) if message.src >= 0 else 0), START, follower, 0)
    if gate.reported:
        # Finish this instant, so that gates which open together are reported together.
        core.opened[core.opened_count] = index
        core.opened_count += 1
        core.until_ps = core.now_ps


def deliver_bytes(core: Core, index: int, payload_bytes: int) -> None:
    message = core.messages[index]
    message.left_bytes -= payload_bytes
    if message.src >= 0:
        core.delivered_bytes += payload_bytes
    if message.left_bytes == 0:
        message.finish_ps = core.now_ps + (_endpoint_ps(core, message) if message.dst >= 0 else 0)
        if message.done_gate > 0:
            signal_gate(core, message.done_gate, message.finish_ps)
