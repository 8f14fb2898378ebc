"""One run of an operation at the fast fidelity: its time alone, stretched by sharing, faults and errors."""

import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.losses import Losses
from fabricsim.network.fast.profiles import Profile
from fabricsim.network.fast.state import FastState, TimedFlow, succeed
from fabricsim.topology.plane import Floats

# Up to this many rounds take the wire one by one. More are bursts, spread evenly over the operation's time.
_SEPARATE_ROUNDS = 4
# Members that finish within this share of the operation's time finish together.
_FINISH_GRAIN = 1 / 400


class Mark(NamedTuple):
    """A point in the operation's time alone: until when it is on the wire from there, and who finishes there."""

    at_ps: float
    wire_until_ps: float
    members: list[int]


def _marks(profile: Profile, stages: int, wire_ps: float, earliest_ps: float) -> list[Mark]:
    """Latest first."""
    time_ps, finish_ps = round(profile.sample.time_ps), profile.sample.finish_ps
    grain_ps = max(1.0, time_ps * _FINISH_GRAIN)
    early_ps = np.minimum(finish_ps.max() - finish_ps, max(0.0, time_ps - earliest_ps))
    finishing: dict[float, list[int]] = defaultdict(list)
    for member, at_ps in enumerate((time_ps - early_ps // grain_ps * grain_ps).round().tolist()):
        finishing[at_ps].append(member)
    spans = [
        (stage * time_ps // stages, (stage * time_ps + min(wire_ps, time_ps)) // stages) for stage in range(stages)
    ]
    return [
        Mark(at_ps, next((end for start, end in spans if start <= at_ps < end), 0), finishing.get(at_ps, []))
        for at_ps in sorted({*finishing, *(end for span in spans for end in span)}, reverse=True)
    ]


class FastCall(TimedFlow):
    """It starts when all that send have arrived. Its position is how far it has come in its time alone."""

    def __init__(self, state: FastState, profile: Profile, exact: bool) -> None:
        super().__init__(state)
        self._sound = self._profile = profile
        self._exact, self._losses = exact, Losses(state, profile)
        self.algorithm, self.library_ps = profile.cost.algorithm, profile.cost.library_ps
        traffic = self._traffic = profile.traffic or profile.rung.traffic
        self._sends, self._receives = traffic.sends.tolist(), traffic.receives.tolist()
        self._awaited = sum(self._sends)
        self._finished = [simpy.Event(self.env) for _ in self._sends]
        self._arrivals_ps = [0] * len(self._sends)
        self._done = self.env.event()
        self.traffic_class, self.connections = profile.operation.traffic_class, traffic.fan
        everyone = traffic.fan == len(self._sends) - 1 > 1
        self.queue = (profile.operation.gpus, self.traffic_class, everyone or (traffic.fan, traffic.pairs))
        self._in_stages = traffic.rounds <= _SEPARATE_ROUNDS and traffic.chunks == 1
        self.goes_first = self._in_stages and all(each.signal == "inline" for each in profile.rung.trial.plan.phases)
        self._position_ps = self._wire_until_ps = self._expected_errors = 0.0
        self._on_wire, self._due_ps = False, math.inf
        self._lost_ps: int | None = None

    def arrive(self, member: int) -> simpy.Event:
        if not self._sends[member]:
            own = self.env.timeout(self.library_ps)
            return own & self._finished[member] if self._receives[member] else own
        self._arrivals_ps[member] = int(self.env.now)
        if self.state.unnoticed:
            self._losses.show_gaps(member)
        self._awaited -= 1
        if not self._awaited:
            self._begin()
        elif not self._receives[member]:
            choice = self._sound.choice
            return self.env.timeout(choice.launch_ps + round(self._sound.sample.finish_ps[member]) + choice.tail_ps)
        return self._finished[member]

    def arrive_all(self) -> simpy.Event:
        self._arrivals_ps = [int(self.env.now)] * len(self._sends)
        self._begin()
        return self._done

    def _begin(self) -> None:
        profile, rounds, now_ps = self._sound, self._traffic.rounds, int(self.env.now)
        time_ps, earliest_ps = profile.sample.time_ps, 0.0
        if profile.traffic and rounds == 1:
            whole_ps, first_ps = profile.traffic.start_ps(np.array(self._arrivals_ps, dtype=np.float64) - now_ps)
            self._position_ps, earliest_ps = min(max(0.0, -whole_ps), time_ps), time_ps + first_ps - whole_ps
        self._started_ps = self._since_ps = now_ps + profile.choice.launch_ps
        self._enter_epoch()
        wire_ps = busy_ps = min(time_ps, float((profile.bundle_bytes * self.state.schedule.ps_per_byte).max()))
        if rounds > _SEPARATE_ROUNDS:
            wire_ps = time_ps - (time_ps - busy_ps) / rounds
            # Halfway between bursts at line rate and an even stream: packets take turns, and members drift apart.
            self.duty = math.sqrt(busy_ps / max(1.0, wire_ps))
        self._round_ps = busy_ps / max(1, rounds if self._traffic.chunks == 1 else self._traffic.chunks)
        stages = max(1, rounds) if self._in_stages else 1
        self._marks = _marks(profile, stages, wire_ps, max(earliest_ps, self._position_ps))
        self.wake_at(self._started_ps)

    def _enter_epoch(self) -> None:
        self._leave_wire()
        self._epoch = self.state.schedule.at(max(self._started_ps, int(self.env.now)))
        profile, sound_ps = self._epoch.profile(self._sound, self._exact), max(1, self._sound.sample.time_ps)
        # How fast its position moves with no one else on its links.
        self._pace_alone = sound_ps / max(1, profile.sample.time_ps) if profile else 0.0
        self._profile, self.mask = profile or self._sound, profile.mask if profile else 0
        self._errors_per_ps = self._epoch.expected_errors(self._profile) / sound_ps
        self._load: Floats | None = None

    def _leave_wire(self) -> None:
        if self._on_wire:
            self._on_wire = False
            self.state.sharing.remove(self)

    def load(self) -> Floats:
        if self._load is None:
            busy_ps = self._profile.bundle_bytes * self._epoch.ps_per_byte
            self._load = busy_ps / max(1.0, busy_ps.max()) * self.duty
        return self._load

    def burst_ps(self) -> float:
        self._catch_up()
        return max(1.0, self._wire_until_ps - self._position_ps if self._in_stages else self._round_ps)

    def pace(self, speed: float) -> None:
        self._catch_up()
        self.speed = speed
        self._set_timer()

    @property
    def _rate(self) -> float:
        return self._pace_alone * self.speed / (self.duty + (1 - self.duty) * self.speed) if self.speed else 0.0

    def _catch_up(self) -> None:
        moved_ps = (self.env.now - self._since_ps) * self._rate
        self._position_ps += moved_ps
        self._expected_errors += moved_ps * self._errors_per_ps
        self._since_ps = int(self.env.now)

    def _set_timer(self) -> None:
        left_ps, rate = self._marks[-1].at_ps - self._position_ps, self._rate
        self._due_ps = self._since_ps + round(left_ps / rate) if rate else math.inf
        self.wake_at(min(self._due_ps, self._epoch.end_ps))

    def wake(self) -> None:
        self._catch_up()
        if self.env.now >= self._due_ps:
            self._position_ps = self._marks[-1].at_ps
        if self.env.now >= self._epoch.end_ps:
            self._enter_epoch()
        while self._marks and self._marks[-1].at_ps <= self._position_ps:
            mark = self._marks.pop()
            if mark.wire_until_ps != self._wire_until_ps:
                self._leave_wire()
            self._wire_until_ps = mark.wire_until_ps
            if mark.members:
                self._release(mark.members)
        if self._marks:
            self._set_timer()
            if self._wire_until_ps and not self._on_wire:
                self._on_wire = True
                self.state.sharing.add(self)

    def _release(self, members: list[int]) -> None:
        if self._lost_ps is None:
            # What lost frames add is settled as the first member finishes.
            left_ps = max(0.0, self._sound.sample.time_ps - self._position_ps)
            span_ps = (self._started_ps, int(self.env.now) + round(left_ps / (self._pace_alone or 1)))
            expected_errors = self._expected_errors + left_ps * self._errors_per_ps
            self._lost_ps = self._losses.draw(self._profile, span_ps, expected_errors)
        delay_ps, held = self._sound.choice.tail_ps + self._lost_ps, self._losses.held
        for member in held.keys() & members:
            held[member].release(self._finished[member], delay_ps)
        over: simpy.Event = self.env.timeout(delay_ps)
        over.callbacks.append(partial(succeed, [self._finished[member] for member in members if member not in held]))
        if not self._marks:
            self.state.ledger.add(self._profile, self._epoch, 1)
            over = self.env.all_of([over, *(self._finished[member] for member in held)]) if held else over
            over.callbacks.append(partial(succeed, [self._done]))
