"""Who meets whom on the links, and so how fast each goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.contention.aftermath import Aftermath, Aftermaths
from fabricsim.network.fast.contention.brief import BriefTransfers, Doubt
from fabricsim.network.fast.contention.courses import SETTLED, Course, Courses, Scene
from fabricsim.network.fast.contention.flow import Flow
from fabricsim.network.fast.contention.meetings import Meetings, fair_speeds
from fabricsim.network.fast.contention.overlaps import MOST_SHOTS, Overlaps, Shot
from fabricsim.network.fast.tables import Tables

# A flow that takes less of a link group, as with its acknowledgements, is in nobody's way there.
BUSY_SHARE = 0.5
# Of the delay that fair shares give, what may be wrong: they know nothing of queues. And of what an overlap gives
# where rates are cut, which outlasts it.
_FAIR_DOUBT, _RATE_CUT_DOUBT = 1.0, 0.25


@dataclass
class _State:
    # It is too brief for an episode.
    is_brief: bool = False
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


def _with_rare(speed: float, rare_speed: float, share: float) -> float:
    return speed * rare_speed / ((1 - share) * rare_speed + share * speed)


def _life_ps(flow: Flow) -> int:
    return int(2 ** round(math.log2(flow.period_ps))) if flow.demand.kind == "bulk" else 0


class Sharing:
    def __init__(self, env: simpy.Environment, tables: Tables, seed: int, doubt: Doubt) -> None:
        self.env, self._tables, self._seed, self._doubt = env, tables, seed, doubt
        self._flows: dict[Flow, _State] = {}
        self._aftermaths, self._brief, self._touched = Aftermaths(), BriefTransfers(doubt), 0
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
        self._flows[flow] = _State()
        if flow.demand.kind == "steps":
            self._brief.note(flow)
        elif flow.demand.kind != "load" and all(self._flows[each].is_brief for each in others if each.is_long):
            steps = [other for other in others if other.demand.kind == "steps"]
            self._flows[flow].is_brief = self._brief.admit(flow, steps)
        if others or flow.demand.is_bare or self._aftermaths.on(flow, flow.start_ps):
            self.touch(flow.mask)

    def remove(self, flow: Flow) -> None:
        if not flow.mask:
            return
        del self._flows[flow]
        self.left_at_ps[flow.demand.busy_ps > BUSY_SHARE * flow.demand.busy_ps.max()] = self.env.now
        self._doubt(flow.uncertain_ps, flow.demand.busy_ps)
        self._aftermaths.begin(flow, int(self.env.now))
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
        meetings = Meetings([flow for flow in flows if not self._flows[flow].is_brief], self._tables.benchmark)
        paces, reviews_ps, overlapping = _Paces(), dict[Flow, float](), set[Flow]()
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
        view = sorted(view, key=lambda flow: (flow.is_long, flow.source.shape, flow.source.gpus))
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
            if course and speed and (rare := flow.demand.rare()):
                own = self.courses.beside([*repeating[:number], rare.source, *repeating[number + 1 :]], scene)
                speed = _with_rare(speed, own.speeds(*_bins_of(own, leader)[:2])[number] if own else speed, rare.share)
            paces.slow(flow, speed, doubt)
            if course and leader and course.memory_ps and not flow.is_long:
                share = min(1.0, leader.period_ps / course.span_ps)
                for each in bulk:
                    self._aftermaths.expect(each, Aftermath(scene, flow.demand.job, flow.mask, course.memory_ps, share))


def _start_of(shot: Shot) -> int:
    return shot.start_ps
