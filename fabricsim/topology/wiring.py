"""Every plane of every network of a system, with one numbering of their nodes and links."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricsim.spec.errors import suggest
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.failures import NetworkName
from fabricsim.spec.link import Link
from fabricsim.spec.scenario import System
from fabricsim.spec.topology import Fault
from fabricsim.topology.layouts import build_plane
from fabricsim.topology.plane import Ints, Plane
from fabricsim.topology.routes import UNREACHABLE, Routes, find_routes

MAX_LINKS = 2**21


@dataclass(frozen=True, eq=False)
class Network:
    """The scale-up fabric or the scale-out network: identical planes, numbered one after another."""

    name: NetworkName
    fabric: Fabric
    plane: Plane
    routes: Routes
    first_node: int
    first_link: int

    @property
    def planes(self) -> int:
        return self.fabric.layout.planes

    @property
    def links(self) -> slice:
        return slice(self.first_link, self.first_link + self.planes * self.plane.links)

    @property
    def nodes(self) -> slice:
        return slice(self.first_node, self.first_node + self.planes * self.plane.nodes)

    @cached_property
    def links_in_use(self) -> tuple[Link, ...]:
        """One leaf needs no uplinks."""
        return self.fabric.links[: 1 + bool((self.plane.roles == "spine").any())]

    @property
    def gpu_bandwidth_Bps(self) -> float:
        """Bandwidth per direction, of the GPU that has the least. GPUs that share a NIC share its rate."""
        plane = self.plane
        rates = np.bincount(plane.tail, plane.rate_Bps, minlength=plane.gpus)[: plane.gpus]
        # In a mesh, a GPU that is alone in its domain has no links.
        return float(min(rates[rates > 0], default=0)) * self.planes / getattr(self.fabric.layout, "gpus_per_nic", 1)

    @cached_property
    def longest_path(self) -> list[int]:
        """The plane's links along one route with the most hops."""
        hops = self.routes.hops[: self.plane.gpus]
        node, gpu = np.unravel_index(np.where(hops == UNREACHABLE, 0, hops).argmax(), hops.shape)
        return self.path(int(node), int(gpu))

    def path(self, node: int, gpu: int) -> list[int]:
        links = []
        while node != gpu:
            links.append(int(self.plane.first_link[node] + self.routes.ports(node, gpu)[0]))
            node = int(self.plane.head[links[-1]])
        return links

    @property
    def idle_latency_ps(self) -> int:
        return self.path_latency_ps(self.longest_path)

    def path_latency_ps(self, path: list[int]) -> int:
        """First bit out to first bit in along these idle links, with both endpoints."""
        switches_ps = self.plane.node_latency_ps[self.plane.tail[path[1:]]].sum()
        return int(self.plane.latency_ps[path].sum() + switches_ps) + 2 * self.fabric.endpoint.latency_ps


class Wiring:
    def __init__(self, system: System) -> None:
        self.system = system
        self.topology = system.topology
        self.networks: list[Network] = []
        # Routes take far longer than planes, so the limit is checked first.
        planes, links = {}, 0
        for name, fabric in self.topology.fabrics.items():
            planes[name] = build_plane(system, name)
            links += planes[name].links * fabric.layout.planes
            if links > MAX_LINKS:
                message = f"make {links // 2:,} links, past the limit of {MAX_LINKS // 2:,}; use fewer"
                raise system.document.error(f"{name}.layout.planes", message)
        self.nodes = self.links = 0
        for name, plane in planes.items():
            network = Network(name, self.topology.fabrics[name], plane, find_routes(plane), self.nodes, self.links)
            self.networks.append(network)
            self.nodes, self.links = network.nodes.stop, network.links.stop
        self.fault_links = [self.links_of(fault, number) for number, fault in enumerate(self.topology.faults)]

    def locate(self, link: int) -> tuple[Network, int, int]:
        """A link's network, its plane, and its number within the plane."""
        network = next(network for network in self.networks if link < network.links.stop)
        return network, *divmod(link - network.first_link, network.plane.links)

    def link_name(self, link: int) -> str:
        network, plane, local = self.locate(link)
        names = network.plane.names
        where = ["scale-out"] if network.name == "scale_out" else []
        if network.planes > 1:
            where.append(f"plane {plane}")
        ends = f"{names[network.plane.tail[local]]} -> {names[network.plane.head[local]]}"
        return f"{ends} ({', '.join(where)})" if where else ends

    def _links_of_gpu(self, name: str, number: int) -> Ints:
        gpu, found = int(name.removeprefix("gpu")), []
        if gpu >= self.topology.gpus:
            problem = f"no GPU {gpu}; use gpu0 to gpu{self.topology.gpus - 1}"
            raise self.system.document.error(f"faults.{number}.node", problem)
        for network in self.networks:
            plane = network.plane
            local = np.flatnonzero((plane.tail == gpu) | (plane.head == gpu))
            found.append((network.first_link + np.arange(network.planes)[:, None] * plane.links + local).ravel())
        return np.concatenate(found)

    def links_of(self, fault: Fault, number: int = 0) -> Ints:
        """The directed links that a fault strikes. Only `corrupt` leaves the other direction alone."""
        error = self.system.document.error
        if fault.crash:
            return self._links_of_gpu(fault.node or "", number)
        network = next((network for network in self.networks if network.name == fault.network), None)
        if network is None:
            raise error(f"faults.{number}.network", "there is one domain, so no scale-out network; remove this")
        if fault.plane is not None and fault.plane >= network.planes:
            raise error(f"faults.{number}.plane", f"no such plane; use 0 to {network.planes - 1}")
        plane, key = network.plane, f"faults.{number}.{'link' if fault.link else 'node'}"
        struck = np.ones(plane.links, dtype=bool)
        for name, end in zip(fault.link or [fault.node], (plane.tail, plane.head), strict=False):
            if name is not None:
                if name not in plane.names:
                    raise error(key, f"no node is named '{name}'; {suggest(name, plane.names[::-1])}")
                struck &= end == plane.names.index(name)
        local = np.flatnonzero(struck)
        if fault.link:
            if not len(local):
                peers = ", ".join(list(plane.graph[fault.link[0]])[:8])
                raise error(key, f"no link joins these; {fault.link[0]} is wired to {peers}")
            if fault.cable >= len(local):
                raise error(f"faults.{number}.cable", f"{len(local)} links join these; use 0 to {len(local) - 1}")
            local = local[fault.cable : fault.cable + 1]
        if not len(local):
            raise error(f"faults.{number}", f"strikes no link of {network.name}; check its `network` and `node`")
        if fault.kind != "corrupt":
            local = np.union1d(local, plane.reverse[local])
        planes = np.arange(network.planes) if fault.plane is None else np.array([fault.plane])
        return (network.first_link + planes[:, None] * plane.links + local).ravel().astype(np.int64)
