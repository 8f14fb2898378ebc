"""Link-level retry: go-back-N over one link, from a bounded replay buffer.

The receiver answers a damaged frame or a gap with one NACK, then drops frames until the one it
expects. The replay timer covers a lost NACK, a lost last ACK and a damaged replay. Replays spend
no credits and ignore a pause. An ACK is no event: it stamps the frames with the time it arrives.
"""

from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.loss import discard
from fabricsim.packet.core.pools import give_back, pop, push, take
from fabricsim.packet.core.state import (
    LINK_FAILED,
    NACK,
    NEVER,
    NO_RETRY,
    NO_TRANSPORT,
    REPLAY_TIMER,
    Core,
    Fabric,
    Link,
    Retry,
)
from fabricsim.packet.core.wire import is_unlocked, loses_frame, loses_signal, occupy, propagate, send_signal, wake


def _forget_oldest(core: Core, retry: Retry, time_ps: int) -> None:
    entry = pop(core.frames, retry.frames)
    frame = core.frames[entry]
    if retry.cursor == entry:
        retry.cursor = frame.next
    if retry.unanswered == entry:
        retry.unanswered = frame.next
    retry.held_bytes -= frame.wire_bytes
    retry.progress_ps = max(retry.progress_ps, time_ps)
    retry.replays = 0
    give_back(core.frame_pool, core.frames, entry)


def take_acks(core: Core, retry: Retry) -> None:
    while retry.frames.head and core.frames[retry.frames.head].acked_ps <= core.now_ps:
        _forget_oldest(core, retry, core.frames[retry.frames.head].acked_ps)


def can_send(core: Core, index: int) -> bool:
    """Whether a new frame may go: no replay is under way and the buffer has room for the largest."""
    retry = core.retries[index]
    fabric = core.fabrics[core.links[index].fabric]
    take_acks(core, retry)
    return retry.cursor == 0 and retry.held_bytes + fabric.largest_bytes <= fabric.replay_bytes


def next_ack_ps(core: Core, retry: Retry) -> int:
    return core.frames[retry.frames.head].acked_ps


def send_kept(core: Core, index: int, number: int) -> None:
    """Send a packet for the first time, keeping it for replay."""
    retry = core.retries[index]
    packet = core.packets[number]
    entry = take(core, core.frame_pool, core.frames)
    frame = core.frames[entry]
    frame.seq = retry.next_seq
    frame.packet = number
    frame.wire_bytes = packet.wire_bytes
    frame.frames = packet.frames
    frame.acked_ps = NEVER
    retry.next_seq += 1
    retry.held_bytes += packet.wire_bytes
    if retry.frames.head == 0:
        retry.progress_ps = core.now_ps
    if retry.unanswered == 0:
        retry.unanswered = entry
    push(core.frames, retry.frames, entry)
    _send_frame(core, index, entry)


def replay_next(core: Core, index: int) -> None:
    retry = core.retries[index]
    entry = retry.cursor
    frame = core.frames[entry]
    retry.cursor = frame.next
    core.stats[index].retries += frame.frames
    if core.links[index].from_gpu:
        core.wire_bytes += frame.wire_bytes
    _send_frame(core, index, entry)


def _send_frame(core: Core, index: int, entry: int) -> None:
    """Send a frame, and play out what the receiver does when it gets there."""
    link = core.links[index]
    retry = core.retries[index]
    fabric = core.fabrics[link.fabric]
    frame = core.frames[entry]
    start_ps = occupy(core, link, frame.wire_bytes)
    checked_ps = link.busy_until_ps + link.latency_ps
    if loses_frame(core, index, frame.frames, frame.wire_bytes) or frame.seq > retry.expected_seq:
        if not retry.nack_sent and not link.down:
            retry.nack_sent = 1
            arrival_ps = checked_ps + send_signal(core, link, fabric.signal_bytes)
            if not loses_signal(core, link, fabric.signal_bytes):
                schedule(core, arrival_ps, NACK, index, retry.expected_seq)
        _arm_timer(core, index)
        return
    if frame.seq == retry.expected_seq:
        retry.expected_seq += 1
        retry.nack_sent = 0
        propagate(core, index, frame.packet, start_ps)
        frame.packet = 0
    arrival_ps = checked_ps + send_ack(core, fabric, link, frame.wire_bytes)
    if loses_signal(core, link, fabric.signal_bytes):
        _arm_timer(core, index)
        return
    while retry.unanswered and core.frames[retry.unanswered].seq < retry.expected_seq:
        core.frames[retry.unanswered].acked_ps = arrival_ps
        retry.unanswered = core.frames[retry.unanswered].next


def send_ack(core: Core, fabric: Fabric, link: Link, wire_bytes: int) -> int:
    """Returns how long the ACK takes. ACKs are cumulative, so small frames share the wire time of one."""
    link.unacked_bytes += wire_bytes
    if link.unacked_bytes < fabric.link_ack_spacing_bytes:
        return link.latency_ps
    link.unacked_bytes = 0
    return send_signal(core, link, fabric.signal_bytes)


def _arm_timer(core: Core, index: int) -> None:
    """The timer is an event only once something is lost; until then an ACK always beats it."""
    retry = core.retries[index]
    if not retry.timer_armed:
        retry.timer_armed = 1
        deadline_ps = retry.progress_ps + core.fabrics[core.links[index].fabric].replay_timer_ps
        schedule(core, max(core.now_ps, deadline_ps), REPLAY_TIMER, index, 0)


def _start_replay(core: Core, index: int) -> None:
    retry = core.retries[index]
    retry.cursor = retry.frames.head
    retry.progress_ps = core.now_ps
    link = core.links[index]
    fabric = core.fabrics[link.fabric]
    # With no transport to resend what it holds, it waits for a lock that is on its way back.
    unlocked = is_unlocked(core, core.errors[index]) or is_unlocked(core, core.errors[link.reverse])
    if not ((fabric.replays_while_down and link.down) or (unlocked and fabric.transport == NO_TRANSPORT)):
        retry.replays += 1
    if retry.replays > fabric.max_replays:
        core.status = LINK_FAILED
        core.culprit = index
    wake(core, index)


def on_nack(core: Core, index: int, expected_seq: int) -> None:
    retry = core.retries[index]
    while retry.frames.head and core.frames[retry.frames.head].seq < expected_seq:
        _forget_oldest(core, retry, core.now_ps)
    if retry.frames.head:
        _start_replay(core, index)


def on_replay_timer(core: Core, index: int) -> None:
    retry = core.retries[index]
    retry.timer_armed = 0
    take_acks(core, retry)
    if retry.unanswered:
        if core.now_ps >= retry.progress_ps + core.fabrics[core.links[index].fabric].replay_timer_ps:
            _start_replay(core, index)
        _arm_timer(core, index)
    wake(core, index)


def flush(core: Core, index: int) -> None:
    """Give up on a link that is down: drop what it holds, and keep nothing until it is back."""
    retry = core.retries[index]
    core.links[index].retry = NO_RETRY
    while retry.frames.head:
        number = core.frames[retry.frames.head].packet
        if number:
            discard(core, index, number, core.now_ps)
        _forget_oldest(core, retry, core.now_ps)
    while retry.control.head:
        discard(core, index, pop(core.packets, retry.control), core.now_ps)
    retry.expected_seq = retry.next_seq
    retry.nack_sent = 0
    wake(core, index)
