"""The fault schedule as the fast fidelity sees it: epochs in which links stay as they are, and transients between."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fabricsim.neighbours import from_neighbour
from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.network.fast.microbenchmark import Microbenchmark
from fabricsim.network.fast.profiles import Profiles
from fabricsim.network.fast.shortening import BUDGET_HOPS
from fabricsim.network.fast.tables import Tables
from fabricsim.packet.core.state import NEVER
from fabricsim.packet.hardware import LEAST_LOCK_LOSSES_PER_S, Hardware
from fabricsim.packet.link_errors import ErrorRates
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.layout import LeafSpine
from fabricsim.spec.library import Library
from fabricsim.spec.link import Link, Uplink
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.plane import Floats, Ints

# Packet runs in a row that may miss the links of a `corrupt` fault.
_MOST_MISSES = 16


def _without_errors(fabric: Fabric) -> dict[str, object]:
    """Runs that differ only in their error rates then share their tables."""

    def clean(link: Link) -> Link:
        return Link.model_construct(rate_Bps=link.rate_Bps, latency_ps=link.delay_ps, medium=link.medium)

    if not isinstance(fabric.layout, LeafSpine):
        return {"link": clean(fabric.link)}
    uplink = Uplink.model_construct(rate_Bps=fabric.links[1].rate_Bps, latency_ps=fabric.links[1].delay_ps)
    layout = fabric.layout.model_copy(update={"uplink": uplink, "uplink_rate_Bps": None})
    return {"link": clean(fabric.link), "layout": layout}


def _span_ps(fault: Fault) -> tuple[float, float]:
    """When it is in force. Routes take `detection` to leave a link that is down, and as long to return to it."""
    start_ps = fault.at_ps + (fault.detection_ps if fault.kind == "down" else 0)
    if fault.kind == "down" and (fault.duration_ps or math.inf) <= fault.detection_ps:
        return math.inf, math.inf
    return start_ps, start_ps + (fault.duration_ps or math.inf)


def _transients_ps(fault: Fault) -> list[tuple[float, float]]:
    """The spans in which links change under an operation, or drop frames that routes still send them."""
    blind_ps = min(fault.detection_ps, fault.duration_ps or math.inf) if fault.kind == "down" else 0
    end_ps = math.inf if fault.kind == "corrupt" else _span_ps(fault)[1]
    return [(fault.at_ps, fault.at_ps + blind_ps), (end_ps, end_ps)]


def _as_routes_see_them(hardware: Hardware) -> Iterator[tuple[Fault, Ints]]:
    """A slow or dirty link that routes leave is as good as down from then on."""
    for number, (fault, links) in enumerate(hardware.faults):
        if number not in hardware.steered:
            yield fault, links
            continue
        if fault.detection_ps:
            yield fault.model_copy(update={"duration_ps": fault.detection_ps}), links
        down = {"kind": "down", "at_ps": fault.at_ps + fault.detection_ps, "detection_ps": 0}
        yield fault.model_copy(update=down | dict.fromkeys(("rate_Bps", "ber", "frame_loss"))), links


class Epoch:
    """A stretch of time with these faults in force."""

    def __init__(self, schedule: "FaultSchedule", faults: Sequence[tuple[Fault, Ints]]) -> None:
        self._schedule = schedule
        wiring, groups = schedule.hardware.wiring, schedule.link_groups
        # Routes have left the links that are down, and stay on the others.
        settled = {"at_ps": 0, "duration_ps": None, "name": None}
        self.faults = tuple(
            f.model_copy(update=settled | {"detection_ps": 0 if f.kind == "down" else NEVER}) for f, _ in faults
        )
        rates_Bps, errors = groups.link_rate_Bps.copy(), np.array(ErrorRates.of(wiring, np.arange(wiring.links)))
        for fault, links in sorted(faults, key=lambda pair: pair[0].kind == "down"):
            if fault.kind == "errors":
                errors[:, links] = ErrorRates.of(wiring, links, fault)
            else:
                rates_Bps[links] = fault.rate_Bps or 0
        # The link groups on which the fault-free tables do not hold.
        self.mask = groups.mask(groups.total(np.abs(rates_Bps - groups.link_rate_Bps)))
        self.ps_per_byte = groups.ps_per_byte(rates_Bps)
        # What a byte takes on the slow links that each group's traffic may draw, and how many bytes one draw decides:
        # a connection's under ECMP, and else a stripe's.
        slow = np.flatnonzero((rates_Bps > 0) & (rates_Bps < groups.link_rate_Bps))
        slowest_ps = np.zeros(groups.count)
        np.maximum.at(slowest_ps, groups.alternatives[groups.of_link[slow]], PS_PER_S / rates_Bps[slow])
        self._slow_ps_per_byte, self.has_slow_links = slowest_ps[groups.alternatives], bool(len(slow))
        stripes_bytes = np.array([sizing.fabric.stripe_bytes for sizing in schedule.hardware.sizings])
        self._drawn_bytes = np.where(groups.hashed, np.inf, stripes_bytes[groups.network])
        # The part of its group's traffic that each link carries.
        carried = np.where(rates_Bps > 0, groups.link_rate_Bps, 0)
        self.link_share = carried / np.maximum(1, groups.total(carried))[groups.of_link]
        # For each network, the errors that a byte and a frame meet on each link group.
        rates = ErrorRates(*errors)
        per_frame, per_byte = (groups.total(each * self.link_share) for each in (rates.per_frame, rates.per_byte))
        self.hazards = np.array(
            [np.where(groups.network == n, [per_byte, per_frame], 0) for n in range(len(wiring.networks))]
        )
        self.lossy = bool(rates.per_frame.any() or rates.per_byte.any())
        # On each link group: how often one of its links loses lock, and for how long on the whole.
        self.lock_losses_per_s = groups.total(rates.lock_losses_per_s * (rates_Bps > 0))
        self.loses_lock = bool(self.lock_losses_per_s.max(initial=0) > LEAST_LOCK_LOSSES_PER_S)
        self.relock_ps = groups.total(rates.lock_losses_per_s * rates.relock_ps) / np.maximum(
            1e-300, self.lock_losses_per_s
        )

    def unlucky_ps(self, group_bytes: Floats, repeats: int) -> Floats:
        """For each row: by how much its time may differ if other bytes fall on a slow link than in the tables."""
        return np.asarray((np.minimum(group_bytes, repeats * self._drawn_bytes) * self._slow_ps_per_byte).max(axis=-1))

    @property
    def profiles(self) -> Profiles:
        return self._schedule.profiles_under(tuple(fault for fault in self.faults if fault.kind != "errors"))

    @cached_property
    def with_errors(self) -> Microbenchmark:
        return Microbenchmark(self._schedule.hardware.system).variant(faults=self.faults)


class FaultSchedule:
    """A system with its library and tables. It holds nothing of any one run, so that runs can share it."""

    def __init__(self, hardware: Hardware, library: Library, budget_hops: int = BUDGET_HOPS) -> None:
        self.hardware, self.library, self.budget_hops = hardware, library, budget_hops
        self.link_groups = LinkGroups(hardware.wiring)
        self.faults, self._by_library = list(_as_routes_see_them(hardware)), [self]
        self.profiles_under = functools.cache(self._profiles_under)
        self._epoch = functools.cache(lambda numbers: Epoch(self, [self.faults[number] for number in numbers]))
        self._transients = [
            (*span, self.mask_of(links)) for fault, links in self.faults for span in _transients_ps(fault)
        ]
        self._changes_ps = sorted({time_ps for *span, _ in self._transients for time_ps in span} | {math.inf})

    def with_library(self, library: Library) -> "FaultSchedule":
        """The same system, made once for each library."""
        if not (known := [each for each in self._by_library if each.library == library]):
            self._by_library.append(FaultSchedule(self.hardware, library, self.budget_hops))
        return (known or self._by_library)[-1]

    def _profiles_under(self, faults: tuple[Fault, ...]) -> Profiles:
        benchmark = Microbenchmark(self.hardware.system).variant(_without_errors, faults=faults)
        key = benchmark.topology, self.library, self.budget_hops
        return from_neighbour("tables", 2, key, lambda: Profiles(Tables(benchmark, self.library, self.budget_hops)))

    @property
    def fault_free(self) -> Tables:
        return self.profiles_under(()).tables

    def mask_of(self, links: Ints) -> int:
        """With their alternatives: the tables' paths are one draw of ECMP, and the run's another."""
        alternatives = self.link_groups.alternatives
        return LinkGroups.mask(np.isin(alternatives, alternatives[self.link_groups.of_link[links]]))

    def epoch_at(self, time_ps: float) -> Epoch:
        if not self.faults:
            return self._epoch(())
        spans = ((number, *_span_ps(fault)) for number, (fault, _) in enumerate(self.faults) if fault.kind != "corrupt")
        return self._epoch(tuple(number for number, start_ps, end_ps in spans if start_ps <= time_ps < end_ps))

    def next_change_ps(self, time_ps: int) -> float:
        return self._changes_ps[bisect.bisect_right(self._changes_ps, time_ps)]

    def next_transient_ps(self, mask: int, time_ps: int) -> float:
        """On these link groups. It is `time_ps` or earlier if one is under way."""
        starts = (start_ps for start_ps, end_ps, struck in self._transients if struck & mask and end_ps > time_ps)
        return min(starts, default=math.inf)


class ForcedErrors:
    """One run's `corrupt` faults: for each link, in how many frames one will be damaged."""

    def __init__(self, schedule: FaultSchedule) -> None:
        self._waiting = [pair for pair in schedule.faults if pair[0].kind == "corrupt"]
        self._of_link, self._misses = schedule.link_groups.of_link, 0
        self.exist, self.countdown = bool(self._waiting), np.zeros(len(self._of_link))

    def arm(self, time_ps: float) -> None:
        for fault, links in self._waiting:
            if fault.at_ps <= time_ps:
                self.countdown[links] = fault.skip_frames + 1
        self._waiting = [pair for pair in self._waiting if pair[0].at_ps > time_ps]

    def update(self, countdown: Floats, time_ps: float) -> bool:
        """Take what a packet run has left. Returns whether faults were given up on, as no traffic takes their links."""
        self._misses = self._misses + 1 if countdown.any() and np.allclose(countdown, np.ceil(self.countdown)) else 0
        self.arm(time_ps)
        self.countdown = countdown if self._misses < _MOST_MISSES else np.zeros_like(countdown)
        return self._misses == _MOST_MISSES

    def spared(self, group_frames: Floats, epoch: Epoch) -> int:
        """How many of these loads in a row pass before one may be struck. A group's links differ, hence the margin."""
        armed = np.flatnonzero(self.countdown)
        frames = group_frames[:, self._of_link[armed]] * epoch.link_share[armed]
        struck = ((frames > 0) & (frames.cumsum(axis=0) + frames + 1 >= self.countdown[armed])).any(axis=1)
        return int(struck.argmax()) if struck.any() else len(struck)

    def count(self, group_frames: Floats, epoch: Epoch) -> None:
        frames = group_frames[self._of_link] * epoch.link_share
        self.countdown = np.where(self.countdown > 0, np.maximum(1, self.countdown - frames), 0)
