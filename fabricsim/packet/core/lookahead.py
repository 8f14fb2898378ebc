"""Asking the processor for the records of the next due events. It changes no result.

A large fabric's state outgrows the cache, and an event follows a chain of records. Each loop here fetches one step of
that chain for a whole batch, so that the waits for memory overlap. The batch is first divided by kind, since a
branch on the kind in each loop would cost as much as the waits.
"""

from fabricsim.packet.core.connections import pair_of
from fabricsim.packet.core.events import kind_of, target_of, value_of
from fabricsim.packet.core.pieces import message_number
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.state import ARRIVE, ARRIVE_ANSWER, FORWARD_CONTROL, PACE, STORE, TIMER, WAKE, Core

BATCH_EVENTS = 64
# Fewer packets or connections than this stay in the cache.
CACHED_RECORDS = 2048
# `Core.upcoming` has a list for each of five kinds.
UPCOMING_ROWS = 5 * BATCH_EVENTS
_AT_SWITCH, _AT_END, _WAKING, _TIMED, _PACED = range(0, UPCOMING_ROWS, BATCH_EVENTS)


def _fetch_ways_out(core: Core, end: int) -> None:
    for place in range(_AT_SWITCH, end):
        event = core.upcoming[place]
        node, packet = core.nodes[core.links[target_of(event)].far], core.packets[value_of(event)]
        out = node.first_link + core.choices[node.choices + core.routes[node.routes + packet.dst] + 1]
        prefetch(core.links, out)
        prefetch(core.vcs, out << core.vc_shift)
        prefetch(core.vcs, packet.vc)


def _fetch_receivers(core: Core, end: int) -> None:
    for place in range(_AT_END, end):
        event = core.upcoming[place]
        packet = core.packets[value_of(event)]
        prefetch(core.links, core.links[target_of(event)].reverse)
        prefetch(core.connections, packet.connection)
        prefetch(core.flows, packet.connection * core.flow_rows)
        if core.sent_pool.used > 1:
            prefetch(core.sent, packet.owner)
        else:
            prefetch(core.messages, message_number(packet.owner))


def _fetch_unacked(core: Core, end: int) -> None:
    for place in range(_AT_END, end):
        event = core.upcoming[place]
        packet = core.packets[value_of(event)]
        prefetch(core.sent, core.connections[packet.connection].unacked.head)
        if packet.owner < core.sent_pool.used and packet.owner > 0:
            prefetch(core.messages, message_number(core.sent[packet.owner].message))


def _fetch_heads(core: Core, end: int) -> None:
    for place in range(_WAKING, end):
        index = target_of(core.upcoming[place])
        vc = core.vcs[index << core.vc_shift]
        prefetch(core.packets, vc.packets.head)
        prefetch(core.connections, vc.connections.head)
        prefetch(core.connections, vc.connections.tail)
        prefetch(core.flows, vc.connections.head * core.flow_rows)
        prefetch(core.grants, vc.connections.head * core.limited)
        prefetch(core.held, vc.connections.head * core.holds_acks)


def _fetch_behind_heads(core: Core, end: int) -> None:
    for place in range(_WAKING, end):
        vc = core.vcs[target_of(core.upcoming[place]) << core.vc_shift]
        connection = core.connections[vc.connections.head]
        prefetch(core.vcs, core.packets[vc.packets.head].vc)
        prefetch(core.pieces, connection.pieces.head)
        prefetch(core.sent, connection.unacked.tail)
        prefetch(core.connections, connection.next)


def _fetch_next_messages(core: Core, end: int) -> None:
    for place in range(_WAKING, end):
        vc = core.vcs[target_of(core.upcoming[place]) << core.vc_shift]
        piece = core.connections[vc.connections.head].pieces.head
        prefetch(core.messages, message_number(core.pieces[piece].message))
        prefetch(core.issues, piece * core.timed)


def _fetch_paced(core: Core, end: int) -> None:
    """A connection whose time has come tends to find its link idle, and to send at once."""
    for place in range(_PACED, end):
        index = target_of(core.upcoming[place])
        connection = core.connections[index]
        prefetch(core.links, connection.link)
        prefetch(core.vcs, (connection.link << core.vc_shift) + connection.channel)
        prefetch(core.pieces, connection.pieces.head)
        prefetch(core.issues, connection.pieces.head * core.timed)
        prefetch(core.held, index * core.holds_acks)


def _pair_back(core: Core, event: int) -> int:
    connection = core.connections[core.packets[value_of(event)].connection]
    return max(0, pair_of(core, core.links[target_of(event)].fabric, connection.dst, connection.src, STORE, 0))


def _fetch_held_acks(core: Core, at_end: int, timed: int) -> None:
    """A packet's ACK waits at the connection that goes the other way, until a timer sends it."""
    for place in range(_AT_END, at_end):
        prefetch(core.pairs, _pair_back(core, core.upcoming[place]))
    for place in range(_TIMED, timed):
        prefetch(core.held, target_of(core.upcoming[place]))
        prefetch(core.connections, target_of(core.upcoming[place]))
    for place in range(_AT_END, at_end):
        found = core.pairs[_pair_back(core, core.upcoming[place])]
        if core.pair_slots == 1:
            prefetch(core.held, found)
        else:
            prefetch(core.slots, found)
    for place in range(_TIMED, timed):
        prefetch(core.packets, core.held[target_of(core.upcoming[place])].acks.head)
    for place in range(_TIMED, timed):
        prefetch(core.connections, core.packets[core.held[target_of(core.upcoming[place])].acks.head].connection)


def look_ahead(core: Core) -> None:
    if core.packet_pool.used < CACHED_RECORDS:
        core.fetched_end = core.due_end
        return
    core.fetched_end = min(core.due_end, core.due_next + BATCH_EVENTS)
    at_switch, at_end, waking, timed, paced = _AT_SWITCH, _AT_END, _WAKING, _TIMED, _PACED
    for index in range(core.due_next, core.fetched_end):
        event = core.due[index]
        kind, target = kind_of(event), target_of(event)
        prefetch(core.links, target)
        prefetch(core.packets, value_of(event) if kind <= FORWARD_CONTROL else 0)
        prefetch(core.vcs, target << core.vc_shift)
        # Each list takes the event, and only its own keeps it.
        core.upcoming[at_switch] = core.upcoming[at_end] = core.upcoming[waking] = event
        core.upcoming[timed] = core.upcoming[paced] = event
        at_switch += ARRIVE_ANSWER < kind <= FORWARD_CONTROL
        at_end += ARRIVE <= kind <= ARRIVE_ANSWER
        waking += kind == WAKE
        timed += kind == TIMER
        paced += kind == PACE
    for place in range(_PACED, paced):
        prefetch(core.connections, target_of(core.upcoming[place]))
    _fetch_heads(core, waking)
    _fetch_receivers(core, at_end)
    _fetch_ways_out(core, at_switch)
    _fetch_behind_heads(core, waking)
    if core.sent_pool.used > 1:
        _fetch_unacked(core, at_end)
    if core.connection_pool.used > CACHED_RECORDS:
        _fetch_next_messages(core, waking)
        _fetch_paced(core, paced)
        if core.holds_acks:
            _fetch_held_acks(core, at_end, timed)
