"""The event loop: the one entry to the compiled core."""

from fabricsim.packet.core.acks import send_overdue_acks
from fabricsim.packet.core.connections import activate
from fabricsim.packet.core.drain import drain, on_drained
from fabricsim.packet.core.events import KIND_BITS, KIND_MASK, drop_heap_top, heap_time_ps, turn_wheel
from fabricsim.packet.core.failover import reroute
from fabricsim.packet.core.gates import open_gate
from fabricsim.packet.core.link import poke, serve
from fabricsim.packet.core.lookahead import look_ahead
from fabricsim.packet.core.outstanding import release
from fabricsim.packet.core.receiver import receive_data
from fabricsim.packet.core.retry import on_nack, on_replay_timer
from fabricsim.packet.core.state import (
    ACK_TIMER,
    ANSWER,
    ARRIVE,
    CREDIT,
    DATA,
    DRAIN,
    DRAINED,
    ENQUEUE,
    IDLE,
    NACK,
    NEVER,
    OPEN,
    PACE,
    PACED,
    PAUSE,
    PAUSED,
    REACHED,
    RELEASE,
    REPLAY_TIMER,
    RUNNING,
    SCAN,
    START,
    TIMER,
    TRIMMED,
    WAKE,
    Core,
)
from fabricsim.packet.core.striping import start_message
from fabricsim.packet.core.switch import enqueue, forward
from fabricsim.packet.core.transactions import post_answer
from fabricsim.packet.core.transport import on_answer, on_timeout, scan_timeouts, take_riders


def _arrive(core: Core, index: int, number: int) -> None:
    link = core.links[index]
    packet = core.packets[number]
    if packet.dst >= 0 and packet.dst != link.far_gpu:
        forward(core, index, number)
        return
    fabric = core.fabrics[link.fabric]
    if packet.kind > TRIMMED:
        on_answer(core, fabric, number)
        return
    if fabric.receive_ps:
        core.stats[link.reverse].receiving_ps += fabric.receive_ps
    if packet.riders:
        take_riders(core, fabric, packet)
    if packet.kind == DATA and (fabric.drain_ps_per_byte if link.far_gpu >= 0 else fabric.adder_ps_per_byte):
        drain(core, index, number)
    else:
        receive_data(core, index, number)


def _handle(core: Core, kind: int, target: int, value: int) -> None:
    if kind == ARRIVE:
        _arrive(core, target, value)
    elif kind == WAKE:
        core.links[target].waking = 0
        serve(core, target)
    elif kind == CREDIT:
        core.vcs[target].credit_bytes += value
        if core.vcs[target].blocked:
            poke(core, target >> core.vc_shift)
    elif kind == START:
        start_message(core, target)
    elif kind == OPEN:
        open_gate(core, target)
    elif kind == ENQUEUE:
        enqueue(core, target, value)
    elif kind == PAUSE:
        core.vcs[target].paused = value
        poke(core, target >> core.vc_shift)
    elif kind == PACE:
        if core.connections[target].state == PACED:
            core.connections[target].state = IDLE
            activate(core, target)
    elif kind == ANSWER:
        post_answer(core, target, value)
    elif kind == RELEASE:
        release(core, target, value)
    elif kind == DRAIN:
        on_drained(core, target, value)
    elif kind == NACK:
        on_nack(core, target, value)
    elif kind == REPLAY_TIMER:
        on_replay_timer(core, target)
    elif kind == TIMER and value == ACK_TIMER:
        send_overdue_acks(core, target)
    elif kind == TIMER:
        on_timeout(core, target)
    elif kind == SCAN:
        scan_timeouts(core, target)
    else:
        reroute(core, target, value)


def advance(core: Core) -> None:
    """Run events up to and including `core.until_ps`, or until `core.status` says why not."""
    core.status = RUNNING
    while core.status == RUNNING:
        if core.needs_room or core.event_budget <= 0:
            core.status = PAUSED
            return
        time_ps = heap_time_ps(core)
        if core.due_next == core.due_end:
            turn_wheel(core, min(time_ps, core.until_ps))
        from_wheel = core.due_next < core.due_end and core.due[core.due_next].time_ps <= time_ps
        if from_wheel:
            time_ps = core.due[core.due_next].time_ps
        if time_ps == NEVER and core.wheel_events == 0:
            core.status = DRAINED
            return
        if time_ps > core.until_ps:
            core.status = REACHED
            return
        if from_wheel:
            look_ahead(core)
            code, value = core.due[core.due_next].code, core.due[core.due_next].value
            core.due_next += 1
        else:
            code, value = core.heap[1].code, core.heap[1].value
            drop_heap_top(core)
        core.now_ps = time_ps
        core.event_budget -= 1
        _handle(core, code & KIND_MASK, code >> KIND_BITS, value)
