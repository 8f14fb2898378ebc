"""What the peers' files have in common: a list of links, which becomes one of our layouts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.spec.units import format_rate, format_time

MAX_FILE_BYTES = 16 * 2**20
MAX_LINKS = 2**17

_DIGITS = 12

Keys = dict[str, Any]


class Link(NamedTuple):
    """A GPU is its rank, and a switch its name."""

    a: int | str
    b: int | str
    rate_Bps: float
    latency_ps: int


def _rocev2(forwarding: str) -> Keys:
    protocols = {"framing": "rocev2", "flow_control": "pfc", "transport": "go-back-n", "routing": "ecmp"}
    return {"switch": {"forwarding": forwarding}, **protocols}


# No peer's topology file names its protocols. These are the nearest to what each simulates: in words, and as keys.
PROTOCOLS: dict[str, tuple[str, Keys]] = {
    "roce": ("RoCEv2 with PFC and ECMP, store-and-forward, no congestion control", _rocev2("store-and-forward")),
    "nvlink": (
        "NVLink's framing, credits and in-switch reduction",
        {"switch": {"reduction": True}, "endpoint": {"access": "store"}, "framing": "nvlink"}
        | {"flow_control": "credit", "transport": "none", "routing": "spray"},
    ),
    "lossless": (
        "RoCEv2's framing on lossless, cut-through links with credits",
        {"framing": "rocev2", "flow_control": "credit", "transport": "none", "routing": "spray"},
    ),
}


@dataclass
class Converted:
    # The simulator that the file is for.
    peer: str
    gpus: int
    # Each of `fabric` and `scale_out`: its keys from the file, and the name of its protocols.
    networks: dict[str, tuple[Keys, str]]
    # Every link, for a file that stands as one graph.
    links: list[Link]
    domain: int | None = None
    accelerator: str | None = None
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    @property
    def assumed(self) -> list[str]:
        found = [f"{name}: {PROTOCOLS[protocols][0]}" for name, (_, protocols) in self.networks.items()]
        has_switch_latency = any("switch" in keys for keys, _ in self.networks.values())
        found.append("endpoints add no latency" if has_switch_latency else "switches and endpoints add no latency")
        return found + ([] if self.accelerator else ["the GPUs are h100-sxm"]) + self.notes

    def as_topology(self, path: Path) -> Keys:
        data: Keys = {"gpus": self.gpus, "accelerator": self.accelerator or "h100-sxm"}
        data |= {"domain": self.domain} if self.domain else {}
        sources: dict[str, str] = {}
        for name, (keys, protocols) in self.networks.items():
            assumed = PROTOCOLS[protocols][1]
            data[name] = keys | {key: v | keys.get(key, {}) if isinstance(v, dict) else v for key, v in assumed.items()}
            sources |= {f"{name}.{key}": f"converted: from {path.name}" for key in ("layout", "link")}
            sources |= {f"{name}.{key}": "assumed: not in the file" for key in assumed if key not in keys}
        unused = f". Not used: {'; '.join(self.unused)}" if self.unused else ""
        caveat = f"converted from {self.peer}'s {path.name}. Assumed: {'; '.join(self.assumed)}{unused}"
        return data | {"caveat": caveat, "sources": sources}


def words_by_line(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if words := line.partition("#")[0].split():
            yield number, words


def whole_number(word: object, place: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", str(word)) or int(str(word)) < least:
        raise InputError(f"{place}: '{str(word)[:40]}' must be a whole number, {least} or more; correct it")
    return int(str(word))


def check_size(place: str, gpus: int, links: int) -> None:
    for count, limit, what in ((gpus, MAX_GPUS, "GPUs"), (links, MAX_LINKS, "links")):
        if count > limit:
            raise InputError(f"{place}: {count:,} {what} pass the limit of {limit:,}; convert a smaller system")


def node_name(node: int | str) -> str:
    return node if isinstance(node, str) else f"gpu{node}"


def link_keys(rate_Bps: float, latency_ps: int) -> Keys:
    return {"rate": format_rate(rate_Bps, _DIGITS), "latency": format_time(latency_ps, _DIGITS)}


def _tiered(links: list[Link], gpus: int, domain: int) -> Keys | None:
    """The layout, where the links are exactly those of a `single-tier`, `leaf-spine` or `rail-optimised` one."""
    switches_of: dict[int, list[str]] = defaultdict(list)
    down, up = list[Link](), list[Link]()
    for link in links:
        match sorted(link[:2], key=lambda node: isinstance(node, str)):
            case [int(gpu), str(switch)]:
                switches_of[gpu].append(switch)
                down.append(link)
            case [str(), str()]:
                up.append(link)
            case _:
                return None
    if len(switches_of) != gpus or len({link[2:] for link in down}) > 1 or len({link[2:] for link in up}) > 1:
        return None
    if not up:
        first = set(switches_of[0])
        is_flat = len(first) <= 256 and all(sorted(each) == sorted(first) for each in switches_of.values())
        return {"kind": "single-tier", "planes": len(first)} if is_flat else None
    leaf_of = [switches_of[gpu][0] for gpu in range(gpus)]
    leaves, per_leaf = set(leaf_of), leaf_of.count(leaf_of[0])
    spines = {node for link in up for node in link[:2]} - leaves
    cables = Counter(frozenset(link[:2]) for link in up)
    is_whole = len(cables) == len(leaves) * len(spines) and all(len(ends & spines) == 1 for ends in cables)
    if len(down) > gpus or len(leaves) < 2 or not is_whole or len(set(cables.values())) > 1:
        return None
    for kind, rails in (("leaf-spine", 1), ("rail-optimised", domain)):
        places = [(gpu // (rails * per_leaf), gpu % rails) for gpu in range(gpus)]
        if len(set(zip(places, leaf_of, strict=True))) == len(set(places)) == len(leaves):
            layout: Keys = {"kind": kind, "gpus_per_leaf": per_leaf, "spines": len(spines)}
            layout["links_per_spine"] = len(up) // len(cables)
            return layout | ({"uplink": link_keys(*up[0][2:])} if up[0][2:] != down[0][2:] else {})
    return None


def network_keys(links: list[Link], gpus: int, domain: int = 1) -> Keys:
    """`layout` and `link`, which is that of the first GPU. A graph's other links have their own rate and latency."""
    usual = next((link for link in links if 0 in link[:2]), links[0])[2:]
    if (layout := _tiered(links, gpus, domain)) is None:
        own = {kind: list(link_keys(*kind).values()) for kind in {link[2:] for link in links} - {usual}}
        layout = {"kind": "graph", "edges": [[*map(node_name, link[:2]), *own.get(link[2:], [])] for link in links]}
    return {"layout": layout, "link": link_keys(*usual)}
