"""Who meets whom on the links, and so how fast each goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.contention.courses import Course, Courses
from fabricsim.network.fast.contention.episode import BINS
from fabricsim.network.fast.contention.flow import Flow
from fabricsim.network.fast.contention.meetings import Meetings, fair_speeds
from fabricsim.network.fast.contention.overlaps import MOST_SHOTS, Overlaps, Shot
from fabricsim.network.fast.contention.sources import Source
from fabricsim.network.fast.tables import Tables
from fabricsim.topology.plane import Floats

# A flow that takes less of a link group, as with its acknowledgements, is in nobody's way there.
BUSY_SHARE = 0.5
# A transfer that lasts this share of a step is not worth an episode, until such transfers take that of all the time.
_BRIEF_SHARE, _ALL_BRIEF_SHARE = 0.05, 0.05
# Of the delay that fair shares give, what may be wrong: they know nothing of queues. And of what an overlap gives
# where rates are cut, which outlasts it.
_FAIR_DOUBT, _RATE_CUT_DOUBT = 1.0, 0.25
_MOST_SOURCES, _MOST_AFTERMATHS = 32, 8
# The bins of an episode that stand for the middle of a transfer that is longer.
_STEADY = BINS // 2, BINS * 3 // 4
_BINNED_PS = 2_000_000_000

Doubt = Callable[[float, Floats], None]


class _Scene(NamedTuple):
    """The transfers and loads of a meeting, as `Courses.of` takes them."""

    sources: tuple[Source, ...]
    life_ps: int
    crowding: int


@dataclass
class _Aftermath:
    """Steps on these links of this job have had their rates cut by a scene, which has ended."""

    scene: _Scene
    job: int
    mask: int
    ended_ps: int
    until_ps: float
    # How much of the episode's length the scene had.
    share: float


@dataclass
class _State:
    # It is too brief for an episode.
    is_brief: bool = False
    # The operations with which it has run in one overlap, itself among them.
    shots: tuple[Shot, ...] = ()
    # Once it has met something that is no single operation, no overlap knows its past.
    may_overlap: bool = True
    # Of a transfer: what it would leave behind for each job's steps, by their links.
    aftermaths: dict[tuple[int, int], _Aftermath] = field(default_factory=dict)


class _Pace(NamedTuple):
    speed: float
    doubt: float


def _is_long(flow: Flow) -> bool:
    return flow.demand.kind in ("bulk", "load")


def _life_ps(flow: Flow) -> int:
    return int(2 ** round(math.log2(flow.period_ps))) if flow.demand.kind == "bulk" else 0


class Sharing:
    def __init__(self, env: simpy.Environment, tables: Tables, seed: int, doubt: Doubt) -> None:
        """`doubt` is told of time that may be wrong, and of the load on whose links it was spent."""
        self.env, self._tables, self._seed, self._doubt = env, tables, seed, doubt
        self._flows: dict[Flow, _State] = {}
        self._aftermaths: list[_Aftermath] = []
        self._touched = 0
        # For the steps on some links: when they began, and how long and until when brief transfers have met them.
        self._brief_ps: dict[int, tuple[int, float, float]] = {}
        # When each link group was last left by a flow.
        self.left_at_ps = np.zeros(tables.benchmark.link_groups.count, np.int64)
        # For each load: the course that it follows, and where it is in that, from each of these times on.
        self.followed: dict[Flow, list[tuple[int, Course | None, int]]] = {}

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
        self._flows[flow] = _State(bool(others) and self._admit_as_brief(flow, others))
        if others or flow.demand.is_bare or any(each.mask & flow.mask for each in self._aftermaths):
            self.touch(flow.mask)

    def remove(self, flow: Flow) -> None:
        if not flow.mask:
            return
        now_ps, state = int(self.env.now), self._flows.pop(flow)
        self.left_at_ps[flow.demand.busy_ps > BUSY_SHARE * flow.demand.busy_ps.max()] = now_ps
        self._doubt(flow.uncertain_ps, flow.demand.busy_ps)
        for each in state.aftermaths.values():
            each.until_ps, each.ended_ps = each.until_ps + now_ps - each.ended_ps, now_ps
        if self._aftermaths or state.aftermaths:
            kept = [each for each in self._aftermaths if each.until_ps > now_ps]
            self._aftermaths = [*kept, *state.aftermaths.values()][-_MOST_AFTERMATHS:]
        if any(other.mask & flow.mask for other in self._flows):
            self.touch(flow.mask)

    def _admit_as_brief(self, flow: Flow, others: Sequence[Flow]) -> bool:
        """It cannot delay steps by much more than it lasts, and half of that counts as uncertain."""
        now_ps, steps = int(self.env.now), [other for other in others if other.demand.kind == "steps"]
        if flow.demand.kind not in ("single", "bulk") or not steps:
            return False
        if any(_is_long(other) and not self._flows[other].is_brief for other in others):
            return False
        end_ps, spent = now_ps + flow.period_ps, {}
        for each in steps:
            first_ps, spent_ps, until_ps = self._brief_ps.get(each.mask, (0, 0.0, 0.0))
            more_ps = max(0.0, end_ps - max(now_ps, until_ps))
            allowed_ps = _ALL_BRIEF_SHARE * (now_ps - first_ps + each.period_ps)
            if flow.period_ps > _BRIEF_SHARE * each.period_ps or spent_ps + more_ps > allowed_ps:
                return False
            spent[each] = more_ps, (first_ps, spent_ps + more_ps, max(until_ps, end_ps))
        for each, (more_ps, self._brief_ps[each.mask]) in spent.items():
            self._doubt(more_ps / 2, each.demand.busy_ps)
        return True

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
        meetings = Meetings([flow for flow in flows if not self._flows[flow].is_brief], self._tables.benchmark)
        paces, reviews_ps, overlapping = dict[Flow, _Pace](), dict[Flow, float](), set[Flow]()
        for group in meetings.groups():
            if self._overlap(group):
                overlapping.update(group)
                continue
            for flow in group:
                self._flows[flow].shots, self._flows[flow].may_overlap = (), len(group) == 1
            for view, paced in meetings.views(group):
                self._follow(view, paced, paces, reviews_ps)
        if brief:
            for flow, speed in zip(flows, self._fair(flows, brief), strict=True):
                if speed < paces.get(flow, _Pace(1, 0)).speed:
                    paces[flow] = _Pace(speed, 0.0)
        for flow in flows:
            if self._aftermaths and flow.demand.kind in ("steps", "single"):
                self._recover(flow, paces, reviews_ps)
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

    def _place_in(self, course: Course, leader: Flow | None) -> tuple[int, int, float]:
        """The bins that hold now, and the leader's progress at which others do."""
        if leader is None:
            return BINS // 4, BINS, math.inf
        length_ps, done = leader.period_ps, leader.progress_ps / leader.period_ps
        spans = length_ps / course.span_ps
        if spans < 0.5 or (length_ps < _BINNED_PS and not self.courses.recovery_ps):
            return 0, BINS, math.inf
        # Queues scale with a transfer, but rate cuts take their own time: only the middle of a long one is stretched.
        if spans <= 2 or not self.courses.recovery_ps:
            first, last = course.stretches[min(BINS - 1, math.floor(done * BINS + 1e-6))]
            return first, last, last / BINS * length_ps if last < BINS else math.inf
        width = 1 / BINS / spans
        tail = 1 - (BINS - _STEADY[1]) * width
        if (number := math.floor(done / width + 1e-6)) < _STEADY[1]:
            return number, number + 1, (number + 1) * width * length_ps
        if (number := math.floor((done - tail) / width + 1e-6)) < 0:
            return *_STEADY, tail * length_ps
        first = min(BINS - 1, _STEADY[1] + number)
        return first, first + 1, (tail + (number + 1) * width) * length_ps if first + 1 < BINS else math.inf

    def _course_of(self, short: Sequence[Source], scene: _Scene) -> Course | None:
        if len(short) + len(scene.sources) > _MOST_SOURCES:
            return None
        return self.courses.of((*short, *scene.sources), scene.life_ps, scene.crowding)

    def _follow(
        self, view: Sequence[Flow], paced: Sequence[Flow], paces: dict[Flow, _Pace], reviews_ps: dict[Flow, float]
    ) -> None:
        """Slows those that are `paced` to what they get in an episode of all in the view."""
        if len(view) == 1 and not view[0].demand.is_bare:
            return
        view = sorted(view, key=lambda flow: (_is_long(flow), flow.source.shape, flow.source.gpus))
        long, now_ps = [flow for flow in view if _is_long(flow)], int(self.env.now)
        bulk = [flow for flow in long if flow.demand.kind == "bulk"]
        leader = max(bulk, key=lambda flow: (_life_ps(flow), flow.start_ps), default=None)
        crowding = max(1, round(np.sum([flow.use for flow in bulk], axis=0).max())) if bulk else 1
        scene = _Scene(tuple(flow.source for flow in long), _life_ps(leader) if leader else 0, crowding)
        course = self._course_of([flow.source for flow in view if not _is_long(flow)], scene)
        if course is None:
            speeds, doubt = self._fair(view, view), _FAIR_DOUBT
        else:
            first, last, review_ps = self._place_in(course, leader)
            speeds, doubt = course.speeds(first, last), course.doubt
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
            if speed < paces.get(flow, _Pace(1, 0)).speed:
                paces[flow] = _Pace(speed, doubt)
            if course and leader and course.memory_ps and not _is_long(flow):
                share = min(1.0, leader.period_ps / course.span_ps)
                left = _Aftermath(scene, flow.demand.job, flow.mask, now_ps, now_ps + course.memory_ps, share)
                for each in bulk:
                    known = self._flows[each].aftermaths.get((left.job, left.mask))
                    if known is None or len(known.scene.sources) <= len(scene.sources):
                        self._flows[each].aftermaths[left.job, left.mask] = replace(left)

    def _recover(self, flow: Flow, paces: dict[Flow, _Pace], reviews_ps: dict[Flow, float]) -> None:
        """Rates that transfers have had cut stay so for a while."""
        now_ps = int(self.env.now)
        for each in self._aftermaths:
            if each.job != flow.demand.job or not each.mask & flow.mask or each.until_ps <= now_ps:
                continue
            if not (course := self._course_of([flow.source], each.scene)):
                continue
            step_ps = max(self.courses.recovery_ps, (now_ps - each.ended_ps) / 4)
            reviews_ps[flow] = min(reviews_ps.get(flow, math.inf), now_ps + step_ps)
            speed = course.speed_after(0, now_ps - each.ended_ps + min(step_ps, flow.left_ps) / 2)
            speed = 1 / (1 + each.share * (1 / speed - 1))
            if speed < paces.get(flow, _Pace(1, 0)).speed:
                paces[flow] = _Pace(speed, course.doubt)


def _start_of(shot: Shot) -> int:
    return shot.start_ps
