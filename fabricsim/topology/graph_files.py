"""A user's own wiring, from GraphML, an edge list or the `edges` key."""

import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from fabricsim.files.held import held
from fabricsim.files.text import read_text
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.errors import InputError
from fabricsim.spec.layout import Graph
from fabricsim.spec.peers import read_peer
from fabricsim.spec.peers.wiring import Converted, link_keys, node_name
from fabricsim.spec.recognise import refuse_known_format
from fabricsim.spec.units import parse_rate_Bps, parse_time_ps

MAX_FILE_BYTES = 64 * 2**20
MAX_FILE_LINES = 2**20

_GPU_NAME = re.compile(r"(?:gpu[-_]?)?(\d{1,9})", re.IGNORECASE)
_HEADERS = {"source", "src", "from"}
_OWN = ("rate", "latency")

# Where it was written, its two ends, and its attributes as text.
_Edge = tuple[str, str, str, dict[str, Any]]


def read_graph(layout: Graph) -> nx.MultiGraph:
    """The graph with its GPUs first and in rank order.

    GPUs are the nodes whose `role` is `gpu`; without roles, those named `gpu7` or just `7`.
    """
    roles: dict[str, str | None] = {}
    if layout.file is None:
        edges: list[_Edge] = [("edges", a, b, dict(zip(_OWN, own, strict=False))) for a, b, *own in layout.edges]
    elif peer := read_peer(layout.file):
        edges = _peer_edges(layout.file, peer)
    elif (text := read_text(layout.file, MAX_FILE_BYTES, MAX_FILE_LINES)).lstrip().startswith("<"):
        refuse_known_format(layout.file)
        parsed = _parse_graphml(layout.file, text)
        roles = dict(parsed.nodes(data="role"))
        edges = [(str(layout.file), a, b, data) for a, b, data in parsed.edges(data=True)]
    else:
        refuse_known_format(layout.file)
        edges = list(_edge_lines(layout.file, text))
    names = list(dict.fromkeys([*roles, *(end for edge in edges for end in edge[1:3])]))
    ranks = {name: int(match[1]) for name in names if (match := _GPU_NAME.fullmatch(name))}
    gpus = [name for name, role in roles.items() if str(role).lower() == "gpu"]
    gpus = gpus or [name for name in ranks if not name.isdigit()] or list(ranks)

    graph = nx.MultiGraph(from_file=layout.file is not None)
    graph.add_nodes_from(sorted(gpus, key=lambda name: ranks.get(name, 0)), role="gpu")
    graph.add_nodes_from([name for name in names if name not in graph], role="switch")
    for place, a, b, data in edges:
        if a == b:
            raise InputError(f"{place}: the link {a} to {b} joins a node to itself; remove it")
        try:
            attributes = {"rate_Bps": parse_rate_Bps(data["rate"])} if data.get("rate") else {}
            attributes |= {"latency_ps": parse_time_ps(data["latency"])} if data.get("latency") else {}
        except ValueError as error:
            raise InputError(f"{place}: the link {a} to {b}: {error}") from None
        graph.add_edge(a, b, **attributes)
    return graph


def nodes_by_tier(graph: nx.MultiGraph, gpus: int) -> list[list[str]]:
    """The GPUs, and then the switches by their distance from them, which lets tiers run on one virtual channel."""
    key = "file" if graph.graph["from_file"] else "edges"
    own = [node for node, role in graph.nodes(data="role") if role == "gpu"]
    if len(own) != gpus:
        fix = "name the GPUs gpu0, gpu1, ... or change `gpus`"
        raise KeyProblem(key, f"the graph has {len(own)} GPUs, but {gpus} are needed; {fix}")
    island = nx.node_connected_component(graph, own[0])
    if apart := [gpu for gpu in own if gpu not in island]:
        raise KeyProblem(key, f"{apart[0]} cannot reach {own[0]}; add a link")
    # Within a tier they keep the file's order, since networkx's depends on Python's hash seed.
    order = {node: place for place, node in enumerate(graph)}
    return [sorted(tier, key=order.__getitem__) for tier in nx.bfs_layers(graph, own)]


def typical_path(layout: Graph, link_Bps: float) -> tuple[float, float, float]:
    """From the first GPU to the others: the links of a path, and its rates to all of them and to one, in links."""
    return _typical_path(layout, link_Bps, layout.file and held(layout.file).stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _typical_path(layout: Graph, link_Bps: float, modified_ns: int | None) -> tuple[float, float, float]:
    graph = read_graph(layout)
    first, *others = [node for node, role in graph.nodes(data="role") if role == "gpu"]
    ports = [(far, data.get("rate_Bps", link_Bps) / link_Bps) for _, far, data in graph.edges(first, data=True)]
    if not others:
        return 1, 1, 1
    hops = {node: nx.single_source_shortest_path_length(graph, node) for node in {first, *dict(ports)}}
    links = fmean(hops[first][gpu] for gpu in others)
    to_one = fmean(sum(rate for far, rate in ports if hops[far][gpu] < hops[first][gpu]) for gpu in others)
    # GPUs that are wired to each other also carry what passes through them.
    passing = links if any(far in others for far, _ in ports) else 1
    return links, sum(rate for _, rate in ports) / passing, to_one


def _peer_edges(path: Path, peer: Converted) -> list[_Edge]:
    """A graph has links and no more, so a file that says more must be converted whole."""
    keys, _ = peer.networks["fabric"]
    has_errors = any("frame_loss" in each["link"] for each, _ in peer.networks.values())
    if has_errors or peer.unused or parse_time_ps(keys.get("switch", {}).get("latency", 0)):
        problem = f"this topology of {peer.peer} holds more than links"
        raise InputError(f"{path}: {problem}; name it as the topology itself, or use `fabricsim convert {path}`")
    return [(str(path), node_name(link.a), node_name(link.b), link_keys(*link[2:])) for link in peer.links]


def _parse_graphml(path: Path, text: str) -> nx.Graph:
    if "<!ENTITY" in text:
        raise InputError(f"{path}: XML entities are not allowed; write their values out")
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = nx.parse_graphml(text.lstrip())
    except (ParseError, nx.NetworkXError, KeyError, ValueError) as error:
        raise InputError(f"{path}: not valid GraphML ({error}); save it with networkx.write_graphml") from None
    return graph.to_undirected() if graph.is_directed() else graph


def _edge_lines(path: Path, text: str) -> Iterator[_Edge]:
    """Lines of `a b` or `a, b, rate, latency`. The `{}` that networkx writes after an edge is skipped."""
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.partition("#")[0].strip().removesuffix("{}")
        separator = next((mark for mark in ";\t," if mark in line), None)
        cells = [cell.strip().strip('"') for cell in line.split(separator)]
        if not any(cells) or cells[0].lower() in _HEADERS:
            continue
        if len(cells) < 2 or not all(cells[:2]) or any(cells[4:]):
            fix = "write 'gpu0 switch0' or 'gpu0, switch0, 400 Gb/s, 50 ns'"
            raise InputError(f"{path}:{number}: '{raw[:60]}' is not a link; {fix}")
        values = (cell.replace(",", ".") for cell in cells[2:])
        yield f"{path}:{number}", cells[0], cells[1], dict(zip(_OWN, values, strict=False))
