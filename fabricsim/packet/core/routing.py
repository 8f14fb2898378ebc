"""Choosing among the ports that lie on a shortest path."""

from fabricsim.packet.core.chance import mix
from fabricsim.packet.core.state import ADAPTIVE, DATA, ECMP, Core, Fabric, Packet

ADAPTIVE_MARGIN_PACKETS = 4


def _backlog_ps(core: Core, index: int, channel: int) -> float:
    link = core.links[index]
    queued_bytes = core.vcs[(index << core.vc_shift) + channel].queued_bytes
    return queued_bytes * link.ps_per_byte + max(0, link.busy_until_ps - core.now_ps)


def route(core: Core, fabric: Fabric, index: int, packet: Packet) -> int:
    """The link by which `packet` leaves node `index`, or -1 if no path is left."""
    node = core.nodes[index]
    at = node.choices + core.routes[node.routes + packet.dst]
    count = core.choices[at]
    if count <= 1:
        return node.first_link + core.choices[at + 1] if count else -1
    if packet.kind != DATA or fabric.routing == ECMP:
        entropy = mix(packet.connection + core.seed) >> 1
        return node.first_link + core.choices[at + 1 + mix(entropy + mix(index)) % count]
    # Spraying deals the packets for one far switch to the ports in turn, which evens out both the
    # links up and the links down to that switch.
    dealer = fabric.first_dealer + (index - fabric.first_node) * fabric.last_hops
    dealer += core.last_hops[fabric.first_last_hop + packet.dst]
    core.dealt[dealer] += 1
    choice = core.dealt[dealer] + mix(dealer + core.seed)
    best = node.first_link + core.choices[at + 1 + choice % count]
    if fabric.routing == ADAPTIVE:
        # Leave the round-robin order, which also balances later links, only for a clearly shorter queue.
        wanted_ps = _backlog_ps(core, best, packet.channel)
        wanted_ps -= ADAPTIVE_MARGIN_PACKETS * fabric.largest_bytes * core.links[best].ps_per_byte
        for step in range(1, count):
            if wanted_ps <= 0:
                break
            link = node.first_link + core.choices[at + 1 + (choice + step) % count]
            backlog_ps = _backlog_ps(core, link, packet.channel)
            if backlog_ps < wanted_ps:
                best, wanted_ps = link, backlog_ps
    return best
