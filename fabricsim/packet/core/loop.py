"""The event loop: the one entry to the compiled core."""

from fabricsim.packet.core.acks import send_overdue_acks
from fabricsim.packet.core.connections import activate
from fabricsim.packet.core.drain import drain, on_drained
from fabricsim.packet.core.events import (
    drop_heap_top,
    due_time_ps,
    heap_time_ps,
    kind_of,
    target_of,
    turn_wheel,
    value_of,
)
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
    ARRIVE_ANSWER,
    CREDIT,
    DATA,
    DRAIN,
    DRAINED,
    ENQUEUE,
    FORWARD,
    FORWARD_CONTROL,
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
    WAKE,
    Core,
)
from fabricsim.packet.core.striping import start_message
from fabricsim.packet.core.switch import enqueue, forward, forward_control
from fabricsim.packet.core.transactions import post_answer
from fabricsim.packet.core.transport import on_answer, on_timeout, scan_timeouts, take_riders


def _arrive(core: Core, index: int, number: int) -> None:
    link = core.links[index]
    packet = core.packets[number]
    fabric = core.fabrics[link.fabric]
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
    elif kind == ARRIVE_ANSWER:
        on_answer(core, core.fabrics[core.links[target].fabric], value)
    elif kind == FORWARD:
        forward(core, target, value)
    elif kind == FORWARD_CONTROL:
        forward_control(core, target, value)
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
        heap_ps = heap_time_ps(core)
        if core.due_next == core.fetched_end:
            if core.due_next == core.due_end:
                turn_wheel(core, min(heap_ps, core.until_ps))
            look_ahead(core)
        due_ps = due_time_ps(core)
        time_ps = min(due_ps, heap_ps)
        if time_ps > core.until_ps or time_ps == NEVER:
            core.status = DRAINED if time_ps == NEVER and core.filled_buckets == 0 else REACHED
            return
        if due_ps <= heap_ps:
            event = core.due[core.due_next]
            kind, target, value = kind_of(event), target_of(event), value_of(event)
            core.due_next += 1
        else:
            kind, target, value = core.heap[1].kind, core.heap[1].target, core.heap[1].value
            drop_heap_top(core)
        core.now_ps = time_ps
        core.event_budget -= 1
        _handle(core, kind, target, value)
