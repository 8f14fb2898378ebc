"""What an operation costs alone: from a packet run of its own, or from runs of its kind at nearby sizes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fabricsim.collectives.choice import Choice, choose
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.plan import Plan
from fabricsim.collectives.planner import make_plan
from fabricsim.network.fast.bundles import Bundles
from fabricsim.network.fast.cache import cached, code_version, digest
from fabricsim.network.fast.incast import Incasts
from fabricsim.network.fast.probe import DELIVERED, PAYLOAD, WIRE, Probe, Sample
from fabricsim.network.fast.shortening import Trial
from fabricsim.network.fast.traffic import Traffic, tally
from fabricsim.network.interface import Cost
from fabricsim.spec.library import Library
from fabricsim.topology.plane import Floats

# Uneven operations rarely recur, so each gets a run of its own only up to about this many packets.
_OWN_RUN_PACKETS = 2_000
# Even ones do until a kind has shown this many sizes.
_OWN_RUN_SIZES = 64
_REMEMBERED = 4096
_CACHED_DRAW_MEMBERS = 64
_MOST_STEPS = 40
_NO_BUDGET_HOPS = 2**60


class Rung:
    """One plan that is measured."""

    def __init__(self, probe: Probe, plan: Plan, home: tuple[int, ...], traffic_class: str, budget_hops: int) -> None:
        hardware = probe.hardware
        self.trial = Trial(probe, plan, home, traffic_class, budget_hops)
        self.traffic = Traffic(tally(plan, home, hardware), home, hardware)


@dataclass(frozen=True, eq=False)
class Profile:
    """An operation alone. `sample` leaves out the launch and the tail, and has its loads at `rung`'s GPUs."""

    operation: Operation
    choice: Choice
    sample: Sample
    # The measured plan that is most like it.
    rung: Rung
    # Its own, where that differs in shape from the rung's.
    traffic: Traffic | None = None

    @cached_property
    def cost(self) -> Cost:
        choice, counts = self.choice, self.sample.counts
        time_ps = choice.launch_ps + round(self.sample.time_ps) + choice.tail_ps
        library_ps = min(time_ps, choice.library_ps)
        return Cost(choice.algorithm, time_ps, library_ps, round(counts[PAYLOAD]), round(counts[WIRE]))

    @cached_property
    def bundle_bytes(self) -> Floats:
        return self._placed(self.sample.bundle_bytes)

    @cached_property
    def bundle_frames(self) -> Floats:
        return self._placed(self.sample.bundle_frames)

    @cached_property
    def mask(self) -> int:
        return Bundles.mask(self.bundle_bytes)

    def _placed(self, load: Floats) -> Floats:
        trial = self.rung.trial
        if self.traffic:
            load = self.traffic.redistributed(load, trial.probe.bundles)
        return trial.probe.bundles.moved(load, trial.gpus, self.operation.gpus)


Ladder = Callable[[int], Rung]


