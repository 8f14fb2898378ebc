"""The assumed inputs of a comparison, and which topologies share each one's draw.

A draw that only one side got would show as a gap between fabrics, though it is none. So the workload, the GPU and
whatever else the topologies have equal by design are drawn once for all. So is a value that they assume for the same
reason over the same range, as when they extend one file. The rest are each fabric's own.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fabricsim.results.uncertainty import NotDrawn
from fabricsim.spec.document import RangedSource, dotted
from fabricsim.spec.scenario import Scenario
from fabricsim.study.like_for_like import ACCELERATOR, BANDWIDTH, ERROR_RATE, GPUS, held_equal
from fabricsim.study.parameters import parameters_of
from fabricsim.study.ranges import Range, range_of, value_at

_STORE_SIZE = "store size"
_EQUAL_BY_KEY = {
    "gpus": GPUS,
    "fabric.link.rate": BANDWIDTH,
    "fabric.layout.planes": BANDWIDTH,
    "fabric.link.ber": ERROR_RATE,
    "fabric.link.frame_loss": ERROR_RATE,
    "fabric.endpoint.store_size": _STORE_SIZE,
}


@dataclass(frozen=True)
class Target:
    """A key of one topology's scenario that a draw sets."""

    place: int
    key: str
    range: Range
    source: str
    # Its stated value over that of `range`, where it follows another topology's.
    scale: float = 1

    def value(self, quantile: float) -> Any:
        value = self.range.at(quantile)
        return self.range.text(value if self.scale == 1 else value * self.scale)


@dataclass(frozen=True)
class Assumption:
    """One random quantile, which sets all its targets."""

    # It seeds the draws, so neither the topologies' names nor their order change them.
    identity: str
    targets: list[Target]


def _is_idle(scenario: Scenario, key: str) -> bool:
    topology = scenario.topology
    if key.endswith("endpoint.store_size") and key.partition(".")[0] in topology.fabrics:
        return bool(getattr(topology, key.partition(".")[0]).endpoint.access != "store")
    return key.startswith("scale_out.") and len(topology.fabrics) == 1


def _targets(place: int, scenario: Scenario, fixed: Collection[str]) -> Iterator[Target]:
    """A value that was set has lost its range. A choice of a whole part, such as `framing`, would undo one."""
    for prefix, spec, document in scenario.parts:
        for parts, source in document.sources.items():
            key = prefix + dotted(parts)
            is_fixed = any(f"{each}.".startswith(f"{key}.") for each in fixed)
            if not is_fixed and not _is_idle(scenario, key) and (found := range_of(spec, document, parts)):
                yield Target(place, key, found, str(source))


def _identity(target: Target) -> str:
    parts = target.key.split(".")
    own = parts[2:] if parts[0] == "jobs" else parts
    if own[0] in ("library", "libraries") and ":" in target.source:
        # Where one protocol ends the next begins, so limits that cite one source must move together.
        return repr(("library", own[-1].removeprefix("min_").removeprefix("max_"), target.source))
    return repr((own, target.source, target.range.stated, target.range.values))


def _alike(scenarios: Sequence[Scenario]) -> list[dict[str, object]]:
    """A fabric that issues no stores has their size in common with none."""
    endpoints = [scenario.topology.fabric.endpoint for scenario in scenarios]
    return [
        held_equal(scenario) | {_STORE_SIZE: endpoint.store_size_bytes if endpoint.access == "store" else object()}
        for scenario, endpoint in zip(scenarios, endpoints, strict=True)
    ]


def _kept_equal(ranged: list[Target], places: list[int], what: str, scenarios: Sequence[Scenario]) -> list[Target]:
    """One draw for all of `places`, or none where no draw would keep them equal.

    Doubt about the GPU holds for every fabric that has it. A link's figure that has no range is taken as known.
    """
    if len(ranged) < len(places) and what not in (ACCELERATOR, _STORE_SIZE):
        return []
    first, *others = sorted(ranged, key=lambda target: (target.range.stated or 0, _identity(target)))
    common: Range | None = first.range
    for other in others:
        common = common and common.shared_with(other.range)
    if common is None:
        return []
    stated = [value_at(scenarios[place].topology, first.key.split(".")) for place in places]
    scales = [found[1] / common.stated if found and common.stated else 1 for found in stated]
    return [replace(first, place=place, range=common, scale=scale) for place, scale in zip(places, scales, strict=True)]


def _without_range(scenario: Scenario) -> Iterator[str]:
    """A topology's counts are its design, and a workload's values are the question, so neither is missed."""
    sources = {dotted(key): source for key, source in scenario.system.document.sources.items()}
    for key, parameter in parameters_of(scenario.topology).items():
        source = sources.get(key, "")
        is_plain = source.startswith("assumed") and not isinstance(source, RangedSource)
        if is_plain and not parameter.is_count and not _is_idle(scenario, key):
            yield key


def assumptions(
    scenarios: Sequence[Scenario], names: Sequence[str], fixed: Collection[str]
) -> tuple[list[Assumption], list[NotDrawn]]:
    """What is drawn, and what is assumed but stays as stated. `fixed` are the keys that the user set."""
    targets = [target for place, scenario in enumerate(scenarios) for target in _targets(place, scenario, fixed)]
    alike = _alike(scenarios)
    groups: dict[str, list[Target]] = {}
    stay: dict[tuple[str, str], list[int]] = {}
    for target in targets:
        own = [each.key for each in targets if each.place == target.place]
        what = ACCELERATOR if target.key.startswith("accelerator.") else _EQUAL_BY_KEY.get(target.key, "")
        places = [place for place, each in enumerate(alike) if what and each[what] == alike[target.place][what]]
        if whole := next((key for key in own if target.key.startswith(f"{key}.")), None):
            stay.setdefault((target.key, f"it is part of {whole}, which is drawn whole"), []).append(target.place)
        elif len(places) < 2:
            groups.setdefault(_identity(target), []).append(target)
        elif shared := _kept_equal(
            [each for each in targets if each.key == target.key and each.place in places], places, what, scenarios
        ):
            group = groups.setdefault(_identity(shared[0]), [])
            group += [each for each in shared if each not in group]
        else:
            why = f"the topologies have the same {what}, and not all of them allow another"
            stay.setdefault((target.key, why), []).append(target.place)
    drawn = {(target.place, target.key) for group in groups.values() for target in group}
    for place, scenario in enumerate(scenarios):
        for key in _without_range(scenario):
            if (place, key) not in drawn:
                stay.setdefault((key, "it has no entry under `ranges`"), []).append(place)
    not_drawn = [NotDrawn(key, [names[place] for place in places], why) for (key, why), places in stay.items()]
    return [Assumption(identity, group) for identity, group in sorted(groups.items())], not_drawn
