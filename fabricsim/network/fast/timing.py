"""The times of a Series, from its groups' profiles. `loops/finish.py` turns them and arrivals into finishes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.loops import protocols as loop
from fabricsim.loops.finish import finish_even, finish_uneven
from fabricsim.loops.steps import sum_timings
from fabricsim.network.fast.microbenchmark import COUNTS, FRAME_ERRORS
from fabricsim.network.fast.profile import Profile
from fabricsim.packet.native.loops import compiled
from fabricsim.topology.plane import Floats, Ints

_EVEN = np.zeros((0, 0, 0, 0), np.int64)


def _by_group(times_ps: list[np.ndarray]) -> np.ndarray:
    """[draws, repeats, members] of each group, as [draws, repeats, groups, members]."""
    return times_ps[0][:, :, None] if len(times_ps) == 1 else np.stack(np.broadcast_arrays(*times_ps), axis=2)


@dataclass(eq=False, slots=True)
class FastTiming:
    """A Timing. Totals have a row for each draw, or one for all."""

    profiles: Sequence[Profile]
    repeats: int
    # Of a mean repeat in the first draw, without the launch and the tail.
    time_ps: float
    after_ps: Ints
    floor_ps: Ints
    library_ps: Ints
    ports_ps: tuple[Ints, Ints] | None
    counts: Floats
    loads: Floats
    uncertain_ps: Floats
    # On the GPUs where they run. For experts, with each member's tokens.
    operations: tuple[Operation, ...]
    tokens: Ints | None

    @classmethod
    def of(
        cls,
        profiles: Sequence[Profile],
        repeats: int,
        ps_per_byte: Floats,
        operations: tuple[Operation, ...],
        tokens: Ints | None = None,
    ) -> Self:
        """The groups run side by side, and slow each other where together they fill a link that one alone does not."""
        choices = [profile.choice for profile in profiles]
        time_ps, after_ps = _by_group([p.time_ps for p in profiles]), _by_group([p.after_ps for p in profiles])
        counts, loads, uncertain_ps = profiles[0].counts, profiles[0].loads, profiles[0].uncertain_ps
        if len(profiles) > 1:
            counts, loads = np.sum([p.counts for p in profiles], axis=0), np.sum([p.loads for p in profiles], axis=0)
            own_ps = np.array([profile.loads[:, 0] for profile in profiles]) * ps_per_byte
            crowded_ps = np.where(own_ps > 0, loads[:, 0] * ps_per_byte, 0).max(axis=2) - own_ps.max(axis=2)
            time_ps, after_ps = (each + crowded_ps.T[:, None, :, None] for each in (time_ps, after_ps))
            uncertain_ps = np.max([p.uncertain_ps for p in profiles], axis=0) + crowded_ps.max(axis=0) / 2
        protocol, manner, sending_ps, receiving_ps = choices[0].protocol, loop.PUSH, _EVEN, _EVEN
        if ports := [profile.ports_ps for profile in profiles if profile.ports_ps]:
            sending_ps, receiving_ps = _by_group([each[0] for each in ports]), _by_group([each[1] for each in ports])
            manner = loop.PULL if protocol.direction == "pull" else loop.HANDSHAKE if protocol.handshake else manner
            sending_ps = sending_ps.copy() if manner == loop.HANDSHAKE else sending_ps
        table = [(c.launch_ps, c.floor_ps, c.tail_ps, c.library_ps, c.issue_ps, c.moving_ps) for c in choices]
        shape = after_ps.shape if manner == loop.PUSH else sending_ps.shape
        found = np.empty(shape, np.int64), np.empty((1, 1, len(table), 1), np.int64), np.empty(time_ps.shape, np.int64)
        wire = np.ascontiguousarray(time_ps), np.ascontiguousarray(after_ps), sending_ps, receiving_ps
        mean_ps = compiled(loop.add_protocol)(np.array(table, np.int64), choices[0].paced, manner, *wire, *found)
        return cls(
            profiles,
            repeats,
            mean_ps,
            *found,
            (sending_ps, receiving_ps) if ports and manner != loop.PULL else None,
            counts * repeats,
            loads * repeats,
            uncertain_ps * repeats,
            operations,
            tokens,
        )

    @property
    def algorithms(self) -> list[str]:
        return [profile.choice.algorithm for profile in self.profiles]

    @property
    def frame_errors(self) -> Floats:
        return self.counts[:, FRAME_ERRORS]

    def slowed(self, share: float) -> Self:
        """With each repeat later by this share of its time."""
        return replace(self, after_ps=self.after_ps + round(share * self.time_ps))

    def finish_ps(self, arrivals_ps: Ints) -> Ints:
        """Of a lone operation."""
        finish_ps, after_ps, floor_ps = np.empty_like(arrivals_ps), self.after_ps[0, 0, 0], self.floor_ps.item(0)
        if self.ports_ps is None:
            compiled(finish_even)(arrivals_ps, after_ps, floor_ps, finish_ps)
        else:
            sending_ps, receiving_ps = (each[0, 0, 0] for each in self.ports_ps)
            bins = np.empty((2, len(arrivals_ps) + 1), np.int64)
            compiled(finish_uneven)(arrivals_ps, after_ps, floor_ps, sending_ps, receiving_ps, bins, finish_ps)
        return finish_ps


def totals_of(timings: Sequence[FastTiming], draws: int) -> tuple[Floats, Floats, float]:
    """Their counts, loads and uncertain time in the first so many draws. There must be one at least."""
    counts, loads = np.zeros(len(COUNTS)), np.zeros(timings[0].loads.shape[1:])
    arrays = (
        [each.counts for each in timings],
        [each.loads for each in timings],
        [each.uncertain_ps for each in timings],
    )
    return counts, loads, compiled(sum_timings)(*arrays, len(timings), draws, counts, loads)
