"""Asking the processor for the records of events that are nearly due. It changes no result.

A large fabric's state outgrows the cache, and an event follows a chain of records. Each stage
fetches one step of the chain, some events before the next stage reads it.
"""

from fabricsim.packet.core.events import KIND_BITS, KIND_MASK
from fabricsim.packet.core.pieces import message_number
from fabricsim.packet.core.records import prefetch
from fabricsim.packet.core.state import ARRIVE, CREDIT, NO_TRANSPORT, WAKE, Core, Event

STAGE_EVENTS = 4


def _first_stage(core: Core, event: Event) -> None:
    kind, target = event.code & KIND_MASK, event.code >> KIND_BITS
    prefetch(core.packets, event.value if kind == ARRIVE else 0)
    prefetch(core.links, target)
    prefetch(core.vcs, target if kind == CREDIT else target << core.vc_shift)


def _second_stage(core: Core, event: Event) -> None:
    kind, target = event.code & KIND_MASK, event.code >> KIND_BITS
    if kind == ARRIVE:
        packet = core.packets[event.value]
        link = core.links[target]
        prefetch(core.links, link.reverse)
        if packet.dst == link.far_gpu or packet.dst < 0:
            prefetch(core.connections, packet.connection)
            prefetch(core.sent, packet.owner)
            prefetch(core.nodes, link.far)
        else:
            node = core.nodes[link.far]
            out = node.first_link + core.choices[node.choices + core.routes[node.routes + packet.dst] + 1]
            prefetch(core.links, out)
            prefetch(core.vcs, out << core.vc_shift)
    elif kind == WAKE:
        vc = core.vcs[target << core.vc_shift]
        prefetch(core.packets, vc.packets.head)
        prefetch(core.connections, vc.connections.head)
        prefetch(core.links, core.links[target].reverse)


def _third_stage(core: Core, event: Event) -> None:
    if event.code & KIND_MASK == ARRIVE:
        link = core.links[event.code >> KIND_BITS]
        if link.far_gpu >= 0:
            owner = core.packets[event.value].owner
            reliable = core.fabrics[link.fabric].transport != NO_TRANSPORT
            prefetch(core.messages, message_number(core.sent[owner].message) if reliable else owner)
    elif event.code & KIND_MASK == WAKE:
        vc = core.vcs[(event.code >> KIND_BITS) << core.vc_shift]
        came_by = core.packets[vc.packets.head].vc
        prefetch(core.vcs, came_by)
        prefetch(core.links, came_by >> core.vc_shift)
        prefetch(core.pieces, core.connections[vc.connections.head].pieces.head)


def look_ahead(core: Core) -> None:
    next_event, end = core.due_next, core.due_end
    if next_event == 0:
        for index in range(min(end, 3 * STAGE_EVENTS)):
            _first_stage(core, core.due[index])
        for index in range(min(end, 2 * STAGE_EVENTS)):
            _second_stage(core, core.due[index])
    if next_event + 3 * STAGE_EVENTS < end:
        _first_stage(core, core.due[next_event + 3 * STAGE_EVENTS])
    if next_event + 2 * STAGE_EVENTS < end:
        _second_stage(core, core.due[next_event + 2 * STAGE_EVENTS])
    if next_event + STAGE_EVENTS < end:
        _third_stage(core, core.due[next_event + STAGE_EVENTS])
