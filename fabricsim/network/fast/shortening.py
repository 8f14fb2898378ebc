"""The cost of a plan of any size, from packet runs that each stay within a budget of hops.

A plan that is too large runs on one plane, then with fewer rounds, then with smaller messages. The
time that the missing rounds and bytes would add comes from a second run with half as many.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabricsim.collectives.plan import Plan
from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.microbenchmark import DELIVERED, PAYLOAD, TIMEOUTS, Microbenchmark, PacketJob, Sample
from fabricsim.network.fast.single_plane import one_plane
from fabricsim.network.lowering import lower

BUDGET_HOPS = 400_000
# A pipeline is linear in its size only once its chunks are long. It has few connections, so its hops are cheap.
_PIPELINE_BUDGETS = 4
# Whole turns round a server of 8 GPUs, also when halved, so that a ring's slow hops keep their share.
_ROUNDS_STEP = 16
# A phase with less than this of the largest one's bytes has no say in how the plan is cut.
_MINOR_SHARE = 0.05
_UNPACKED_STORES = 2


class Cut(NamedTuple):
    """The part of a plan that runs: on one plane or all, at most `rounds` of a phase, messages times `scale`."""

    single_plane: bool
    rounds: int
    scale: float = 1.0


class _Major(NamedTuple):
    """A phase's usual message and how many a sender has, on the network that it mostly uses."""

    size_bytes: float
    fan: float
    planes: int
    packet_bytes: int
    stripe_bytes: int

    @property
    def fills_planes(self) -> bool:
        return self.size_bytes * self.fan >= self.planes * self.stripe_bytes

    @property
    def padding(self) -> float:
        """A sender is as slow as the plane that is dealt the first of its last stripes."""
        deals, rest_bytes = divmod(self.size_bytes * self.fan, self.planes * self.stripe_bytes)
        return (
            self.planes * (deals * self.stripe_bytes + min(rest_bytes, self.stripe_bytes)) / self.size_bytes / self.fan
        )


