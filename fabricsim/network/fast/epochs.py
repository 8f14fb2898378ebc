"""The fault schedule as the fast fidelity sees it: stretches of time in which the links stay as they are."""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fabricsim.network.fast.probe import Job, Probe
from fabricsim.network.fast.profiles import Profile, Profiles
from fabricsim.packet.fec import frame_loss, hazards
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.fabric import Fabric, LinkErrors
from fabricsim.spec.library import Library
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import format_time
from fabricsim.topology.plane import Floats, Ints

# From this frame loss up, resent frames are often lost again. Such errors stay in the packet runs.
FREQUENT_LOSS = 0.02
_SHOCK_BUDGET_HOPS = 200_000


def _is_frequent(fabric: Fabric, errors: LinkErrors) -> bool:
    return frame_loss(fabric.link, fabric.framing.max_payload_bytes, errors) >= FREQUENT_LOSS


def _without_rare_errors(fabric: Fabric) -> dict[str, object]:
    quiet = {"ber": None, "frame_loss": None, "fec": "none", "interleave": 1}
    return {} if _is_frequent(fabric, fabric.link) else {"link": fabric.link.model_copy(update=quiet)}


class Epoch:
    """`faults` are in force until `end_ps`."""

    def __init__(self, schedule: "Schedule", faults: Sequence[tuple[Fault, Ints]], end_ps: float) -> None:
        self._schedule, self.end_ps = schedule, end_ps
        wiring, bundles = schedule.hardware.wiring, schedule.bundles
        self.link_rate_Bps = bundles.link_rate_Bps.copy()
        link_hazards = np.zeros((wiring.links, 2))
        for network in wiring.networks:
            if not _is_frequent(network.fabric, network.fabric.link):
                link_hazards[network.links] = hazards(network.fabric.link, network.fabric.link)
        # What packet runs must have, as opposed to errors that are added afterwards.
        lasting, struck = [], np.zeros(wiring.links)
        for fault, links in sorted(faults, key=lambda pair: pair[0].kind == "down"):
            fabric = wiring.topology.fabrics[fault.network]
            if schedule.is_rare(fault):
                link_hazards[links] = hazards(fabric.link, fault)
                continue
            if fault.kind != "errors":
                self.link_rate_Bps[links] = fault.rate_Bps or 0
            lasting.append(fault.model_copy(update={"at_ps": 0, "duration_ps": None, "detection_ps": 0}))
            struck[links] = 1
        self._faults = tuple(lasting)
        self._struck_mask = bundles.mask(bundles.total(struck))
        self.ps_per_byte = bundles.ps_per_byte(self.link_rate_Bps)
        # The part of its bundle's bytes that each link carries.
        carried = bundles.link_rate_Bps * (self.link_rate_Bps > 0)
        self.link_share = carried / np.maximum(1, bundles.total(carried))[bundles.of_link]
        self.link_hazards: Floats = link_hazards.T * self.link_share
        self._bundle_hazards = [bundles.total(part) for part in self.link_hazards]
        self.lossy = bool(link_hazards.any())

    def profile(self, sound: Profile, exact: bool) -> Profile | None:
        """The operation under these faults. None if it must wait for them to end."""
        if not sound.mask & self._struck_mask:
            return sound
        profiles = self._schedule.profiles_under(self._faults)
        try:
            return (profiles.exact if exact else profiles.typical)(sound.operation)
        except SimulationError:
            if self.end_ps == math.inf:
                raise
            return None

    def expected_errors(self, profile: Profile) -> float:
        per_frame, per_byte = self._bundle_hazards
        return float(profile.bundle_frames @ per_frame + profile.bundle_bytes @ per_byte) if self.lossy else 0.0


