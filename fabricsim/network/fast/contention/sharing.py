"""Who meets whom on the links, and so how fast each goes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.contention.aftermath import Aftermath, Aftermaths
from fabricsim.network.fast.contention.brief import BriefTransfers, Doubt
from fabricsim.network.fast.contention.courses import ROUGH_DOUBT, SETTLED, Course, Courses, Scene
from fabricsim.network.fast.contention.flow import Flow
from fabricsim.network.fast.contention.meetings import Meetings, fair_speeds, shared_mask
from fabricsim.network.fast.contention.overlaps import MOST_SHOTS, Overlaps, Shot
from fabricsim.network.fast.contention.sources import Source
from fabricsim.network.fast.tables import Tables

# A flow that takes less of a link group, as with its acknowledgements, is in nobody's way there.
BUSY_SHARE = 0.5
# Of the delay that fair shares give, what may be wrong: they know nothing of queues. And of what an overlap gives
# where rates are cut, which outlasts it.
_FAIR_DOUBT, _RATE_CUT_DOUBT = 1.0, 0.25
# The run warns of its tail if the first share of a job's steps each have the second share of their time uncertain.
_TAIL_SHARE, _TAIL_DOUBT = 0.01, 0.12


@dataclass
class _State:
    # It is too brief for any episode. Otherwise, for each of the steps that it has met, whether it is so beside them.
    is_brief: bool = False
    brief_beside: dict[Flow, bool] = field(default_factory=dict)
    # The operations with which it has run in one overlap, itself among them.
    shots: tuple[Shot, ...] = ()
    # Once it has met something that is no single operation, no overlap knows its past.
    may_overlap: bool = True


class _Pace(NamedTuple):
    speed: float
    doubt: float


class _Paces(dict[Flow, _Pace]):
    def slow(self, flow: Flow, speed: float, doubt: float) -> None:
        """What slows a flow most decides."""
        if speed < (self[flow].speed if flow in self else 1):
            self[flow] = _Pace(speed, doubt)


def _bins_of(course: Course, leader: Flow | None) -> tuple[int, int, float]:
    return course.bins_at(leader.period_ps, leader.progress_ps) if leader else SETTLED


def _in_order(view: Sequence[Flow]) -> list[Flow]:
    """Meetings that differ only in their GPUs' numbers then mostly come out the same."""
    cycling = {gpu for flow in view if not flow.is_long for gpu in flow.source.gpus}

    def key(flow: Flow) -> tuple[object, ...]:
        source = flow.source
        return flow.is_long, source.shape, [gpu not in cycling for gpu in source.gpus], source.gpus

    return sorted(view, key=key)


def _life_ps(flow: Flow) -> int:
    return int(2 ** round(math.log2(flow.period_ps))) if flow.demand.kind == "bulk" else 0