def _capped(plan: Plan, rounds: int, halved: int = 0) -> Plan:
    """Phases whose `repeat` is `halved` get half the rounds."""
    repeats = (min(phase.repeat, rounds // 2 if phase.repeat == halved else rounds) for phase in plan.phases)
    return replace(plan, phases=tuple(replace(p, repeat=r) for p, r in zip(plan.phases, repeats, strict=True)))


class Shortened:
    """A plan, placed on GPUs of a system and cut down to a budget."""

    def __init__(
        self,
        benchmark: Microbenchmark,
        plan: Plan,
        gpus: tuple[int, ...],
        traffic_class: str,
        budget_hops: int,
        all_planes: bool,
    ) -> None:
        self._benchmark, self._plan, self._gpus, self._traffic_class = benchmark, plan, gpus, traffic_class
        self._estimator = CostEstimator(benchmark.hardware)
        self._longest = max((phase.repeat for phase in plan.phases), default=1)
        self._jobs: dict[tuple[Cut, int], PacketJob] = {}
        self._cut, self._second_scale = self._choose_cut(
            budget_hops, may_sample=not (all_planes or benchmark.topology.faults)
        )

    @property
    def job(self) -> PacketJob:
        """As much of the plan as fits in one run."""
        return self._job(self._cut)

    @property
    def is_whole(self) -> bool:
        return self._cut == Cut(False, self._longest)

    @property
    def is_single_plane(self) -> bool:
        return self._cut.single_plane

    def measure(self) -> Sample:
        cut = self._cut
        if cut.scale == 1:
            return self._all_rounds(cut)
        samples = [self._all_rounds(cut._replace(scale=scale)) for scale in (cut.scale, self._second_scale)]
        padded = np.mean([phase.padding for phase in self._major_phases()])
        if self._plan.chunks > 1:
            # Filling a pipeline waits for the fullest plane, and a full one evens them out.
            padded = (padded + 1) / 2
        weights = ((scale - self._second_scale) / (cut.scale - self._second_scale) for scale in (1, float(padded)))
        sample, timed = (Sample.blend(samples, [weight, 1 - weight]) for weight in weights)
        if any(each.counts[TIMEOUTS] for each in samples):
            sample = timed = self._past_timeouts(samples[0], cut.scale)
        # Rounded sizes must not show in the totals.
        sample.counts[[PAYLOAD, DELIVERED]] = sum(
            weight * self._estimator.payload_bytes(self._job(Cut(False, cut.rounds), halved).graph).sum()
            for halved, weight in self._round_weights(cut.rounds).items()
        )
        return sample._replace(time_ps=timed.time_ps, finish_ps=timed.finish_ps)

    def _past_timeouts(self, run: Sample, scale: float) -> Sample:
        """A line through two runs would multiply their luck, so the missing bytes add only their wire time."""
        link_groups = self._benchmark.link_groups
        wire_ps = float((run.group_bytes * link_groups.ps_per_byte(link_groups.link_rate_Bps)).max())
        more_ps, counts = wire_ps * (1 / scale - 1), run.counts / scale
        counts[TIMEOUTS] = run.counts[TIMEOUTS]
        loads = run.group_bytes / scale, run.group_frames / scale
        return Sample(run.time_ps + more_ps, run.finish_ps + more_ps, *loads, run.peak_queue_bytes, counts)

    def _job(self, cut: Cut, halved: int = 0) -> PacketJob:
        if (cut, halved) not in self._jobs:
            if cut.single_plane:
                job = self._job(cut._replace(single_plane=False), halved)
                job = job._replace(graph=one_plane(job.graph, self._estimator, keep_flags=self._plan.chunks > 1))
            else:
                plan = _capped(self._plan.shortened(cut.scale), cut.rounds, halved)
                job = PacketJob(*lower(plan, self._gpus), self._traffic_class)
            self._jobs[cut, halved] = job
        return self._jobs[cut, halved]

    def _round_weights(self, rounds: int) -> dict[int, float]:
        """Of the run with `rounds`, under 0, and of those in which the phases of one length have half as many."""
        repeats = sorted({phase.repeat for phase in self._plan.phases if phase.repeat > rounds})
        weights = {repeat: (rounds - repeat) / (rounds // 2) for repeat in repeats}
        return {0: 1 - sum(weights.values())} | weights

    def _all_rounds(self, cut: Cut) -> Sample:
        weights = self._round_weights(cut.rounds)
        samples = [self._all_planes(cut, halved) for halved in weights]
        sample, run = Sample.blend(samples, list(weights.values())), samples[0]
        if not any(each.counts[TIMEOUTS] for each in samples):
            return sample
        # Timeouts fall by chance, so the line through two runs may point anywhere.
        factor = np.clip(sample.time_ps / run.time_ps, 1, self._plan.steps / _capped(self._plan, cut.rounds).steps)
        return sample._replace(time_ps=run.time_ps * factor, finish_ps=run.finish_ps * factor)

    def _all_planes(self, cut: Cut, halved: int) -> Sample:
        whole = self._job(cut._replace(single_plane=False), halved)
        if not cut.single_plane:
            return self._benchmark.run(whole)
        share = self._job(cut, halved)
        sample, link_groups = self._benchmark.one_plane.run(share), self._benchmark.link_groups
        payload_bytes = self._estimator.payload_bytes(whole.graph)
        factors = payload_bytes / np.maximum(1, self._estimator.payload_bytes(share.graph))
        group_bytes, group_frames = (load * factors[link_groups.network] for load in sample[2:4])
        from_gpus = link_groups.sender >= 0
        counts = sample.counts * group_bytes[from_gpus].sum() / max(1, sample.group_bytes[from_gpus].sum())
        counts[[PAYLOAD, DELIVERED]] = payload_bytes.sum()
        return Sample(sample.time_ps, sample.finish_ps, group_bytes, group_frames, sample.peak_queue_bytes, counts)

    def _hops(self, single_plane: bool) -> tuple[float, float]:
        """With one round of each phase, and for each further round."""
        estimator = CostEstimator(self._benchmark.one_plane.hardware) if single_plane else self._estimator
        hops = [
            estimator.hops(self._job(Cut(single_plane, rounds)).graph) for rounds in range(1, min(2, self._longest) + 1)
        ]
        return hops[0], hops[-1] - hops[0]

    def _choose_cut(self, budget_hops: int, may_sample: bool) -> tuple[Cut, float]:
        """The cut, and the scale of the second run if its own is not 1."""
        chunked = self._plan.chunks > 1
        budget_hops *= _PIPELINE_BUDGETS if chunked else 1
        first, further = self._hops(single_plane=False)
        if first + further * (self._longest - 1) <= budget_hops:
            return Cut(False, self._longest), 1
        phases = self._major_phases()
        single_plane = (
            may_sample and any(phase.planes > 1 for phase in phases) and all(phase.fills_planes for phase in phases)
        )
        if single_plane:
            first, further = self._hops(single_plane=True)
        rounds = self._longest
        if further and not chunked:
            affordable = int((budget_hops - first) / further + 1) // _ROUNDS_STEP * _ROUNDS_STEP
            rounds = min(rounds, max(_ROUNDS_STEP, affordable))
        scale = min(1.0, budget_hops / (first + further * (rounds - 1)))
        # A pipeline's chunks even out over the planes, which one plane shows only if each chunk does.
        if not phases or (scale == 1 and not (single_plane and chunked)):
            return Cut(single_plane, rounds), 1
        # Both runs must put whole packets on every link, or the difference between them is mostly rounding.
        unit = max(
            p.packet_bytes * (p.planes if single_plane or p.fan < p.planes else 1) / p.size_bytes for p in phases
        )
        units = max(1, scale // unit)
        if scale == 1:
            return Cut(single_plane, rounds, units * unit), (units + 1) * unit
        units = max(2, units)
        return Cut(single_plane, rounds, min(1.0, units * unit)), (units + 1) // 2 * unit

    def _major_phases(self) -> list[_Major]:
        place, estimator, found = np.array(self._gpus), self._estimator, []
        volumes = [p.size_bytes.sum() * p.repeat * (len(p.members) if p.switched else 1) for p in self._plan.phases]
        for phase, volume in zip(self._plan.phases, volumes, strict=True):
            if volume > _MINOR_SHARE * max(volumes):
                sizes = phase.size_bytes[phase.size_bytes > 0]
                network = round(estimator.network(*(place[end] for end in phase.pairs)).mean()) | self._plan.scale_out
                fan = 1 if phase.switched else len(sizes) / len(np.unique(phase.src))
                units = (
                    int(each[network]) for each in (estimator.planes, estimator.train_bytes, estimator.stripe_bytes)
                )
                major = _Major(float(np.median(sizes)), fan, *units)
                if np.median(phase.issue_ps) > major.size_bytes * fan * estimator.unpacked_ps_per_byte[network]:
                    # Its kernel is too slow to fill frames, so a few stores are as whole a unit as a full frame.
                    major = major._replace(packet_bytes=_UNPACKED_STORES * int(estimator.store_bytes[network]))
                found.append(major)
        return found
