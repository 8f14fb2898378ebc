"""What fails and when, for one seed. A longer period adds events and changes none of the earlier ones.

Each part works for an exponential time, is down for its duration, and works again. All work at time 0.
Left out: wear, and failures that cause each other.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fabricsim.files.columns import Account
from fabricsim.spec.failures import Failure, PartKind
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S, ceil_div
from fabricsim.topology.fault_traces import FaultTrace, read_fault_trace
from fabricsim.topology.plane import Ints
from fabricsim.topology.wiring import Network, Wiring

SERVER_GPUS = 8
KINDS: tuple[PartKind, ...] = ("link", "switch", "gpu")
# A repair that ends later than a run's clock does is none.
_CLOCK_PS = 2**61
_DRAWN_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Source:
    """One way in which one kind of part fails."""

    name: str
    of: PartKind
    settings: Failure
    network: Network | None = None
    gpus: int = 1


class Part(NamedTuple):
    source: Source
    plane: int
    # In its plane, a link from the lower node to the higher, or a switch; or the first of its GPUs.
    number: int


class Event(NamedTuple):
    start_s: float
    end_s: float
    part: Part


def _cables(network: Network, medium: str | None) -> Ints:
    """The path from a GPU to a NIC that it shares is none."""
    plane = network.plane
    chosen = (plane.tail < plane.head) & (plane.roles[plane.head] != "nic")
    media = np.array([link.medium for link in network.fabric.links])[plane.is_uplink.astype(np.intp)]
    return np.flatnonzero(chosen & (media == medium if medium else True))


def _switches(network: Network) -> Ints:
    return np.flatnonzero(~np.isin(network.plane.roles, ("gpu", "nic")))


def _usual_name(failure: Failure, of: str) -> str:
    return " ".join(filter(None, ({"slow": "slow", "errors": "dirty"}.get(failure.kind), failure.medium, of)))


class _AtRate:
    def __init__(self, failure: Failure, name: str, networks: list[Network], gpus: int) -> None:
        assert failure.of and failure.mtbf_ps and failure.duration_ps
        self._failure = failure
        self._mtbf_s, self._duration_s = failure.mtbf_ps / PS_PER_S, failure.duration_ps / PS_PER_S
        groups: list[tuple[Source, int, Ints]] = []
        if failure.of == "gpu":
            together = failure.together or 1
            groups.append((Source(name, "gpu", failure, None, together), 1, np.arange(0, gpus, together)))
        for network in networks if failure.of != "gpu" else ():
            numbers = _cables(network, failure.medium) if failure.of == "link" else _switches(network)
            groups.append((Source(name, failure.of, failure, network), network.planes, numbers))
        self.sources = [source for source, _, numbers in groups if len(numbers)]
        self.parts = [
            Part(source, plane, number)
            for source, planes, numbers in groups
            for plane in range(planes)
            for number in numbers.tolist()
        ]

    def expected(self, until_s: float) -> float:
        return len(self.parts) * until_s / self._mtbf_s

    def events(self, random: np.random.Generator, until_s: float) -> Iterator[Event]:
        """One Poisson process for all parts, less the failures that strike a part which is already down."""
        variance, now_s, back_s = math.log1p(self._failure.cv**2), 0.0, dict[int, float]()
        while self.parts:
            starts_s = now_s + random.exponential(self._mtbf_s / len(self.parts), _DRAWN_AT_ONCE).cumsum()
            places = random.integers(len(self.parts), size=_DRAWN_AT_ONCE)
            lengths_s = self._duration_s * random.lognormal(-variance / 2, math.sqrt(variance), _DRAWN_AT_ONCE)
            for now_s, place, length_s in zip(starts_s.tolist(), places.tolist(), lengths_s.tolist(), strict=True):
                if now_s >= until_s:
                    return
                if now_s >= back_s.get(place, 0):
                    back_s[place] = now_s + length_s
                    yield Event(now_s, now_s + length_s, self.parts[place])


class _Recorded:
    """A trace of the pod's own servers is replayed as it is. From any other, each seed draws servers and a start."""

    def __init__(self, failure: Failure, trace: FaultTrace, network: Network, gpus: int) -> None:
        self._failure, self._network, self._gpus, self._length_s = failure, network, gpus, max(1.0, trace.length_s)
        self._size = min(gpus, failure.together or SERVER_GPUS)
        self._own, self._recorded = ceil_div(gpus, self._size), failure.servers or trace.servers
        self.is_sampled = failure.servers is not None or self._recorded > self._own
        kinds: dict[str, PartKind] = {"link": "link", "switch": "switch", "gpu": "gpu", "server": "gpu"}
        self._sources = {
            part: Source(
                f"{failure.name or 'recorded'} {part}",
                of,
                failure,
                None if of == "gpu" else network,
                self._size if part == "server" else 1,
            )
            for part, of in kinds.items()
            if failure.of in (None, of) and (of != "switch" or len(_switches(network)))
        }
        self._rows = [row for row in trace.rows if row.part in self._sources and row.end_s > row.start_s]
        self.sources = [source for part, source in self._sources.items() if any(r.part == part for r in self._rows)]

    def expected(self, until_s: float) -> float:
        if not self.is_sampled:
            return len(self._rows)
        return len(self._rows) * until_s / self._length_s * self._own / self._recorded

    def overrun(self, until_s: float) -> str | None:
        """A warning, if the period is longer than the trace, whose length is its last time."""
        left_s = self._length_s - (0 if self.is_sampled else (self._failure.start_ps or 0) / PS_PER_S)
        if not self._failure.file or until_s <= left_s:
            return None
        then = "so it is repeated, and may fail too often" if self.is_sampled else "and nothing more fails after that"
        return f"{self._failure.file.name} ends after {max(0, left_s) / 3600:.4g} h, {then}"

    def _part(self, name: str, server: int, choices: list[float]) -> Part | None:
        """Which of a server's GPUs or links failed is left to chance."""
        source, first, plane = self._sources[name], server * self._size, self._network.plane
        gpu = first + int(choices[0] * min(self._size, self._gpus - first))
        if source.of == "gpu":
            return Part(source, 0, first if name == "server" else gpu)
        if not plane.degree[gpu]:
            return None
        link = int(plane.first_link[gpu] + int(choices[1] * plane.degree[gpu]))
        if plane.roles[plane.head[link]] == "nic":
            link = int(plane.first_link[plane.head[link] + 1] - 1)
        number = int(plane.head[link]) if name == "switch" else min(link, int(plane.reverse[link]))
        return Part(source, int(choices[2] * self._network.planes), number)

    def events(self, random: np.random.Generator, until_s: float) -> Iterator[Event]:
        """A sampled trace is taken several times over by a larger pod, and by a longer period."""
        for first in range(0, self._own, self._recorded) if self.is_sampled else (0,):
            count = min(self._recorded, self._own - first)
            drawn = random.choice(self._recorded, count, replace=False).tolist() if self.is_sampled else range(count)
            own = {recorded: first + place for place, recorded in enumerate(drawn)}
            offset_s = random.uniform(0, self._length_s) if self.is_sampled else 0.0
            if self._failure.start_ps is not None:
                offset_s = self._failure.start_ps / PS_PER_S % (self._length_s if self.is_sampled else math.inf)
            laps = math.ceil((offset_s + until_s) / self._length_s) if self.is_sampled else 1
            rows = [row for row in self._rows if row.server in own]
            for row, choices in zip(rows, random.random((len(rows), 3)).tolist(), strict=True):
                part = self._part(row.part, own[row.server], choices)
                for lap in range(laps):
                    start_s, end_s = (time_s + lap * self._length_s - offset_s for time_s in row[1:3])
                    if part and start_s < until_s and end_s > 0:
                        yield Event(max(0.0, start_s), end_s, part)


