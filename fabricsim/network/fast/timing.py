"""The times of a Series, from its groups' profiles. `loops/finish.py` turns them and arrivals into finishes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.loops.finish import finish_even, finish_uneven
from fabricsim.network.fast.microbenchmark import FRAME_ERRORS
from fabricsim.network.fast.profiles import Profile
from fabricsim.packet.native.loops import compiled
from fabricsim.topology.plane import Floats, Ints


def _by_group(times_ps: list[np.ndarray]) -> np.ndarray:
    """[draws, repeats, members] of each group, as [draws, repeats, groups, members]."""
    return times_ps[0][:, :, None] if len(times_ps) == 1 else np.stack(np.broadcast_arrays(*times_ps), axis=2)


def _whole(times_ps: Floats) -> Ints:
    return np.rint(times_ps).astype(np.int64, order="C")


@dataclass(frozen=True, eq=False)
class FastTiming:
    """A Timing. Totals have a row for each draw, or one for all."""

    profiles: Sequence[Profile]
    repeats: int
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
        launch_ps, floor_ps, tail_ps, library_ps = np.array(
            [(each.launch_ps, each.floor_ps, each.tail_ps, each.library_ps) for each in choices]
        ).T[..., None]
        time_ps, after_ps = _by_group([p.time_ps for p in profiles]), _by_group([p.after_ps for p in profiles])
        counts, loads, uncertain_ps = profiles[0].counts, profiles[0].loads, profiles[0].uncertain_ps
        if len(profiles) > 1:
            counts, loads = np.sum([p.counts for p in profiles], axis=0), np.sum([p.loads for p in profiles], axis=0)
            own_ps = np.array([profile.loads[:, 0] for profile in profiles]) * ps_per_byte
            crowded_ps = np.where(own_ps > 0, loads[:, 0] * ps_per_byte, 0).max(axis=2) - own_ps.max(axis=2)
            time_ps, after_ps = (each + crowded_ps.T[:, None, :, None] for each in (time_ps, after_ps))
            uncertain_ps = np.max([p.uncertain_ps for p in profiles], axis=0) + crowded_ps.max(axis=0) / 2
        moving_ps = np.array([each.moving_ps for each in choices])[:, None]
        ports_ps = None
        if ports := [profile.ports_ps for profile in profiles if profile.ports_ps]:
            sending_ps, receiving_ps = (_by_group(list(each)) for each in zip(*ports, strict=True))
            if choices[0].paced:
                moving_ps = np.maximum(sending_ps, receiving_ps).max(axis=-1, keepdims=True)
            if choices[0].protocol.direction == "pull":
                # No load starts before every member has flagged, and then all wait for the busiest sender.
                after_ps = after_ps + np.maximum(receiving_ps, sending_ps.max(axis=-1, keepdims=True))
            elif choices[0].protocol.handshake:
                # Nothing can be sent to a member before it has come.
                after_ps = after_ps + np.maximum(receiving_ps, sending_ps.max(axis=-1, keepdims=True))
                sending_ps = np.maximum(sending_ps, receiving_ps)
                after_ps -= sending_ps.max(axis=-1, keepdims=True)
            ports_ps = None if choices[0].protocol.direction == "pull" else (sending_ps, receiving_ps)
        # Copies that outlast the wire are the library's time, and so are the wire's waits for a kernel that paces it.
        copying_ps = np.maximum(0, floor_ps - time_ps)
        if choices[0].paced:
            copying_ps = np.maximum(copying_ps, np.array([each.issue_ps for each in choices])[:, None] - moving_ps)
        return cls(
            profiles,
            repeats,
            launch_ps + tail_ps + _whole(after_ps),
            (launch_ps + floor_ps + tail_ps)[None, None],
            library_ps + _whole(copying_ps),
            ports_ps,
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

    @cached_property
    def time_ps(self) -> float:
        """Of a mean repeat in the first draw, without the launch and the tail."""
        return max(float(profile.time_ps[0].mean()) for profile in self.profiles)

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