class Profiles:
    """The operations of one library on one system. A ladder is a kind of operation at sizes a factor of 2 apart."""

    def __init__(self, probe: Probe, library: Library, budget_hops: int) -> None:
        self.probe, self.library, self.budget_hops = probe, library, budget_hops
        self.exact = functools.lru_cache(_REMEMBERED)(lambda operation: self._noted(self._exact(operation)))
        self.typical = functools.lru_cache(_REMEMBERED)(lambda operation: self._noted(self._typical(operation)))
        self.incasts = Incasts(probe.hardware)
        self._home = functools.cache(lambda gpus: gpus if probe.topology.faults else probe.bundles.home(gpus))
        self._ladders: dict[object, Ladder] = {}
        self._own_rungs: dict[object, dict[int, Rung]] = {}

    def _noted(self, profile: Profile) -> Profile:
        at_home = replace(profile.operation, gpus=profile.rung.trial.gpus)
        self.incasts.note(at_home, profile.traffic or profile.rung.traffic)
        return profile

    def _exact(self, operation: Operation) -> Profile:
        """For operations that run once or a few times: their own size and routing count."""
        home = self._home(operation.gpus)
        at_home, routing = replace(operation, gpus=home), operation.routing
        choice = self._choose(at_home)
        if routing is None and operation.bytes_between is None:
            rungs = self._own_rungs.setdefault((replace(at_home, size_bytes=0), choice.key), {})
            if operation.size_bytes not in rungs:
                if len(rungs) >= _OWN_RUN_SIZES:
                    return self.typical(operation)
                rung = self._rung(at_home, choice)
                whole = self.incasts.afford(at_home, rung.traffic)
                rungs[operation.size_bytes] = self._rung(at_home, choice, whole=True) if whole else rung
            rung = rungs[operation.size_bytes]
            return Profile(operation, choice, rung.trial.sample, rung)
        if routing is None or operation.bytes_between is not None:
            own = self._rung(at_home, choice)
            traffic = own.traffic
        else:
            own, traffic = None, self._drawn_traffic(at_home, choice)
        whole = self.incasts.afford(at_home, traffic)
        if whole or traffic.packets <= _OWN_RUN_PACKETS:
            own = own if own and not whole else self._rung(at_home, choice, whole)
            return Profile(operation, choice, own.trial.sample, own, traffic)
        if own:
            ladder, step, lowest = self._ladder_like(own, operation, choice), 0, -_MOST_STEPS
        elif routing:
            ladder = self._ladder(replace(operation, routing=replace(routing, seed=0)), choice)
            step, lowest = routing.tokens.bit_length() - 1, -1
        sample, rung = _at_load(ladder, step, lowest, traffic.busiest_ps, traffic.total_bytes)
        return Profile(operation, choice, sample._replace(finish_ps=traffic.finish_ps(sample)), rung, traffic)

    def _drawn_traffic(self, operation: Operation, choice: Choice) -> Traffic:
        """Cached, since drawing a large routing takes longer than all else in a warm run."""
        hardware, topology = self.probe.hardware, self.probe.topology

        def draw() -> Floats:
            return tally(make_plan(operation, self.library, topology, choice), operation.gpus, hardware)

        if len(operation.gpus) < _CACHED_DRAW_MEMBERS:
            return Traffic(draw(), operation.gpus, hardware)
        version = code_version(("collectives/*.py", "network/fast/traffic.py"))
        key = digest(version, repr(operation), choice.key, topology.domain_gpus, topology.domains)
        return Traffic(cached(key, draw), operation.gpus, hardware)

    def _typical(self, operation: Operation) -> Profile:
        """For operations that come in many sizes: between the two nearest rungs, with no plan of their own."""
        routing = operation.routing
        size = routing.tokens if routing else operation.size_bytes
        if operation.bytes_between is not None:
            return self.exact(operation)
        if (home := self._home(operation.gpus)) != operation.gpus:
            return replace(self.typical(replace(operation, gpus=home)), operation=operation)
        choice = self._choose(operation)
        ladder, step = self._ladder(operation, choice), size.bit_length() - 1
        above = size / 2**step - 1 if size else 0
        rungs = [ladder(step), ladder(step + 1)] if above else [ladder(step)]
        weights = [1 - above, above][: len(rungs)]
        if routing and size and routing.peak_tokens > size:
            busiest_ps, mean_ps, total_bytes = np.dot(weights, [rung.traffic.summary for rung in rungs])
            busiest_ps = max(busiest_ps, mean_ps * routing.peak_tokens / size)
            return Profile(operation, choice, *_at_load(ladder, step, -1, busiest_ps, total_bytes))
        return Profile(operation, choice, Sample.blend([rung.trial.sample for rung in rungs], weights), rungs[0])

    def _choose(self, operation: Operation) -> Choice:
        return choose(operation, self.library, self.probe.topology)

    def _rung(self, operation: Operation, choice: Choice, whole: bool = False) -> Rung:
        plan = make_plan(operation, self.library, self.probe.topology, choice)
        budget_hops = _NO_BUDGET_HOPS if whole else self.budget_hops
        return Rung(self.probe, plan, operation.gpus, operation.traffic_class, budget_hops)

    def _ladder(self, operation: Operation, choice: Choice) -> Ladder:
        """Rung `n` has 2^n bytes, or that many tokens; rung -1 has none."""
        routing, home = operation.routing, self._home(operation.gpus)

        def sized(size: int) -> Operation:
            if routing:
                return replace(operation, gpus=home, routing=replace(routing, tokens=size, peak_tokens=0))
            return replace(operation, gpus=home, size_bytes=size)

        key = (sized(0), choice.key)
        if key not in self._ladders:
            self._ladders[key] = functools.cache(lambda step: self._rung(sized(int(2**step)), choice))
        return self._ladders[key]

    def _ladder_like(self, own: Rung, operation: Operation, choice: Choice) -> Ladder:
        """Recorded traffic: multiples of the first that the run met with this shape."""
        trial = own.trial
        key = (operation.name, trial.gpus, operation.traffic_class, choice.key, own.traffic.shape)
        if key not in self._ladders:
            self._ladders[key] = functools.cache(
                lambda step: Rung(
                    self.probe, trial.plan.shortened(2.0**step), trial.gpus, operation.traffic_class, self.budget_hops
                )
            )
        return self._ladders[key]


def _at_load(ladder: Ladder, step: int, lowest: int, busiest_ps: float, total_bytes: float) -> tuple[Sample, Rung]:
    """The ladder's time where its busiest GPU has this load, and its counts for this many bytes."""
    while step > lowest and ladder(step).traffic.busiest_ps > busiest_ps:
        step -= 1
    while step < _MOST_STEPS and ladder(step + 1).traffic.busiest_ps <= busiest_ps > 0:
        step += 1
    low, high = ladder(step), ladder(step + 1)
    above = max(0.0, busiest_ps - low.traffic.busiest_ps) / max(1, high.traffic.busiest_ps - low.traffic.busiest_ps)
    rungs, weights = ([low, high], [1 - above, above]) if above else ([low], [1.0])
    sample = Sample.blend([rung.trial.sample for rung in rungs], weights)
    payload_bytes = sample.counts[PAYLOAD] + total_bytes - np.dot(weights, [r.traffic.total_bytes for r in rungs])
    share = payload_bytes / max(1, sample.counts[PAYLOAD])
    counts = sample.counts * share
    counts[[PAYLOAD, DELIVERED]] = math.floor(payload_bytes + 0.5)
    loads = {"bundle_bytes": sample.bundle_bytes * share, "bundle_frames": sample.bundle_frames * share}
    return sample._replace(counts=counts, **loads), rungs[round(above)]
