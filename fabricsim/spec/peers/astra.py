"""The network file of ASTRA-sim's analytical backend: four lists, with an entry for each dimension."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fabricsim.spec.document import Document, read_document
from fabricsim.spec.errors import suggest
from fabricsim.spec.peers.wiring import Converted, Keys, Link, check_size, link_keys, network_keys, whole_number
from fabricsim.spec.units import parse_rate_Bps, parse_time_ps

MAX_DIMENSIONS = 6

_KEYS = ("topology", "npus_count", "bandwidth", "latency")
_SHAPES = ("ring", "fullyconnected", "switch")
_DECIMAL = "a GB is 10^9 bytes (ASTRA-sim takes 2^30, which is 7.4% more)"


class _Dimension(NamedTuple):
    shape: str
    npus: int
    rate_Bps: float
    latency_ps: int

    @property
    def links_per_gpu(self) -> float:
        return (self.npus - 1) / 2 if self.shape == "fullyconnected" else 1


def _dimensions(document: Document) -> Iterator[_Dimension]:
    lists = [value if isinstance(value := document.data.get(key), list) else [value] for key in _KEYS]
    for key, values in zip(_KEYS, lists, strict=True):
        if key not in document.data or not 0 < len(values) == len(lists[0]) <= MAX_DIMENSIONS:
            raise document.error(key, f"give one entry for each dimension of `topology`, {MAX_DIMENSIONS} at most")
    for at, (shape, npus, bandwidth, latency) in enumerate(zip(*lists, strict=True)):
        if (shape := str(shape).lower()) not in _SHAPES:
            raise document.error(("topology", at), f"'{shape[:40]}' is not a choice; {suggest(shape[:40], _SHAPES)}")
        count, key = whole_number(npus, f"{document.place(('npus_count', at))}: npus_count", 1), "bandwidth"
        try:
            rate_Bps = parse_rate_Bps(f"{bandwidth} GB/s")
            key = "latency"
            latency_ps = parse_time_ps(f"{latency} ns")
        except ValueError:
            raise document.error((key, at), "must be a positive number with no unit: GB/s, or ns") from None
        # A ring of two is one link, where our torus would have two.
        yield _Dimension("fullyconnected" if (shape, count) == ("ring", 2) else shape, count, rate_Bps, latency_ps)


def _links(dimensions: list[_Dimension], gpus: int) -> Iterator[Link]:
    """The first dimension varies fastest."""
    stride = 1
    for at, (shape, count, rate_Bps, latency_ps) in enumerate(dimensions):
        firsts = (gpu for gpu in range(gpus) if gpu // stride % count == 0)
        for number, first in enumerate(firsts):
            group = range(first, first + stride * count, stride)
            pairs: dict[str, Iterator[tuple[int, int | str]]] = {
                "switch": zip(group, itertools.repeat(f"switch{at}-{number}")),
                "ring": itertools.pairwise([*group, first]),
                "fullyconnected": itertools.combinations(group, 2),
            }
            yield from (Link(a, b, rate_Bps, latency_ps) for a, b in pairs[shape])
        stride *= count


def _tree(dimensions: list[_Dimension], gpus: int) -> Iterator[Link]:
    """Among switches alone our GPUs forward nothing, so each dimension's links start at the switch below."""
    below: list[int | str] = list(range(gpus))
    span = 1
    for at, each in enumerate(dimensions):
        span *= each.npus
        above: list[int | str] = [f"switch{at}-{gpu // span}" for gpu in range(gpus)]
        yield from (Link(a, b, each.rate_Bps, each.latency_ps) for a, b in zip(below, above, strict=True))
        below = above


def _named_layout(dimensions: list[_Dimension]) -> Keys | None:
    first = dimensions[0]
    if all(each.shape == "ring" and each[2:] == first[2:] for each in dimensions):
        layout: Keys = {"kind": "torus", "dims": [each.npus for each in dimensions]}
    elif len(dimensions) == 1:
        layout = {"kind": "single-tier" if first.shape == "switch" else "full-mesh"}
    else:
        return None
    return {"layout": layout, "link": link_keys(*first[2:])}


def convert(path: Path, text: str) -> Converted:
    document = read_document(path)
    given = list(_dimensions(document))
    dimensions = [each for each in given if each.npus > 1]
    if not dimensions:
        raise document.error("npus_count", "one NPU has no network; give 2 or more")
    gpus = math.prod(each.npus for each in dimensions)
    check_size(str(path), gpus, 0)
    check_size(str(path), gpus, round(gpus * sum(each.links_per_gpu for each in dimensions)))
    *inner, last = dimensions
    is_all_switches = all(each.shape == "switch" for each in dimensions)
    links = list((_tree if is_all_switches else _links)(dimensions, gpus))
    found = Converted("ASTRA-sim", gpus, {}, links, notes=[_DECIMAL])
    found.unused = [f"the key {key[:40]}" for key in document.data if key not in _KEYS][:10]
    if inner and last.shape == "switch":
        found.domain = domain = gpus // last.npus
        is_tree = len(inner) > 1 and all(each.shape == "switch" for each in inner)
        within = _named_layout(inner) or network_keys(list((_tree if is_tree else _links)(inner, domain)), domain)
        found.notes += ["the switches of a domain are a tree, with a link for each GPU at each level"] * is_tree
        found.networks = {"fabric": (within, "lossless"), "scale_out": (_named_layout([last]) or {}, "lossless")}
        found.notes.append("the last dimension is one switch for all GPUs, so traffic between rails needs no extra hop")
    else:
        found.networks = {"fabric": (_named_layout(dimensions) or network_keys(links, gpus), "lossless")}
    return found
