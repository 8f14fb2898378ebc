"""A message is dealt out, in whole stripes, to every link by which its sender can reach its receiver.

A message that is pulled is dealt out as requests, from its receiver.
"""

from fabricsim.packet.core.connections import connection_for, leg_connection, post
from fabricsim.packet.core.framing import ceil_div
from fabricsim.packet.core.issuing import GOLDEN, plan_issue
from fabricsim.packet.core.pieces import new_piece
from fabricsim.packet.core.pools import push
from fabricsim.packet.core.state import CANCELLED, LOAD, STORE, Core, Fabric, Striper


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
        if not core.avoided[twin]:
            core.first_hops[count] = twin
            count += 1
    return core.first_hops[index % count] if count else -1


def _new_piece(core: Core, index: int, size_bytes: int) -> int:
    core.messages[index].unsent_pieces += 1
    return new_piece(core, index, size_bytes)


def _post(core: Core, fabric: Fabric, index: int, link: int, size_bytes: int) -> None:
    message = core.messages[index]
    number = _new_piece(core, index, size_bytes)
    if fabric.format.first_packet_bytes and not message.pulled:
        core.pieces[number].message = ~index
    if message.link >= 0:
        # Legs that stand in get a connection of their own, so as not to wait behind all of the plane's own share.
        connection = leg_connection(core, link, message.src, message.traffic_class, STORE, link != message.link)
    elif message.pulled:
        connection = connection_for(
            core, fabric, link, message.dst, message.src, message.traffic_class, LOAD, message.job
        )
    else:
        connection = connection_for(
            core, fabric, link, message.src, message.dst, message.traffic_class, STORE, message.job
        )
    if message.issue_ps:
        plan_issue(core, fabric, message, number, link)
    post(core, fabric, connection, number)


def _deal_by_rate(core: Core, fabric: Fabric, striper: Striper, index: int, size_bytes: int, links: int) -> None:
    """Each message rounds its shares from another offset, so that small ones follow the rates too."""
    stripes = max(1, ceil_div(size_bytes, fabric.stripe_bytes))
    total_Bps = 0.0
    for turn in range(links):
        total_Bps += core.link_rates_Bps[core.first_hops[turn]]
    striper.position = (striper.position + 1) & 0xFFFFF
    edge, dealt = striper.position * GOLDEN % 1, 0
    for turn in range(links):
        link = core.first_hops[turn]
        edge += stripes * core.link_rates_Bps[link] / total_Bps
        end = stripes if turn == links - 1 else min(stripes, int(edge))
        if end > dealt:
            _post(core, fabric, index, link, min(end * fabric.stripe_bytes, size_bytes) - dealt * fabric.stripe_bytes)
            dealt = end


def park(core: Core, index: int, size_bytes: int) -> None:
    """Set these bytes of a message aside until routes next change."""
    push(core.pieces, core.parked, _new_piece(core, index, size_bytes))


def stripe(core: Core, index: int, size_bytes: int) -> None:
    """Queue `size_bytes` of a message. With no way to its receiver they wait in `core.parked`."""
    message = core.messages[index]
    if message.done_gate == CANCELLED:
        return
    fabric = core.fabrics[message.fabric]
    if message.link >= 0:
        link = _stand_in(core, fabric, index, message.link) if core.avoided[message.link] else message.link
        if link < 0:
            park(core, index, size_bytes)
        else:
            _post(core, fabric, index, link, size_bytes)
        return
    src, dst = (message.dst, message.src) if message.pulled else (message.src, message.dst)
    links = find_first_hops(core, fabric, src, dst)
    if links == 0:
        park(core, index, size_bytes)
        return
    striper = core.stripers[message.fabric * core.gpus + src]
    if fabric.unequal_links:
        _deal_by_rate(core, fabric, striper, index, size_bytes, links)
        return
    stripes = max(1, ceil_div(size_bytes, fabric.stripe_bytes))
    # A busy sender continues its round robin, which evens out its own links. An idle one
    # starts by the distance to the receiver, which evens out the receiver's links in an incast.
    last = core.links[striper.last_link]
    if striper.position == 0 or not (last.waking or last.busy_until_ps > core.now_ps):
        striper.position = (dst - src) % core.gpus * stripes % links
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
