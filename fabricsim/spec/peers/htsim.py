"""htsim's fat tree (`.topo`): a header, then for each of 2 or 3 tiers its switches and the links below them."""

from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from fabricsim.spec.errors import InputError
from fabricsim.spec.peers.wiring import Converted, Link, check_size, network_keys, whole_number, words_by_line
from fabricsim.spec.units import PS_PER_NS, format_time

MAX_LINES = 1000

_HEADER = -1
# None where the key is needed.
_HEADER_KEYS: dict[str, int | None] = dict.fromkeys(["nodes", "tiers", "podsize"])
_TIER_KEYS: dict[str, int | None] = dict.fromkeys(
    ["downlink_speed_gbps", "downlink_latency_ns", "radix_down", "radix_up"]
)
_TIER_KEYS |= {"bundle": 1, "switch_latency_ns": 0, "oversubscribed": 1}


class _Settings:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.unused = path, dict[str, None]()
        self._values: dict[tuple[int, str], int] = {}
        if len(lines := list(islice(words_by_line(text), MAX_LINES + 1))) > MAX_LINES:
            raise InputError(f"{path}: passes the limit of {MAX_LINES:,} lines for a fat tree; check the file")
        tier = _HEADER
        for number, (word, *rest) in lines:
            key, place = word.lower(), f"{path}:{number}: {word[:40]}"
            if key == "tier":
                tier = whole_number(" ".join(rest), place)
            elif key not in (_HEADER_KEYS if tier == _HEADER else _TIER_KEYS):
                self.unused[word[:40]] = None
            elif (tier, key) in self._values:
                raise InputError(f"{place}: is given twice; keep one")
            else:
                self._values[tier, key] = whole_number(" ".join(rest), place, 0 if key.endswith("_ns") else 1)
        self.unused |= {f"Tier {tier}": None for tier, _ in self._values if tier >= self.get("tiers")}

    def error(self, key: str, tier: int, problem: str) -> InputError:
        return InputError(f"{self.path}: {'' if tier == _HEADER else f'Tier {tier}: '}{key.capitalize()}: {problem}")

    def get(self, key: str, tier: int = _HEADER) -> int:
        if (value := self._values.get((tier, key), (_HEADER_KEYS | _TIER_KEYS)[key])) is None:
            raise self.error(key, tier, "missing; add this line")
        return value

    def over(self, key: str, tier: int, by: str, by_tier: int) -> int:
        quotient, left = divmod(self.get(key, tier), self.get(by, by_tier))
        if left:
            raise self.error(key, tier, f"must be a multiple of {by.capitalize()}, {self.get(by, by_tier)}; change one")
        return quotient


def convert(path: Path, text: str) -> Converted:
    given = _Settings(path, text)
    gpus, tiers = given.get("nodes"), given.get("tiers")
    if tiers not in (2, 3):
        raise given.error("tiers", _HEADER, f"{tiers} is not a choice; give 2 or 3")
    pods, leaves = given.over("nodes", _HEADER, "podsize", _HEADER), given.over("podsize", _HEADER, "radix_down", 0)
    if tiers == 2 and pods > 1:
        raise given.error("podsize", _HEADER, f"two tiers are one pod; give {gpus}")
    if given.get("bundle", 0) > 1:
        raise given.error("bundle", 0, "a host has one link; remove this line")
    spines = given.over("radix_up", 0, "bundle", 1)
    cores = given.over("radix_up", 1, "bundle", 2) if tiers == 3 else 0
    uplinks = pods * (leaves * given.get("radix_up", 0) + spines * cores * given.get("bundle", 2))
    check_size(str(path), gpus, gpus + uplinks)
    notes = []
    for tier, below in zip(range(1, tiers), (leaves, pods), strict=False):
        if (ports := below * given.get("bundle", tier)) != given.get("radix_down", tier):
            # Only where speeds differ does htsim accept a radix that its own wiring does not have.
            if len({given.get("downlink_speed_gbps", each) for each in range(tiers)}) == 1:
                raise given.error("radix_down", tier, f"the tier below needs {ports}; correct it, or give its Bundle")
            given.unused[f"Tier {tier}'s Radix_Down, where {ports} links arrive"] = None
    switch_ps = [given.get("switch_latency_ns", tier) * PS_PER_NS for tier in range(tiers)]
    if len(set(switch_ps)) > 1:
        notes.append(
            "a switch's latency above the lowest tier's is added to its links, half on the way in and half out"
        )
    halves_ps = [(each - min(switch_ps)) // 2 for each in switch_ps]

    def bundle(tier: int, below: int | str, above: str) -> Iterator[Link]:
        latency_ps = given.get("downlink_latency_ns", tier) * PS_PER_NS + sum(halves_ps[max(0, tier - 1) : tier + 1])
        link = Link(below, above, given.get("downlink_speed_gbps", tier) * 1e9 / 8, latency_ps)
        return (link for _ in range(given.get("bundle", tier)))

    links = [link for gpu in range(gpus) for link in bundle(0, gpu, f"leaf{gpu // given.get('radix_down', 0)}")]
    for pod, place in product(range(pods), range(spines)):
        spine = f"spine{pod * spines + place}"
        links += [link for leaf in range(leaves) for link in bundle(1, f"leaf{pod * leaves + leaf}", spine)]
        links += [link for core in range(cores) for link in bundle(2, spine, f"core{place + core * spines}")]
    keys = network_keys(links, gpus) | {"switch": {"latency": format_time(min(switch_ps), 12)}}
    return Converted("htsim", gpus, {"fabric": (keys, "roce")}, links, notes=notes, unused=list(given.unused)[:10])