class Failures:
    """The topology's `failures`, ready to be drawn for any seed."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._entries, self.account = wiring, list[_AtRate | _Recorded](), Account()
        failures = wiring.topology.failures
        names = Counter(each.name or _usual_name(each, each.of or "") for each in failures)
        for number, failure in enumerate(failures):
            networks = [each for each in wiring.networks if failure.network in (None, each.name)]
            if not networks:
                problem = "there is one domain, so no scale-out network; remove this"
                raise wiring.system.document.error(f"failures.{number}.network", problem)
            name = failure.name or _usual_name(failure, failure.of or "")
            name = f"{name} ({number})" if names[name] > 1 and not failure.name else name
            self._entries.append(self._entry(number, failure, name, networks))
        self.sources = [source for entry in self._entries for source in entry.sources]

    def _entry(self, number: int, failure: Failure, name: str, networks: list[Network]) -> _AtRate | _Recorded:
        topology = self._wiring.topology
        if not failure.file:
            at_rate = _AtRate(failure, name, networks, topology.gpus)
            if not at_rate.parts and not failure.medium:
                self.account.warnings.append(f"failures.{number}: {topology.name} has no {failure.of}, so none fails")
            return at_rate
        trace = read_fault_trace(failure.file, failure.columns)
        self.account.add(trace.account)
        if failure.servers and failure.servers < trace.servers:
            problem = f"{failure.file.name} has servers up to number {trace.servers - 1}; give {trace.servers} or more"
            raise self._wiring.system.document.error(f"failures.{number}.servers", problem)
        # Records come from scale-out networks, so that is where their links are if there is one.
        recorded = _Recorded(failure, trace, networks[-1], topology.gpus)
        if recorded.is_sampled and not failure.servers:
            self.account.warnings.append(
                f"failures.{number}: {failure.file.name} names {trace.servers:,} servers; if it covers more that never "
                "failed, give their total as `servers`, or failures are too frequent"
            )
        return recorded

    def expected(self, until_s: float) -> float:
        """About how many events must be drawn for this period."""
        return sum(entry.expected(until_s) for entry in self._entries)

    def overruns(self, until_s: float) -> list[str]:
        """Warnings of the traces that are shorter than this period."""
        return [note for entry in self._entries if isinstance(entry, _Recorded) and (note := entry.overrun(until_s))]

    def draw(self, seed: int, until_s: float) -> list[Event]:
        """In order of time. Each kind of part has its own numbers, so fabrics with as many GPUs lose the same ones."""
        events, seen = list[Event](), Counter[int]()
        for failure, entry in zip(self._wiring.topology.failures, self._entries, strict=True):
            kind = len(KINDS) if failure.file or not failure.of else KINDS.index(failure.of)
            seen[kind] += 1
            events += entry.events(np.random.default_rng([seed, 2**32 - 3, kind, seen[kind]]), until_s)
        return sorted(events, key=lambda event: event.start_s)

    def faults(self, part: Part, start_s: float = 0.0, end_s: float = math.inf) -> list[Fault]:
        """As they would be listed."""
        source, settings = part.source, part.source.settings
        at_ps, ends = round(start_s * PS_PER_S), end_s * PS_PER_S < _CLOCK_PS
        keys: dict[str, Any] = {"name": source.name, "at_ps": at_ps, "detection_ps": settings.detection_ps}
        keys["duration_ps"] = max(1, round(end_s * PS_PER_S) - at_ps) if ends else None
        if source.network is None:
            gpus = range(part.number, min(self._wiring.topology.gpus, part.number + source.gpus))
            return [Fault.model_construct(node=f"gpu{gpu}", crash=True, **keys) for gpu in gpus]
        keys |= {name: getattr(settings, name) for name in ("kind", "rate_Bps", "ber", "frame_loss")}
        plane, link = source.network.plane, part.number
        if source.of == "switch":
            keys["node"] = plane.names[part.number]
        else:
            keys["link"] = plane.names[plane.tail[link]], plane.names[plane.head[link]]
            keys["cable"] = int((plane.head[plane.first_link[plane.tail[link]] : link] == plane.head[link]).sum())
        return [Fault.model_construct(network=source.network.name, plane=part.plane, **keys)]
