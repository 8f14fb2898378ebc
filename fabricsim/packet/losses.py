"""Data that is lost for good: whose it was, and freeing what it held so that the rest of the fabric can go on."""

from typing import NamedTuple

from fabricsim.packet.core import state
from fabricsim.packet.core.failover import evacuate
from fabricsim.packet.core.pieces import forget_pieces, message_number
from fabricsim.packet.core.pools import give_back, pop
from fabricsim.packet.core.transactions import abandon
from fabricsim.packet.memory import Memory


class Lost(NamedTuple):
    """Of one connection. An answer belongs to no message, so the GPUs at its ends stand for it."""

    messages: set[int]
    gpus: tuple[int, ...]


def _contents(core: state.Core, content: int, payload_bytes: int) -> list[tuple[int, int]]:
    """The messages in a packet, each with its bytes."""
    if content < state.PACKED:
        return [(message_number(content), payload_bytes)]
    found, number = [], content - state.PACKED
    while number:
        found.append((core.pieces[number].message, core.pieces[number].left_bytes))
        number = core.pieces[number].next
    return found


def _ends(core: state.Core, index: int) -> tuple[int, ...]:
    connection = core.connections[index]
    far_gpu = connection.dst if connection.dst >= 0 else core.links[connection.link].far_gpu
    return tuple(gpu for gpu in (connection.src, far_gpu) if gpu >= 0)


def _given_up(core: state.Core) -> Lost:
    connection, messages = core.connections[core.culprit], set[int]()
    for record in (connection.unacked.head, connection.resend):
        while record:
            messages.update(message for message, _ in _contents(core, core.sent[record].message, 0))
            record = core.sent[record].next
    return Lost(messages - {0}, _ends(core, core.culprit))


def find_lost(core: state.Core) -> list[Lost]:
    """Once the core has stopped with DATA_LOST or GAVE_UP."""
    found, number = [_given_up(core)] if core.status == state.GAVE_UP else [], core.lost.head
    while number:
        packet = core.packets[number]
        messages = {message for message, _ in _contents(core, packet.owner, 0)}
        found.append(Lost(messages - {0}, _ends(core, packet.connection)))
        number = packet.next
    return found


def write_off(memory: Memory) -> None:
    """Forget all that `find_lost` gives. Its messages must have been cancelled, or they would be sent again."""
    core = memory.core
    while core.status == state.GAVE_UP:
        memory.make_room()
        evacuate(core, core.culprit)
        if not core.needs_room:
            break
    while core.lost.head:
        if core.needs_room:
            memory.make_room()
        number = pop(core.packets, core.lost)
        packet = core.packets[number]
        for message, size_bytes in _contents(core, packet.owner, packet.payload_bytes):
            abandon(core, core.connections[packet.connection], message, size_bytes)
        forget_pieces(core, packet.owner)
        give_back(core.packet_pool, core.packets, number)
