"""Link errors too rare to meet in one packet run. They come at their true rate, and cost what forced errors cost."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabricsim.network.fast.epochs import Epoch, Schedule
from fabricsim.network.fast.probe import DELIVERED, PAYLOAD, Job, Probe, Sample
from fabricsim.network.fast.profiles import Profile, Rung
from fabricsim.network.fast.thinning import Gauge
from fabricsim.packet.graph import MessageGraph
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.fabric import Reliable
from fabricsim.topology.plane import Floats, Ints

# Forced errors are tried on a plan cut to this size, as many times as the second budget allows.
_RUN_HOPS, _ALL_RUNS_HOPS = 100_000, 1_500_000
_FEWEST_RUNS, _MOST_RUNS = 8, 256
# Setting a run up costs about this many hops, and this many more for each link of the system.
_SETUP_HOPS, _SETUP_HOPS_PER_LINK = 4_000, 4
# Steps pick the delay of an operation that has errors from this many.
_POOL = 256
_MOST_ROUNDS = 256
# A network without errors is tried only if the shortened plan uses no other.
_LEAST_WEIGHT = 1e-12


class Toll(NamedTuple):
    """What one lost frame costs, when a later frame on its link or connection shows the gap."""

    delays_ps: Floats
    counts: Floats


class LastPacket(NamedTuple):
    """What the loss of a connection's last packet costs: only a timeout or the sender's next message shows it."""

    timeout_ps: int
    # From the start of the next message to the arrival of the lost packet.
    shown_ps: int
    counts: Floats


@dataclass(frozen=True)
class Odds:
    """Of one run of an operation."""

    errors: float
    # The share of errors that strike a last packet, and of those, the share whose sender goes on regardless.
    last_share: float
    showable_share: float
    fenced_rounds: int
    network: int
    # How many equally error-prone links the errors spread over.
    links: int


class Errors:
    def __init__(self, schedule: Schedule, random: np.random.Generator) -> None:
        self._schedule, self._random = schedule, random
        self.toll = functools.cache(self._toll)
        self.last_packet = functools.cache(self._last_packet)
        self.odds = functools.lru_cache(256)(self._odds)
        self._pools: dict[tuple[Rung, int, int], Floats] = {}

    def _odds(self, profile: Profile, epoch: Epoch) -> Odds:
        bundles, sample = self._schedule.bundles, profile.sample
        per_frame, per_byte = epoch.link_hazards
        frames = per_frame * profile.bundle_frames[bundles.of_link]
        per_link = frames + per_byte * profile.bundle_bytes[bundles.of_link]
        errors, networks = float(per_link.sum()), self._schedule.hardware.wiring.networks
        # For each network: its last packets, and how many of them are expected to be lost.
        lasts, lost = np.zeros((2, len(networks)))
        for number, network in enumerate(networks):
            fabric = network.fabric
            if not fabric.link_retry.enabled and isinstance(fabric.transport, Reliable):
                from_gpus = (bundles.network == number) & (bundles.sender >= 0)
                lasts[number] = last = self._last_packets(profile, number)
                # They have their share of the frames, and of the bytes if they are full.
                of_frames = last / max(1, last, sample.bundle_frames[from_gpus].sum())
                of_bytes = last * fabric.framing.max_payload_bytes / max(1, sample.bundle_bytes[from_gpus].sum())
                by_frame = frames[network.links].sum()
                lost[number] = by_frame * of_frames + (per_link[network.links].sum() - by_frame) * min(1, of_bytes)
        number = int((lost if lost.any() else np.bincount(bundles.network[bundles.of_link], per_link)).argmax())
        last, last_share = lasts[number], min(1.0, float(lost.sum()) / max(errors, 1e-300))
        phases = profile.rung.trial.plan.phases
        final, fenced = phases[-1], sum(phase.repeat for phase in phases if phase.signal == "fence")
        showable = min(1.0, len(final.src) / max(1, last if final.signal == "fence" else profile.rung.traffic.pairs))
        links = max(1, round(errors**2 / max(1e-300, per_link @ per_link)))
        return Odds(errors, last_share, showable, min(max(1, fenced), _MOST_ROUNDS), number, links)

    def _last_packets(self, profile: Profile, number: int) -> float:
        """One on each connection. But nothing follows fenced data until it has all arrived. Then a flag does."""
        plan, fabric = profile.rung.trial.plan, self._schedule.hardware.sizings[number].fabric
        last = float(profile.sample.connections[number]) * any(phase.signal != "fence" for phase in plan.phases)
        for phase in plan.phases:
            if phase.signal == "fence":
                pieces = np.minimum(-(-phase.size_bytes // fabric.stripe_bytes), fabric.planes * fabric.gpu_ports)
                last += float(pieces.sum()) * phase.repeat
        return last + len(plan.phases[-1].src) * (plan.phases[-1].signal == "fence")

    def timeouts(self, odds: Odds, lost: Ints) -> Ints:
        """How many timeouts in a row each of these counts of last packets costs. Those of one round overlap."""
        rounds = self._random.multinomial(lost, np.full(odds.fenced_rounds, 1 / odds.fenced_rounds))
        return np.asarray(np.count_nonzero(rounds, axis=1))

    def delay_ps(self, profile: Profile, odds: Odds, errors: int) -> float:
        """Delays on one link add up. Those on parallel links count as their maximum, until a later round joins them."""
        delays_ps = self._random.choice(self.toll(profile.rung).delays_ps, errors)
        if errors <= 1:
            return float(delays_ps.sum())
        traffic = profile.rung.traffic
        members, rounds = len(traffic.sends), min(traffic.rounds, _MOST_ROUNDS) if traffic.chunks == 1 else 1
        cells, cell = np.unique(self._random.integers(rounds * odds.links, size=errors), return_inverse=True)
        lost_ps = np.zeros((rounds, members))
        np.maximum.at(lost_ps, (cells // odds.links, cells % odds.links % members), np.bincount(cell, delays_ps))
        if traffic.fan > 1 or traffic.rounds <= 2:
            return float(lost_ps.max(axis=1).sum())
        # In a ring a delay moves on by one member a round, and each makes up a message's flight time behind it.
        behind_ps = np.zeros(members)
        slack_ps = self._schedule.hardware.wiring.networks[odds.network].idle_latency_ps
        before = np.arange(members) - 1
        for round_ps in lost_ps:
            behind_ps = np.maximum(behind_ps - slack_ps, (behind_ps + round_ps)[before])
        return float(behind_ps.max())

    def delays_ps(self, profile: Profile, odds: Odds, runs: int) -> Floats:
        """Of `runs` runs that each lose at least one frame that is not a last packet."""
        expected = odds.errors * (1 - odds.last_share)
        key = (profile.rung, odds.links, round(8 * math.log2(max(expected, 1e-3))))
        if key not in self._pools:
            # After the first error, the rest of the run is free to have more.
            first = -np.log1p(self._random.random(_POOL) * math.expm1(-expected))
            counts = 1 + self._random.poisson(np.maximum(0, expected - first))
            self._pools[key] = np.array([self.delay_ps(profile, odds, count) for count in counts.tolist()])
        return self._random.choice(self._pools[key], runs)

    def _toll(self, rung: Rung) -> Toll:
        """Errors forced on frames that are spread evenly over all that the plan sends, by each network's error rate."""
        probe, job = rung.trial.shortened(_RUN_HOPS, self._with_short_trains(rung.trial.probe)).run
        sound, frames = probe.run(job), probe.link_frames(job)
        hops = Gauge(probe.hardware).hops(job.graph) + _SETUP_HOPS + _SETUP_HOPS_PER_LINK * len(frames)
        runs = int(np.clip(_ALL_RUNS_HOPS / hops, _FEWEST_RUNS, _MOST_RUNS))
        losses = self._schedule.rare_losses
        weights = np.maximum(_LEAST_WEIGHT, losses / losses.max())[probe.bundles.network[probe.bundles.of_link]]
        ends = np.cumsum(frames * weights)
        picks = (np.arange(runs) + np.random.default_rng(0).random(runs)) / runs * ends[-1]
        links = np.searchsorted(ends, picks, side="right")
        skips = (frames[links] - (ends[links] - picks) / weights[links]).astype(np.int64)
        damages = dict.fromkeys(zip(links.tolist(), skips.tolist(), strict=True))
        samples = [_forced(probe, job, damage) for damage in damages]
        timeout_ps = min(sizing.fabric.timeout_ps for sizing in probe.hardware.sizings)
        shown = [sample for sample in samples if sample.time_ps - sound.time_ps < timeout_ps / 2] or [sound]
        counts = np.mean([sample.counts for sample in shown], axis=0) - sound.counts
        return Toll(np.array([max(0, sample.time_ps - sound.time_ps) for sample in shown]), _extra(counts))

    def _with_short_trains(self, probe: Probe) -> Probe:
        """A train is lost whole, so the real system's are as short as its error rate needs."""
        hardware = self._schedule.hardware
        train_bytes = min(s.fabric.train_packets * s.fabric.format.payload_bytes for s in hardware.sizings)
        pairs = zip(hardware.sizings, probe.hardware.sizings, strict=True)
        if all(real.fabric.train_packets == ours.fabric.train_packets for real, ours in pairs):
            return probe
        return probe.variant(lambda f: {"endpoint": f.endpoint.model_copy(update={"train_bytes": train_bytes})})

    def _last_packet(self, number: int) -> LastPacket:
        probe = self._schedule.probe
        network, fabric = probe.hardware.wiring.networks[number], probe.hardware.sizings[number].fabric
        dst = probe.topology.domain_gpus if number else 1

        def send(messages: int) -> Job:
            graph = MessageGraph()
            entries, exits = graph.gates(1), graph.gates(1)
            graph.send(0, dst, [fabric.format.payload_bytes] * messages, entries, exits)
            return Job(graph, entries, exits, "")

        probe = probe.one_plane
        damage = (probe.hardware.wiring.networks[number].first_link + network.path(0, dst)[0], 0)
        sound, alone, pair, followed = (probe.run(send(count), lost) for count in (1, 2) for lost in (None, damage))
        return LastPacket(
            round(alone.time_ps - sound.time_ps), round(followed.time_ps), _extra(followed.counts - pair.counts)
        )

    def reuse(self, profile: Profile, odds: Odds, alike: bool) -> float:
        """The chance that this operation sends on a given connection between two of its GPUs.

        One that is `alike` to the one before deals its stripes to the same planes, unless its routing is drawn anew.
        """
        fabric = self._schedule.hardware.sizings[odds.network].fabric
        possible = max(1, profile.rung.traffic.pairs) * fabric.planes * fabric.gpu_ports
        repeats = alike and not profile.operation.routing
        return 1.0 if repeats else min(1.0, float(profile.sample.connections[odds.network]) / possible)


def _forced(probe: Probe, job: Job, damage: tuple[int, int]) -> Sample:
    try:
        return probe.run(job, damage)
    except SimulationError as error:
        raise SimulationError(f"a link error struck an operation; counting from its start, {error}") from None


def _extra(counts: Floats) -> Floats:
    counts = np.maximum(0, counts)
    counts[[PAYLOAD, DELIVERED]] = 0
    return counts
