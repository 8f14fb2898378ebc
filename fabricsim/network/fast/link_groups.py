"""Links that traffic is spread over, taken together: what the fast fidelity measures load on and shares out.

In a tiered layout a link group is all the links up from a node, or all down to it. Otherwise it is one
link. Either way it spans the planes.
"""

from functools import cached_property, lru_cache

import numpy as np

from fabricsim.results.result import Columns
from fabricsim.spec.layout import LeafSpine, SingleTier
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats, Ints, Mask
from fabricsim.topology.wiring import Wiring


class LinkGroups:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.canonical = wiring, lru_cache(4096)(self._canonical)
        self.tiered = all(isinstance(net.fabric.layout, SingleTier | LeafSpine) for net in wiring.networks)
        self.single_tier = all(isinstance(net.fabric.layout, SingleTier) for net in wiring.networks)
        self._firsts = [0]
        parts = []
        for network in wiring.networks:
            plane = network.plane
            local = np.arange(plane.links)
            if self.tiered:
                local = 2 * np.minimum(plane.tail, plane.head) + (plane.head < plane.tail)
            parts.append(np.tile(self._firsts[-1] + local, network.planes))
            self._firsts.append(self._firsts[-1] + (2 * plane.nodes if self.tiered else plane.links))
        self.count = self._firsts[-1]
        self.of_link: Ints = np.concatenate(parts)
        self.network: Ints = np.repeat(np.arange(len(parts)), np.diff(self._firsts))
        # The GPU that a link group leaves, and the one that it enters; -1 for a switch.
        self.sender, self.receiver = np.full((2, self.count), -1)
        for network, part in zip(wiring.networks, parts, strict=True):
            plane = network.plane
            for gpu, end in ((self.sender, plane.tail), (self.receiver, plane.head)):
                gpu[part[: plane.links]] = np.where(end < plane.gpus, end, -1)
        self.at_gpus = (self.sender >= 0) | (self.receiver >= 0)
        self.link_rate_Bps: Floats = np.concatenate([np.tile(n.plane.rate_Bps, n.planes) for n in wiring.networks])

    def total(self, per_link: Floats) -> Floats:
        return np.bincount(self.of_link, per_link, self.count).astype(np.float64)

    def ps_per_byte(self, link_rate_Bps: Floats) -> Floats:
        return PS_PER_S / np.maximum(1.0, self.total(link_rate_Bps))

    @cached_property
    def hashed(self) -> Mask:
        """The groups on which ECMP has a choice of paths."""
        found, links = np.zeros(self.count, dtype=bool), np.bincount(self.of_link, minlength=self.count)
        for number, network in enumerate(self.wiring.networks):
            has_choice = links > network.planes if self.tiered else network.fabric.layout.kind != "full-mesh"
            found |= (self.network == number) & has_choice & (network.fabric.routing == "ecmp")
        return found

    @cached_property
    def alternatives(self) -> Ints:
        """For each group, the first of those that ECMP may take in its place.

        Only where a group is one link are there any: the others from its node to the same GPU, or to any switch.
        """
        found = np.arange(self.count)
        for first, network in zip(self._firsts, () if self.tiered else self.wiring.networks, strict=False):
            plane = network.plane
            hops = plane.tail * plane.nodes + np.minimum(plane.head, plane.gpus)
            _, firsts, places = np.unique(hops, return_index=True, return_inverse=True)
            found[first : first + plane.links] = first + firsts[places]
        return np.where(self.hashed, found, np.arange(self.count))

    @cached_property
    def hashed_mask(self) -> int:
        return self.mask(self.hashed)

    @cached_property
    def sender_mask(self) -> int:
        """Of the groups that leave a GPU."""
        return self.mask(self.sender >= 0)

    def of_mask(self, mask: int) -> Mask:
        return np.unpackbits(np.frombuffer(mask.to_bytes(-(-self.count // 8)), np.uint8), count=self.count).view(bool)

    @staticmethod
    def mask(load: Floats | Ints | Mask) -> int:
        """A bit for each link group that has some load."""
        return int.from_bytes(np.packbits(load > 0).tobytes())

    @cached_property
    def _ancestors(self) -> list[Ints]:
        """For each network, a row per tier: the first node of that tier above each GPU."""
        found = []
        for network in self.wiring.networks:
            plane = network.plane
            parent = np.arange(plane.nodes)
            up = np.flatnonzero(plane.head > plane.tail)[::-1]
            parent[plane.tail[up]] = plane.head[up]
            tiers = [np.arange(plane.gpus)]
            while (parent[tiers[-1]] != tiers[-1]).any():
                tiers.append(parent[tiers[-1]])
            found.append(np.array(tiers))
        return found

    @cached_property
    def places(self) -> Ints:
        """For each GPU, a number that it has in common with those that share all its switches, its host and domain."""
        topology, everyone = self.wiring.topology, np.arange(self.wiring.topology.gpus)
        labels = [everyone // (topology.host or topology.gpus), everyone // topology.domain_gpus]
        labels += [tier for tiers in self._ancestors for tier in tiers[1:]]
        return np.unique(labels, axis=1, return_inverse=True)[1].ravel()

    def _canonical(self, gpus: tuple[int, ...]) -> tuple[int, ...]:
        """The lowest GPUs that share switches and hosts as these do, so that groups placed alike share packet runs."""
        topology = self.wiring.topology
        if not self.tiered or len(gpus) == topology.gpus:
            return gpus
        ordered = np.sort(gpus)
        everyone = np.arange(topology.gpus)
        labels = np.vstack([self._ancestors[0][1:], everyone // (topology.host or topology.gpus)])
        if np.ptp(ordered // topology.domain_gpus) or topology.has_scale_out_inside:
            labels = np.vstack([labels, self._ancestors[1][1:], everyone % topology.domain_gpus])
        # For each kind of label: what each of the group's has become, and which GPUs have one of those.
        renamed: list[dict[int, int]] = [{} for _ in labels]
        taken, chosen = np.zeros(labels.shape, dtype=bool), [-1]
        for gpu in ordered:
            fits = everyone > chosen[-1]
            for label, names, used in zip(labels, renamed, taken, strict=True):
                fits &= label == names[label[gpu]] if label[gpu] in names else ~used
            chosen.append(int(fits.argmax()))
            if not fits[chosen[-1]]:
                return gpus
            for label, names in zip(labels, renamed, strict=True):
                names[label[gpu]] = label[chosen[-1]]
            taken |= labels == labels[:, chosen[-1], None]
        return tuple(chosen[1 + place] for place in np.searchsorted(ordered, gpus))

    def moved(self, load: Floats, canonical: tuple[int, ...], gpus: tuple[int, ...]) -> Floats:
        """The load that a group at `canonical` put on each link group, for the same group on `gpus`."""
        if canonical == gpus:
            return load
        result = np.zeros_like(load)
        for first, tiers in zip(self._firsts, self._ancestors, strict=False):
            for down in (0, 1):
                result[..., first + 2 * tiers[:, gpus] + down] = load[..., first + 2 * tiers[:, canonical] + down]
        return result

    def leaves(self, gpus: tuple[int, ...]) -> Floats:
        """[networks, members, leaves]: weights that give each leaf's load for a GPU, as if it had as many as any."""
        found = np.zeros((len(self.wiring.networks), len(gpus), len(gpus)))
        for weights, tiers in zip(found, self._ancestors, strict=True):
            leaf = np.unique(tiers[min(1, len(tiers) - 1), gpus], return_inverse=True)[1]
            weights[np.arange(len(gpus)), leaf] = 1 / np.bincount(leaf).max()
        return found[:, :, : int(found.any(axis=(0, 1)).sum())]

    def ports(self, gpus: tuple[int, ...]) -> Ints:
        """In a tiered layout, the link groups that leave these GPUs on each network, and then those that enter them."""
        leaving = np.add.outer(self._firsts[: len(self.wiring.networks)], 2 * np.array(gpus))
        return np.concatenate([leaving, leaving + 1]).ravel()

    def table(self, link_bytes: Floats, time_ps: int) -> Columns:
        """A row per direction of each link. Queues and pauses are known only to the packet fidelity."""
        parts = []
        for network in self.wiring.networks:
            plane, names = network.plane, np.array(network.plane.names, dtype=object)
            parts.append(
                {
                    "network": np.full(plane.links * network.planes, network.name, dtype=object),
                    "plane": np.repeat(np.arange(network.planes), plane.links),
                    "from": np.tile(names[plane.tail], network.planes),
                    "to": np.tile(names[plane.head], network.planes),
                }
            )
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | {
            "wire_bytes": np.rint(link_bytes).astype(np.int64),
            "utilisation": np.minimum(1.0, link_bytes / self.link_rate_Bps * PS_PER_S / max(1, time_ps)),
        }
