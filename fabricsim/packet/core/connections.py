"""Finding a connection, giving it work, and putting it in line on its link."""

from fabricsim.packet.core.congestion import flow_of
from fabricsim.packet.core.pools import extend, push
from fabricsim.packet.core.records import Table
from fabricsim.packet.core.state import IDLE, LOAD, PACED, READY, ROLES, STORE, Connection, Core, Fabric
from fabricsim.packet.core.wire import wake

# After this many rewinds with no progress, one packet goes at a time. Otherwise the burst that
# follows each rewind can overflow the same buffer at the same packet for ever.
ONE_AT_A_TIME_RETRIES = 4
# A link's legs of trees in one class: its own, those that stand in for another plane's, and their responses.
LEG_SLOTS = 3


def _made(core: Core, slots: Table[int], slot: int, link: int, src: int, dst: int, group: int, role: int) -> int:
    """The connection in this slot, made on first use. `group` is its traffic class."""
    if slots[slot] == 0:
        fabric = core.fabrics[core.links[link].fabric]
        slots[slot] = extend(core, core.connection_pool, 1)
        connection = core.connections[slots[slot]]
        connection.link = link
        connection.src = src
        connection.dst = dst
        connection.role = role
        first_class = fabric.classes - fabric.traffic_classes if role > LOAD else 0
        connection.channel = (first_class + group) * fabric.layers
    return slots[slot]


def pair_of(core: Core, network: int, src: int, dst: int, role: int, job: int) -> int:
    return (((job * core.networks + network) * ROLES + role) * core.gpus + src) * core.gpus + dst


def connection_for(
    core: Core, fabric: Fabric, link: int, src: int, dst: int, traffic_class: int, role: int, job: int
) -> int:
    slots, slot = core.pairs, pair_of(core, core.links[link].fabric, src, dst, role, job)
    if core.pair_slots > 1:
        if core.pairs[slot] == 0:
            core.pairs[slot] = extend(core, core.slot_pool, fabric.traffic_classes * fabric.planes * fabric.gpu_ports)
        plane = (link - fabric.first_link) // fabric.plane_links
        port = link - core.nodes[core.links[link].near].first_link
        slots, slot = core.slots, core.pairs[slot] + (traffic_class * fabric.planes + plane) * fabric.gpu_ports + port
    index = _made(core, slots, slot, link, src, dst, traffic_class, role)
    if job:
        core.jobs[index] = job
    return index


def job_of(core: Core, index: int) -> int:
    return core.jobs[index] if core.has_jobs else 0


def leg_connection(core: Core, link: int, src: int, traffic_class: int, role: int, stands_in: bool) -> int:
    """One that ends at the far end of its link."""
    slot = LEG_SLOTS * ((link << core.vc_shift) + traffic_class) + (int(stands_in) if role == STORE else 2)
    return _made(core, core.link_slots, slot, link, src, -1, traffic_class, role)


def way_back(core: Core, fabric: Fabric, came_by: int, index: int, role: int) -> int:
    """The connection in `role` from the port at which this one's packet has just arrived, to its sender."""
    link, connection = core.links[came_by], core.connections[index]
    traffic_class = connection.channel // fabric.layers % fabric.traffic_classes
    if connection.dst < 0:
        return leg_connection(core, link.reverse, link.far_gpu, traffic_class, role, False)
    return connection_for(
        core, fabric, link.reverse, connection.dst, connection.src, traffic_class, role, job_of(core, index)
    )


def has_path(core: Core, connection: Connection) -> bool:
    if connection.dst < 0:
        return not core.avoided[connection.link]
    node = core.nodes[core.links[connection.link].near]
    at = node.choices + core.routes[node.routes + connection.dst]
    found = False
    for choice in range(core.choices[at]):
        found |= node.first_link + core.choices[at + 1 + choice] == connection.link
    return found


def window_is_open(core: Core, fabric: Fabric, index: int) -> bool:
    connection = core.connections[index]
    in_flight_bytes = connection.in_flight_bytes
    # Probes count as retries too, but those that wait in a long queue have lost nothing.
    if connection.retries >= ONE_AT_A_TIME_RETRIES and (connection.resend or not fabric.probes):
        return in_flight_bytes == 0
    counts = fabric.window_packets and connection.unacked.head and connection.resend == 0
    if counts and connection.next_seq - core.sent[connection.unacked.head].seq >= fabric.window_packets:
        return False
    if fabric.controlled and in_flight_bytes and 0 < flow_of(core, index).window_bytes <= in_flight_bytes:
        return False
    return in_flight_bytes < fabric.window_bytes


def has_work(core: Core, fabric: Fabric, index: int) -> bool:
    connection = core.connections[index]
    if connection.pieces.head == 0 and connection.resend == 0:
        return False
    # A window that shrank must still let out the packet that asks for the ACK.
    return connection.since_ack > 0 or window_is_open(core, fabric, index)


def activate(core: Core, index: int) -> None:
    """Put an idle connection that can send in line on its link."""
    connection = core.connections[index]
    if connection.state == IDLE and has_work(core, core.fabrics[core.links[connection.link].fabric], index):
        connection.state = READY
        vc = core.vcs[(connection.link << core.vc_shift) + connection.channel]
        push(core.connections, vc.connections, index)
        wake(core, connection.link)


def post(core: Core, fabric: Fabric, index: int, piece: int) -> None:
    connection = core.connections[index]
    push(core.pieces, connection.pieces, piece)
    if fabric.pack_wait_ps and connection.state == PACED:
        # This may fill the frame that it waits for.
        connection.state = IDLE
    activate(core, index)
