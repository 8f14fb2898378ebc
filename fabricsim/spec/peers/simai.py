"""The list of links that SimAI gives to ns-3, and ASTRA-sim's older form of it, which has no NVSwitches.

A line of counts; the numbers of the NVSwitches and then of the other switches; then `a b rate delay error_rate` a link.
"""

from collections import Counter
from functools import cache
from pathlib import Path

from fabricsim.spec.errors import InputError
from fabricsim.spec.peers.wiring import (
    MAX_LINKS,
    Converted,
    Link,
    check_size,
    network_keys,
    whole_number,
    words_by_line,
)
from fabricsim.spec.units import parse_rate_Bps, parse_time_ps

# The export models compute as the cards that they are cut from, and the file gives their slower links.
_ACCELERATORS = {"A100": "a100-sxm", "A800": "a100-sxm", "H100": "h100-sxm", "H800": "h100-sxm"}
_ACCELERATORS |= {"H200": "h200-sxm", "B200": "b200"}
_LINK = "write a link as '0 8 400Gbps 0.0005ms 0'"


def _is_nvlink(link: Link) -> bool:
    return any(isinstance(end, str) and end.startswith("nvswitch") for end in link[:2])


def _one_server(links: list[Link], gpus: int, per_server: int) -> list[Link] | None:
    """The first server's NVLinks, if every server has the same, and none leaves its server."""
    servers: list[list[Link]] = [[] for _ in range(gpus // per_server)]
    home: dict[int | str, int] = {}
    numbers: list[dict[int | str, str]] = [{} for _ in servers]
    for link in links:
        gpu, switch = link[:2] if isinstance(link.a, int) else link[1::-1]
        if not isinstance(gpu, int) or home.setdefault(switch, gpu // per_server) != gpu // per_server:
            return None
        names = numbers[gpu // per_server]
        servers[gpu // per_server].append(
            Link(gpu % per_server, names.setdefault(switch, f"nvswitch{len(names)}"), *link[2:])
        )
    return servers[0] if servers[0] and all(Counter(each) == Counter(servers[0]) for each in servers) else None


def _joins_all(links: list[Link], gpus: int) -> bool:
    import networkx as nx

    graph = nx.Graph(link[:2] for link in links)
    return 0 in graph and nx.node_connected_component(graph, 0) >= set(range(gpus))


def _are_bare_rails(links: list[Link], gpus: int, per_server: int) -> bool:
    """Whether each GPU has one link, all alike, to a switch that holds that GPU of every server and nothing else."""
    ends = [sorted(link[:2], key=lambda end: isinstance(end, str)) for link in links]
    switch_of = {gpu: switch for gpu, switch in ends if isinstance(gpu, int) and isinstance(switch, str)}
    if not len(links) == len(switch_of) == gpus or len({link[2:] for link in links}) > 1:
        return False
    return (
        len({(gpu % per_server, switch) for gpu, switch in switch_of.items()})
        == len({*switch_of.values()})
        == per_server
    )


def _networks(links: list[Link], gpus: int, per_server: int, peer: str) -> Converted:
    inner, outer = list(filter(_is_nvlink, links)), [link for link in links if not _is_nvlink(link)]
    if not inner or not outer:
        return Converted(peer, gpus, {"fabric": (network_keys(links, gpus), "nvlink" if inner else "roce")}, links)
    server = _one_server(inner, gpus, per_server) if per_server and not gpus % per_server else None
    if server and _joins_all(outer, gpus):
        networks = {"fabric": (network_keys(server, per_server), "nvlink")}
        networks["scale_out"] = network_keys(outer, gpus, per_server), "roce"
        return Converted(peer, gpus, networks, links, per_server)
    if server and _are_bare_rails(outer, gpus, per_server):
        joined = [Link(gpu, "switch", *outer[0][2:]) for gpu in range(gpus)]
        networks = {
            "fabric": (network_keys(server, per_server), "nvlink"),
            "scale_out": (network_keys(joined, gpus), "roce"),
        }
        note = "the rails, which no spine joins, are one switch, so traffic between them needs no hop over NVLink"
        return Converted(peer, gpus, networks, links, per_server, notes=[note])
    note = (
        "NVSwitches and switches are one network, as the servers differ or the switches do not join all GPUs; "
        "GPUs forward nothing, so two with no path through switches cannot reach each other"
    )
    return Converted(peer, gpus, {"fabric": (network_keys(links, gpus), "roce")}, links, notes=[note])


def convert(path: Path, text: str) -> Converted:
    lines = words_by_line(text)
    number, head = next(lines)
    place, is_simai = f"{path}:{number}", len(head) > 3
    counts = [whole_number(word, place) for word in head[:5]]
    nodes, per_server, nvswitches, switches, declared = counts if is_simai else (counts[0], 0, 0, *counts[1:])
    check_size(place, gpus := nodes - nvswitches - switches, max(declared, nodes - gpus))
    if gpus < 1 or not declared:
        raise InputError(f"{place}: these counts leave no GPU or no link; correct them")
    listed: list[int] = []
    while len(listed) < nodes - gpus and (line := next(lines, None)) and len(line[1]) <= MAX_LINKS:
        place = f"{path}:{line[0]}"
        listed += [whole_number(word, f"{place}: a switch's number") for word in line[1]]
    if not len(listed) == len(set(listed)) == nodes - gpus or max(listed, default=0) >= nodes:
        raise InputError(f"{place}: expected {nodes - gpus} different switches, numbered below {nodes}; list each once")
    names: dict[int, int | str] = {n: f"{'nv' * (at < nvswitches)}switch{n}" for at, n in enumerate(listed)}
    names |= {node: rank for rank, node in enumerate([node for node in range(nodes) if node not in names])}

    links, losses, rate_Bps, time_ps = list[Link](), list[float](), cache(parse_rate_Bps), cache(parse_time_ps)
    for number, words in lines:
        place = f"{path}:{number}"
        if len(links) == declared:
            raise InputError(f"{place}: more than the {declared:,} links of the first line; correct that count")
        if len(words) != 5:
            raise InputError(f"{place}: '{' '.join(words[:6])[:60]}' is not a link; {_LINK}")
        a, b = (whole_number(word, place) for word in words[:2])
        if a == b or max(a, b) >= nodes:
            raise InputError(f"{place}: a link joins two of the nodes 0 to {nodes - 1}; correct {a} or {b}")
        try:
            links.append(Link(names[a], names[b], rate_Bps(words[2]), time_ps(words[3])))
            losses.append(float(words[4]))
        except ValueError as error:
            raise InputError(f"{place}: {str(error)[:200]}; {_LINK}") from None
        if not 0 <= losses[-1] < 1:
            raise InputError(f"{place}: the error rate '{words[4][:40]}' is not a probability; give 0 up to 1")
    if len(links) < declared:
        raise InputError(f"{path}: holds {len(links):,} of the {declared:,} links of its first line; copy it again")

    found = _networks(links, gpus, per_server, "SimAI" if is_simai else "ASTRA-sim")
    if is_simai:
        found.accelerator = _ACCELERATORS.get(kind := head[5].upper())
        if not found.accelerator:
            found.unused.append(f"the GPU type {head[5][:40]}")
        elif kind.endswith("800"):
            found.notes.append(f"an {kind} computes as {found.accelerator}")
        found.unused += [f"'{' '.join(head[6:])[:40]}' on the first line"] if head[6:] else []
    for name, (keys, _) in found.networks.items():
        is_own = (not found.domain or _is_nvlink(link) == (name == "fabric") for link in links)
        rates = {loss for loss, own in zip(losses, is_own, strict=True) if own}
        if len(rates) > 1:
            found.unused.append(f"the error rates of {name}, which differ by link (list them as `faults`)")
        elif loss := rates.pop():
            keys["link"]["frame_loss"] = loss
            found.notes.append(f"{name}'s error rate is per packet")
    return found