class Schedule:
    def __init__(self, hardware: Hardware, library: Library, budget_hops: int) -> None:
        self.hardware, self._library, self._budget_hops = hardware, library, budget_hops
        self.probe = Probe(hardware.system).variant(_without_rare_errors, faults=())
        self.bundles = self.probe.bundles
        self.ps_per_byte = self.bundles.ps_per_byte(self.bundles.link_rate_Bps)
        self.sound = Profiles(self.probe, library, budget_hops)
        self._profiles = {self.probe.topology.faults: self.sound}
        faults = list(zip(hardware.topology.faults, hardware.wiring.fault_links, strict=True))
        self._lasting = [pair for pair in faults if pair[0].kind != "corrupt"]
        self._changes_ps = sorted({time_ps for fault, _ in self._lasting for time_ps in _span_ps(fault)} | {math.inf})
        self._epochs: dict[int, Epoch] = {}
        self.rewind()

    def rewind(self) -> None:
        """Start a run: `corrupt` faults strike once in each."""
        faults = zip(self.hardware.topology.faults, self.hardware.wiring.fault_links, strict=True)
        # Faults that lose frames at one moment, with their bundles.
        self._sudden = [(fault, self._mask(links)) for fault, links in faults if fault.kind in ("down", "corrupt")]

    @cached_property
    def warnings(self) -> list[str]:
        topology = self.hardware.topology
        frequent = any(_is_frequent(fabric, fabric.link) for fabric in topology.fabrics.values())
        frequent |= any(fault.kind == "errors" and not self.is_rare(fault) for fault in topology.faults)
        advice = "every run of an operation has the same errors; use --fidelity packet for their spread and timeouts"
        return [f"with {FREQUENT_LOSS:.0%} of frames or more lost, {advice}"] * frequent

    @cached_property
    def rare_losses(self) -> Floats:
        """Each network's highest chance of losing a full frame to the errors that packet runs leave out."""
        topology, found = self.hardware.topology, []
        for name, fabric in topology.fabrics.items():
            sources = [fabric.link, *(fault for fault in topology.faults if fault.network == name)]
            losses = [frame_loss(fabric.link, fabric.framing.max_payload_bytes, errors) for errors in sources]
            found.append(max(loss * (loss < FREQUENT_LOSS) for loss in losses))
        return np.array(found)

    def is_rare(self, fault: Fault) -> bool:
        return fault.kind == "errors" and not _is_frequent(self.hardware.topology.fabrics[fault.network], fault)

    def at(self, time_ps: int) -> Epoch:
        number = bisect.bisect_right(self._changes_ps, time_ps)
        if number not in self._epochs:
            faults = [pair for pair in self._lasting if pair[0].at_ps <= time_ps < _span_ps(pair[0])[1]]
            self._epochs[number] = Epoch(self, faults, self._changes_ps[number])
        return self._epochs[number]

    def worst(self, profile: Profile, start_ps: int, end_ps: int) -> Epoch:
        """The epoch of this span in which the operation would meet the most errors."""
        times_ps = [start_ps, *(int(time_ps) for time_ps in self._changes_ps if start_ps < time_ps <= end_ps)]
        return max(map(self.at, times_ps), key=lambda epoch: epoch.expected_errors(profile))

    def profiles_under(self, faults: tuple[Fault, ...]) -> Profiles:
        if faults not in self._profiles:
            self._profiles[faults] = Profiles(self.probe.variant(faults=faults), self._library, self._budget_hops)
        return self._profiles[faults]

    def shocks(self, mask: int, start_ps: int, end_ps: float) -> list[Fault]:
        """The faults that lose frames on these bundles at some time in this span, before routes avoid them."""
        return [
            fault
            for fault, struck in self._sudden
            if struck & mask and fault.at_ps < end_ps and (fault.kind == "corrupt" or start_ps < _blind_until_ps(fault))
        ]

    def shock(self, profile: Profile, fault: Fault, start_ps: int, end_ps: int) -> tuple[int, Floats]:
        """The time that losing frames to `fault` adds to a run of the operation over this span, and its counts.

        A packet run has the fault strike at the same point. What it would cost with no frame lost is already
        in the span, and is taken off.
        """
        _, job = profile.rung.trial.shortened(_SHOCK_BUDGET_HOPS, gpus=profile.operation.gpus, all_planes=True).run
        before = self.probe.run(job)
        late_ps = max(0, start_ps - fault.at_ps)
        at_ps = round(max(0, fault.at_ps - start_ps) * min(1, before.time_ps / max(1, profile.sample.time_ps)))
        shifted = {"at_ps": at_ps, "detection_ps": max(0, fault.detection_ps - late_ps)}
        if fault.duration_ps:
            shifted["duration_ps"] = max(1, fault.duration_ps - late_ps)
        try:
            struck = self.probe.variant(faults=(fault.model_copy(update=shifted),)).run(job)
        except SimulationError as error:
            what = f"a {profile.operation.name} that began at {format_time(start_ps)}"
            raise SimulationError(f"in {what}, counting from then, {error}") from None
        if fault.kind == "corrupt":
            self._pass_frames(fault, job, lost=bool((struck.counts - before.counts).any()))
        lost_ps = struck.time_ps - before.time_ps - max(0, end_ps - start_ps - profile.sample.time_ps)
        return max(0, round(lost_ps)), np.maximum(0, struck.counts - before.counts)

    def _pass_frames(self, fault: Fault, job: Job, lost: bool) -> None:
        """A `corrupt` fault is spent once it has struck, and until then has that many fewer frames to skip."""
        place = next(place for place, (each, _) in enumerate(self._sudden) if each is fault)
        if lost:
            del self._sudden[place]
        elif fault.skip_frames:
            links = self.probe.variant(faults=(fault,)).hardware.wiring.fault_links[0]
            skip_frames = max(0, fault.skip_frames - int(self.probe.link_frames(job)[links].max()))
            self._sudden[place] = (fault.model_copy(update={"skip_frames": skip_frames}), self._sudden[place][1])

    def _mask(self, links: Ints) -> int:
        return self.bundles.mask(np.bincount(self.bundles.of_link[links], minlength=self.bundles.count).astype(float))


def _span_ps(fault: Fault) -> tuple[float, float]:
    """Routes that left a link take as long to return to it."""
    length_ps = fault.duration_ps or math.inf
    noticed = fault.kind == "down" and length_ps > fault.detection_ps
    return fault.at_ps, fault.at_ps + length_ps + fault.detection_ps * noticed


def _blind_until_ps(fault: Fault) -> float:
    return min(fault.at_ps + fault.detection_ps, _span_ps(fault)[1])
