"""A message is dealt out, in whole stripes, to every link by which its sender can reach its receiver."""

from fabricsim.packet.core.framing import ceil_div
from fabricsim.packet.core.pools import extend, push, take
from fabricsim.packet.core.records import Table
from fabricsim.packet.core.sender import activate
from fabricsim.packet.core.state import Core, Fabric, Message


def find_first_hops(core: Core, fabric: Fabric, src: int, dst: int) -> int:
    """List the usable links in `core.first_hops` and return their count."""
    count = 0
    for plane in range(fabric.planes):
        node = core.nodes[fabric.first_node + plane * fabric.plane_nodes + src]
        at = node.choices + core.routes[node.routes + dst]
        for choice in range(core.choices[at]):
            core.first_hops[count] = node.first_link + core.choices[at + 1 + choice]
            count += 1
    return count


def _stand_in(core: Core, fabric: Fabric, index: int, link: int) -> int:
    """For a tree's leg on a dead link: the same link of another plane, each in turn by message. -1 if none is up."""
    count = 0
    for plane in range(fabric.planes):
        twin = fabric.first_link + plane * fabric.plane_links + (link - fabric.first_link) % fabric.plane_links
        if not core.links[twin].avoided:
            core.first_hops[count] = twin
            count += 1
    return core.first_hops[index % count] if count else -1


def _connection_in(core: Core, slots: Table[int], slot: int, message: Message, link: int) -> int:
    if slots[slot] == 0:
        slots[slot] = extend(core, core.connection_pool, 1)
        connection = core.connections[slots[slot]]
        connection.link = link
        connection.src = message.src
        connection.dst = message.dst if message.link < 0 else -1
        connection.channel = message.traffic_class * core.fabrics[message.fabric].layers
    return slots[slot]


def _connection(core: Core, fabric: Fabric, message: Message, link: int) -> int:
    """The connection for `message` over its sender's `link`, made on first use."""
    if message.link >= 0:
        # Legs that stand in get a connection of their own, so as not to wait behind all of the plane's own share.
        slot = 2 * ((link << core.vc_shift) + message.traffic_class) + (link != message.link)
        return _connection_in(core, core.link_slots, slot, message, link)
    pair = message.src * core.gpus + message.dst
    if core.pairs[pair] == 0:
        core.pairs[pair] = extend(core, core.slot_pool, fabric.classes * fabric.planes * fabric.gpu_ports)
    plane = (link - fabric.first_link) // fabric.plane_links
    port = link - core.nodes[core.links[link].near].first_link
    slot = core.pairs[pair] + (message.traffic_class * fabric.planes + plane) * fabric.gpu_ports + port
    return _connection_in(core, core.slots, slot, message, link)


def _new_piece(core: Core, index: int, size_bytes: int) -> int:
    number = take(core, core.piece_pool, core.pieces)
    core.pieces[number].message = index
    core.pieces[number].left_bytes = size_bytes
    core.messages[index].unsent_pieces += 1
    return number


def _post(core: Core, fabric: Fabric, index: int, link: int, size_bytes: int) -> None:
    number = _new_piece(core, index, size_bytes)
    if fabric.format.first_packet_bytes:
        core.pieces[number].message = ~index
    connection = _connection(core, fabric, core.messages[index], link)
    push(core.pieces, core.connections[connection].pieces, number)
    activate(core, connection)


def park(core: Core, index: int, size_bytes: int) -> None:
    """Set these bytes of a message aside until routes next change."""
    push(core.pieces, core.parked, _new_piece(core, index, size_bytes))


def stripe(core: Core, index: int, size_bytes: int) -> None:
    """Queue `size_bytes` of a message. With no way to its receiver they wait in `core.parked`."""
    message = core.messages[index]
    fabric = core.fabrics[message.fabric]
    if message.link >= 0:
        link = _stand_in(core, fabric, index, message.link) if core.links[message.link].avoided else message.link
        if link < 0:
            park(core, index, size_bytes)
        else:
            _post(core, fabric, index, link, size_bytes)
        return
    links = find_first_hops(core, fabric, message.src, message.dst)
    if links == 0:
        park(core, index, size_bytes)
        return
    stripes = max(1, ceil_div(size_bytes, fabric.stripe_bytes))
    # A busy sender continues its round robin, which evens out its own links. An idle one
    # starts by the distance to the receiver, which evens out the receiver's links in an incast.
    striper = core.stripers[message.fabric * core.gpus + message.src]
    last = core.links[striper.last_link]
    if striper.position == 0 or not (last.waking or last.busy_until_ps > core.now_ps):
        striper.position = (message.dst - message.src) % core.gpus * stripes % links
    for turn in range(min(stripes, links)):
        piece_bytes = (stripes // links + (turn < stripes % links)) * fabric.stripe_bytes
        if turn == (stripes - 1) % links:
            piece_bytes -= stripes * fabric.stripe_bytes - size_bytes
        striper.last_link = core.first_hops[(striper.position + turn) % links]
        _post(core, fabric, index, striper.last_link, piece_bytes)
    striper.position = (striper.position + stripes) % links + links


def start_message(core: Core, index: int) -> None:
    message = core.messages[index]
    if message.src >= 0:
        core.payload_bytes += message.size_bytes
    stripe(core, index, message.size_bytes)