class Sharing:
    def __init__(self, env: simpy.Environment, tables: Tables, seed: int, doubt: Doubt) -> None:
        self.env, self._tables, self._seed, self._doubt = env, tables, seed, doubt
        self._flows: dict[Flow, _State] = {}
        self._aftermaths, self._brief, self._touched = Aftermaths(), BriefTransfers(doubt), 0
        # When each link group was last left by a flow. It matters only where rates are cut.
        self.left_at_ps = np.zeros(tables.benchmark.link_groups.count, np.int64)
        # For each load: the course that it follows, and where it is in that, from each of these times on.
        self.followed: dict[Flow, list[tuple[int, Course | None, int]]] = {}
        # For steps of about one size and delay: the share of their operations' delay that no overlap hides.
        self.shown: dict[tuple[int, ...], float] = {}
        # When the last frame of a transfer that was held up has passed each link group.
        self._last_frame_ps = np.zeros_like(self.left_at_ps)
        self._steps, self._doubtful_steps = Counter[int](), Counter[int]()

    @cached_property
    def _frame_ps(self) -> int:
        return max(int(each.time_ps(each.fabric.format.wire_bytes)) for each in self._tables.benchmark.hardware.sizings)

    def last_frame_wait_ps(self, flow: Flow) -> int:
        """Transfers that have shared a link evenly still end one after another, and a step may start in between."""
        if flow.demand.kind != "bulk":
            return 0
        busy, now_ps = flow.peak > BUSY_SHARE * flow.peak.max(), int(self.env.now)
        self._last_frame_ps[busy] = end_ps = max(now_ps, int(self._last_frame_ps[busy].max()) + self._frame_ps)
        return end_ps - now_ps

    @property
    def tail_is_uncertain(self) -> bool:
        return any(count > _TAIL_SHARE * self._steps[job] for job, count in self._doubtful_steps.items())

    @cached_property
    def courses(self) -> Courses:
        return Courses(self._tables)

    @cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._tables, self._seed)

    def add(self, flow: Flow) -> None:
        if not flow.mask:
            return
        others = [other for other in self._flows if other.mask & flow.mask]
        self._flows[flow] = _State()
        if flow.demand.kind == "steps":
            self._brief.note(flow)
        elif not flow.demand.is_bare and all(self._flows[each].is_brief for each in others if each.is_long):
            # A bare flow's time is its job's result, so however brief, it has an episode, if only without the steps.
            steps = [other for other in others if other.demand.kind == "steps"]
            verdicts = [self._is_brief_beside(flow, each) for each in steps]
            self._flows[flow].is_brief = bool(verdicts) and all(verdicts)
        if others or flow.demand.is_bare or self._aftermaths.on(flow, flow.start_ps):
            self.touch(flow.mask)

    def _is_brief_beside(self, transfer: Flow, steps: Flow) -> bool:
        """It may have to wait for all the long flows on its links that are not brief themselves."""
        known = self._flows[transfer].brief_beside
        if steps not in known:
            ahead = (each for each, state in self._flows.items() if each.is_long and not state.is_brief)
            ahead_ps = sum(each.left_ps for each in ahead if each.mask & transfer.mask and each is not transfer)
            known[steps] = self._brief.admit(steps, int(self.env.now), transfer.left_ps + ahead_ps)
        return known[steps]

    def _brief_beside_steps(self, flows: Sequence[Flow]) -> Iterator[tuple[Flow, list[Flow]]]:
        """A cache that holds up the decode steps at one end is often nothing to the prefill at the other."""
        bulk = [flow for flow in flows if flow.demand.kind == "bulk"]
        for steps in (flow for flow in flows if flow.demand.kind == "steps"):
            met = [each for each in bulk if each.mask & steps.mask]
            if met and all(self._is_brief_beside(each, steps) for each in met):
                yield steps, met

    def remove(self, flow: Flow) -> None:
        if not flow.mask:
            return
        del self._flows[flow]
        if self._tables.queues.recovery_ps is not None:
            self.left_at_ps[flow.demand.busy_ps > BUSY_SHARE * flow.demand.busy_ps.max()] = self.env.now
        self._doubt(flow.uncertain_ps, flow.demand.busy_ps)
        if flow.demand.kind == "steps":
            self._steps[flow.demand.job] += len(flow.ends_ps)
            self._doubtful_steps[flow.demand.job] += flow.doubtful_periods(_TAIL_DOUBT)
        now_ps, period_ps = int(self.env.now), self._tables.queues.recovery_ps
        if period_ps and flow.demand.kind == "bulk" and self._aftermaths.started_cut(flow, now_ps, period_ps):
            self._doubt(_RATE_CUT_DOUBT * (now_ps - flow.start_ps), flow.demand.busy_ps)
        self._aftermaths.begin(flow, now_ps)
        if any(other.mask & flow.mask for other in self._flows):
            self.touch(flow.mask)

    def touch(self, mask: int) -> None:
        """Pace these links' flows again just after this instant, in which a step may end and the next begin."""
        if not self._touched:
            self.env.timeout(1).callbacks.append(lambda _: self._share())
        self._touched |= mask

    def _share(self) -> None:
        mask, self._touched = self._touched, 0
        while True:
            flows, reached = [flow for flow in self._flows if flow.mask & mask], mask
            for flow in flows:
                mask |= flow.mask
            if mask == reached:
                break
        if not flows:
            return
        brief = [flow for flow in flows if self._flows[flow].is_brief]
        lasting = [flow for flow in flows if not self._flows[flow].is_brief]
        passing = dict(self._brief_beside_steps(lasting))
        apart = {(steps, each) for steps, met in passing.items() for each in met}
        meetings = Meetings(lasting, self._tables.benchmark.link_groups, apart)
        paces, reviews_ps, overlapping = _Paces(), dict[Flow, float](), set[Flow]()
        for group, bits in meetings.groups():
            if self._overlap(group):
                overlapping.update(group)
                continue
            for flow in group:
                self._flows[flow].shots, self._flows[flow].may_overlap = (), len(group) == 1
            for view, paced in meetings.views(bits):
                self._follow(view, paced, paces, reviews_ps)
        shares = [(flows, brief)]
        for steps, met in passing.items():
            shares.append(([steps, *met], [steps, *(each for each in met if each.demand.is_bare)]))
        for sharers, felt in shares:
            for flow, speed in zip(sharers, self._fair(sharers, felt), strict=True) if felt else ():
                paces.slow(flow, speed, 0.0)
        for flow in flows:
            for speed, doubt, until_ps in self._aftermaths.paces(flow, int(self.env.now), self.courses):
                paces.slow(flow, speed, doubt)
                reviews_ps[flow] = min(reviews_ps.get(flow, math.inf), until_ps)
        self._apply([flow for flow in flows if flow not in overlapping], paces, reviews_ps)

    def _apply(self, flows: Sequence[Flow], paces: dict[Flow, _Pace], reviews_ps: dict[Flow, float]) -> None:
        """A transfer's review is at some progress of its own, and any other's at a time."""
        rates = [flow.rate_at(paces[flow].speed) if flow in paces else 1.0 for flow in flows]
        if not any(rate for flow, rate in zip(flows, rates, strict=True) if flow.demand.kind != "load"):
            # Each would wait for another, and none for ever in a packet run.
            paces = {
                flow: _Pace(speed, _FAIR_DOUBT) for flow, speed in zip(flows, self._fair(flows, flows), strict=True)
            }
            rates = [flow.rate_at(paces[flow].speed) for flow in flows]
        for flow, rate in zip(flows, rates, strict=True):
            review_ps = reviews_ps.get(flow, math.inf)
            if flow.demand.kind == "bulk" and flow in reviews_ps:
                review_ps = self.env.now + (review_ps - flow.progress_ps) / rate if rate else math.inf
            flow.pace(rate, paces[flow].doubt if flow in paces else 0.0, review_ps)

    def _fair(self, flows: Sequence[Flow], felt: Sequence[Flow]) -> list[float]:
        return fair_speeds(flows, felt, self._tables.topology.fabric.classes) if flows else []

    def _overlap(self, group: Sequence[Flow]) -> bool:
        """Paces single operations from a packet run of them as they are, if all are such and it can be afforded."""
        states = [self._flows[flow] for flow in group]
        if len(group) == 1 or all(state.shots and state.shots == states[0].shots for state in states):
            return bool(states[0].shots)
        if len(group) > MOST_SHOTS or not all(flow.demand.shot and self._flows[flow].may_overlap for flow in group):
            return False
        own = [flow.shot for flow in group if flow.shot]
        over = sorted({shot: None for state in states for shot in state.shots if shot not in own}, key=_start_of)
        shots = tuple(sorted([*over[max(0, len(over) + len(own) - MOST_SHOTS) :], *own], key=_start_of))
        if (delays_ps := self._overlaps.delays_ps(shots)) is None:
            return False
        doubt = _RATE_CUT_DOUBT if self._tables.queues.recovery_ps else 0.0
        for flow, state, shot in zip(group, states, own, strict=True):
            state.shots, left_ps = shots, max(1.0, flow.left_ps)
            flow.pace(left_ps / (left_ps + max(0.0, delays_ps[shots.index(shot)] - flow.delay_ps)), doubt)
        return True

    def _follow(
        self, view: Sequence[Flow], paced: Sequence[Flow], paces: _Paces, reviews_ps: dict[Flow, float]
    ) -> None:
        """Slows those that are `paced` to what they get in an episode of all in the view."""
        if len(view) == 1 and not view[0].demand.is_bare:
            return
        view = _in_order(view)
        long, now_ps = [flow for flow in view if flow.is_long], int(self.env.now)
        bulk = [flow for flow in long if flow.demand.kind == "bulk"]
        leader = max(bulk, key=lambda flow: (_life_ps(flow), flow.start_ps), default=None)
        crowding = max(1, round(np.sum([flow.use for flow in bulk], axis=0).max())) if bulk else 1
        scene = Scene(tuple(flow.source for flow in long), _life_ps(leader) if leader else 0, crowding)
        repeating = [flow.source for flow in view if not flow.is_long]
        course = self.courses.beside(repeating, scene)
        if course is None:
            speeds, doubt = self._fair(view, view), _FAIR_DOUBT
        else:
            first, last, review_ps = _bins_of(course, leader)
            speeds, doubt = course.speeds(first, last), course.doubt
            if shared_mask(view) & self._tables.benchmark.link_groups.hashed_mask:
                # Which of their connections ECMP sends one way is one draw here, and another in packets.
                doubt = ROUGH_DOUBT
            if leader and review_ps < reviews_ps.get(leader, math.inf):
                reviews_ps[leader] = review_ps
        for number, (flow, speed) in enumerate(zip(view, speeds, strict=True)):
            if flow not in paced:
                continue
            if flow.demand.kind == "load":
                self.followed.setdefault(flow, []).append((now_ps, course, number))
                continue
            if course and flow.demand.kind == "bulk" and not flow.demand.is_bare:
                # An episode tells its share of the line rate, of which it may have had less alone too.
                speed *= flow.period_ps / float(flow.demand.busy_ps.max())
            if course and speed and not flow.is_long:
                speed = self._with_variants(flow, speed, repeating, number, scene, leader)
            paces.slow(flow, speed, doubt)
            if course and leader and course.memory_ps and not flow.is_long:
                share = min(1.0, leader.period_ps / course.span_ps)
                for each in bulk:
                    self._aftermaths.expect(each, Aftermath(scene, flow.demand.job, flow.mask, course.memory_ps, share))

    def _with_variants(
        self, flow: Flow, speed: float, repeating: Sequence[Source], number: int, scene: Scene, leader: Flow | None
    ) -> float:
        """Its speed, with each further episode's for its share of the time."""
        slowdown = 1 / speed
        for source, share in flow.demand.variants(flow.lost_share(speed)):
            if share and (
                course := self.courses.beside([*repeating[:number], source, *repeating[number + 1 :]], scene)
            ):
                own = course.speeds(*_bins_of(course, leader)[:2])[number]
                slowdown += share * (1 / own - 1 / speed) if own else math.inf
        return 1 / slowdown


def _start_of(shot: Shot) -> int:
    return shot.start_ps
