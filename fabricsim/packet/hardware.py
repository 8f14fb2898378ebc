"""A system made ready to simulate: wired, routed and sized once, for any number of runs."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from fabricsim.packet.core import hooks, state
from fabricsim.packet.core.connections import LEG_SLOTS
from fabricsim.packet.link_errors import ErrorRates
from fabricsim.packet.memory import Memory
from fabricsim.packet.sizing.network import classes_of, size_network
from fabricsim.packet.steering import steered_faults
from fabricsim.spec.failures import DETECTION_PS
from fabricsim.spec.scenario import System
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S, ceil_div
from fabricsim.topology.plane import Ints, Mask
from fabricsim.topology.routes import Routes, find_routes
from fabricsim.topology.wiring import Network, Wiring

# More than one link carries in any packet run. A link whose first error lies beyond is never checked.
MOST_LINK_FRAMES = 1e11
MOST_LINK_BYTES = 1e13
# Lock that is lost less often than this is never lost in a run.
LEAST_LOCK_LOSSES_PER_S = 1e-12
_LINK_TABLES: tuple[str, ...] = ("links", "link_shares", "stats", "errors", "retries", "link_rates_Bps", "waiting")
_LINK_TABLES += ("avoided", "link_frames")


class Hardware:
    def __init__(self, system: System) -> None:
        self.system = system
        self.topology = system.topology
        self.wiring = Wiring(system)
        self._detours: dict[tuple[str, bytes], Routes] = {}
        self._route_rows: dict[Routes, tuple[NDArray[np.int32], Ints]] = {}
        self.sizings = [size_network(system, network, self._layers(network, [])) for network in self.wiring.networks]
        # Each fault with the links that it strikes.
        self.faults = list(zip(map(self.as_noticed, self.topology.faults), self.wiring.fault_links, strict=True))
        # The places in that list of the slow and dirty links that routes leave.
        self.steered = steered_faults(self.wiring, self.faults)
        if avoided := [each for n, each in enumerate(self.faults) if each[0].kind == "down" or n in self.steered]:
            self.sizings = [size_network(system, each, self._layers(each, avoided)) for each in self.wiring.networks]
        self.warnings = [warning for sizing in self.sizings for warning in sizing.warnings]
        vcs = max(sizing.fabric.classes * sizing.fabric.layers for sizing in self.sizings)
        self.vc_shift = (vcs - 1).bit_length()

    @property
    def calls_python(self) -> bool:
        """Whether a congestion control is the user's own."""
        return any(sizing.control and not sizing.control.is_built_in for sizing in self.sizings)

    def routes_without(self, network: Network, dead: Mask) -> list[Routes]:
        """Each plane's routes, given which of all the system's links are dead."""
        found = []
        for plane_dead in dead[network.links].reshape(network.planes, network.plane.links):
            key = (network.name, plane_dead.tobytes())
            if key not in self._detours:
                self._detours[key] = find_routes(network.plane, ~plane_dead) if plane_dead.any() else network.routes
            found.append(self._detours[key])
        return found

    def as_noticed(self, fault: Fault) -> Fault:
        """Link retry that gives up tells the routes, however slow their own detection is."""
        if fault.kind != "down":
            return fault
        sizing = self.sizings[list(self.topology.fabrics).index(fault.network)]
        return fault.model_copy(update={"detection_ps": min(fault.detection_ps, sizing.give_up_ps + DETECTION_PS)})

    def _layers(self, network: Network, faults: list[tuple[Fault, Ints]]) -> int:
        """Virtual channels for the routes of every stage of these faults, whose links they avoid."""
        outages = [
            (fault.at_ps + fault.detection_ps, fault.duration_ps or state.NEVER, links) for fault, links in faults
        ]
        layers = network.routes.layers
        for time_ps in {start_ps + length for start_ps, duration_ps, _ in outages for length in (0, duration_ps)}:
            dead = np.zeros(self.wiring.links, dtype=bool)
            for start_ps, duration_ps, links in outages:
                dead[links] |= start_ps <= time_ps < start_ps + duration_ps
            layers = max(layers, *(routes.layers for routes in self.routes_without(network, dead)))
        # A packet's channel is one signed byte.
        return min(layers, 127 // classes_of(network.fabric))

    def new_memory(self, seed: int) -> Memory:
        """The core's state for an idle system."""
        memory = Memory()
        core, gpus, links = memory.core, self.topology.gpus, self.wiring.links
        random = np.random.default_rng(seed)
        core.gpus, core.vc_shift, core.seed = gpus, self.vc_shift, int(random.integers(2**31))
        # A timeout that the user gave may run out in a queue; the default waits for the first loss.
        core.timers_on = any(getattr(fabric.transport, "timeout_ps", None) for fabric in self.topology.fabrics.values())
        core.scan_period_ps = max(1, min(sizing.fabric.timeout_ps for sizing in self.sizings) // 2)
        first_hops = max(sizing.fabric.planes * sizing.fabric.gpu_ports for sizing in self.sizings)
        core.pair_slots = first_hops * max(sizing.fabric.traffic_classes for sizing in self.sizings)
        # A packed frame that loses its path is dealt out again command by command.
        commands = max(sizing.fabric.format.commands for sizing in self.sizings)
        memory.make_room(per_event=8 * (first_hops + commands) + first_hops * commands + 64)
        core.networks = networks = len(self.sizings)
        rows = dict.fromkeys(_LINK_TABLES, links + 1)
        rows |= dict.fromkeys(("vcs", "vc_shares"), links << self.vc_shift)
        rows["link_slots"] = LEG_SLOTS * links << self.vc_shift
        rows |= {"fabrics": networks, "class_costs": networks << self.vc_shift, "nodes": self.wiring.nodes}
        rows |= {"pairs": networks * state.ROLES * gpus * gpus, "first_hops": first_hops}
        rows |= dict.fromkeys(("stripers", "outstanding"), networks * gpus)
        for name, count in rows.items():
            memory.allocate(name, count)
        for number in range(networks):
            self._load_network(memory, number)
        self._load_dealers(memory)
        self._load_controls(memory)
        if any(sizing.fabric.ack_wait_ps for sizing in self.sizings):
            core.holds_acks = 1
            memory.add_table("connection_pool", "held")
        if any(sizing.fabric.pack_wait_ps for sizing in self.sizings):
            core.timed = 1
            memory.add_table("piece_pool", "issues")
        self.load_errors(memory, np.arange(links))
        errors = memory["errors"][:links]
        errors["budget"] = random.exponential(size=links)
        within_reach = errors["per_frame"] * MOST_LINK_FRAMES + errors["per_byte"] * MOST_LINK_BYTES > errors["budget"]
        self.make_lossy(memory, np.flatnonzero(within_reach | (errors["lock_period_ps"] > 0)))
        self.load_routes(memory, np.zeros(links, dtype=bool))
        return memory

    def load_errors(self, memory: Memory, links: Ints, fault: Fault | None = None) -> None:
        errors, rates = memory["errors"], ErrorRates.of(self.wiring, links, fault)
        errors["per_frame"][links], errors["per_byte"][links] = rates.per_frame, rates.per_byte
        errors["relock_ps"][links] = rates.relock_ps
        period_ps = PS_PER_S / np.maximum(rates.lock_losses_per_s, LEAST_LOCK_LOSSES_PER_S)
        errors["lock_period_ps"][links] = np.where(rates.lock_losses_per_s > LEAST_LOCK_LOSSES_PER_S, period_ps, 0)
        errors["unlocked_ps"][links] = -state.NEVER

    def _load_controls(self, memory: Memory) -> None:
        controlled = [(number, sizing) for number, sizing in enumerate(self.sizings) if sizing.control]
        if not controlled:
            return
        flow_bytes = max(ctypes.sizeof(sizing.control.flow) for _, sizing in controlled if sizing.control)
        memory.core.flow_rows = ceil_div(flow_bytes, ctypes.sizeof(hooks.Flow))  # type: ignore[arg-type]
        memory.add_table("connection_pool", "flows", memory.core.flow_rows)
        path_bytes = max(ctypes.sizeof(sizing.path) for _, sizing in controlled)
        rows = ceil_div(path_bytes, ctypes.sizeof(hooks.Path))  # type: ignore[arg-type]
        paths = memory.allocate("paths", rows * len(self.sizings)).view(np.uint8).reshape(len(self.sizings), -1)
        for number, sizing in controlled:
            memory.core.fabrics[number].path = number * rows
            paths[number, : ctypes.sizeof(sizing.path)] = np.frombuffer(sizing.path, np.uint8)

    def make_lossy(self, memory: Memory, numbers: Ints) -> None:
        """From now on these links are checked for errors, and link retry keeps frames in both directions."""
        links = memory["links"]
        links["lossy"][numbers] = 1
        both = np.concatenate([numbers, links["reverse"][numbers]])
        retries = memory["fabrics"]["link_retry"][links["fabric"][both]] != 0
        given_up = (links["retry"][both] == state.NO_RETRY) & (links["down"][both] != 0)
        links["retry"][both[retries & ~given_up]] = state.KEEPS_FRAMES

    def _load_network(self, memory: Memory, number: int) -> None:
        network, sizing = self.wiring.networks[number], self.sizings[number]
        plane, spec = network.plane, network.fabric
        memory.core.fabrics[number] = sizing.fabric
        # A class's answers have its weight.
        costs = np.repeat(1 / np.resize(list(spec.classes.values()), sizing.fabric.classes), sizing.fabric.layers)
        memory["class_costs"][number << self.vc_shift :][: len(costs)] = costs
        first_node = network.first_node + np.arange(network.planes)[:, None] * plane.nodes
        first_link = network.first_link + np.arange(network.planes)[:, None] * plane.links

        nodes = memory["nodes"][network.nodes].reshape(network.planes, plane.nodes)
        nodes["first_link"] = first_link + plane.first_link[:-1]
        nodes["marks_ecn"] = plane.roles != "nic"
        nodes["buffer_bytes"] = sizing.buffer_bytes
        links = memory["links"][network.links].reshape(network.planes, plane.links)
        links["ps_per_byte"] = PS_PER_S / plane.rate_Bps
        links["latency_ps"] = plane.latency_ps
        links["far_latency_ps"] = plane.node_latency_ps[plane.head]
        links["near"], links["far"] = first_node + plane.tail, first_node + plane.head
        links["reverse"] = first_link + plane.reverse
        links["far_gpu"] = np.where(plane.head < plane.gpus, plane.head, -1)
        links["from_gpu"] = plane.tail < plane.gpus
        links["fabric"] = number
        memory["link_rates_Bps"][network.links] = np.tile(plane.rate_Bps, network.planes)
        if spec.link_retry.enabled:
            links["retry"] = state.KEEPS_FRAMES if sizing.fabric.replay_can_fill else state.ACKS_ONLY
        vcs = memory["vcs"].reshape(-1, 1 << self.vc_shift)[network.links]
        vcs["credit_bytes"] = np.tile(sizing.credit_bytes, network.planes)[:, None]

    def _load_dealers(self, memory: Memory) -> None:
        gpus, dealers = self.topology.gpus, 0
        last_hops = memory.allocate("last_hops", len(self.sizings) * gpus).reshape(-1, gpus)
        for number, network in enumerate(self.wiring.networks):
            plane, fabric = network.plane, memory.core.fabrics[number]
            neighbours = np.append(plane.head, 0)[plane.first_link[:gpus]]
            switches, last_hops[number] = np.unique(neighbours, return_inverse=True)
            fabric.last_hops, fabric.first_last_hop, fabric.first_dealer = len(switches), number * gpus, dealers
            dealers += network.planes * plane.nodes * len(switches)
        memory.allocate("dealt", dealers)

    def load_routes(self, memory: Memory, dead: Mask) -> None:
        """Planes with the same routes share one table."""
        offsets: dict[Routes, tuple[int, int]] = {}
        entries = choices = 0
        for network in self.wiring.networks:
            nodes = memory["nodes"][network.nodes].reshape(network.planes, network.plane.nodes)
            for plane_nodes, routes in zip(nodes, self.routes_without(network, dead), strict=True):
                if routes not in self._route_rows:
                    self._route_rows[routes] = _distinct_rows(routes)
                rows, row_of_node = self._route_rows[routes]
                if routes not in offsets:
                    offsets[routes] = (entries, choices)
                    entries, choices = entries + rows.size, choices + routes.choices.size
                plane_nodes["routes"] = offsets[routes][0] + row_of_node * self.topology.gpus
                plane_nodes["choices"] = offsets[routes][1]
        tables = [self._route_rows[routes][0].ravel() for routes in offsets]
        np.concatenate(tables, out=memory.allocate("routes", entries))
        np.concatenate([routes.choices for routes in offsets], out=memory.allocate("choices", choices + 1)[:-1])


def _distinct_rows(routes: Routes) -> tuple[NDArray[np.int32], Ints]:
    """The rows of the table that differ, and each node's. Most nodes route alike, so these fit the cache."""
    places: dict[bytes, int] = {}
    row_of_node = []
    for node, row in enumerate(routes.table):
        if node < len(row):
            # No GPU routes to itself, and that entry alone would make its row differ.
            row = row.copy()
            row[node] = row[node - 1]
        row_of_node.append(places.setdefault(row.tobytes(), len(places)))
    return np.frombuffer(b"".join(places), np.int32), np.array(row_of_node)
