"""The fast fidelity's one rule for when members finish, given when they arrive. Evaluator and executor both use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fabricsim.network.fast.microbenchmark import FRAME_ERRORS
from fabricsim.network.fast.profiles import Profile
from fabricsim.topology.plane import Floats, Ints


def _whole(times_ps: Floats) -> Ints:
    return np.rint(times_ps).astype(np.int64)


def _part(times_ps: Ints, repeats: slice) -> Ints:
    return times_ps if times_ps.shape[1] == 1 else times_ps[:, repeats]


@dataclass(frozen=True, eq=False)
class FastTiming:
    """Times broadcast to [draws, repeats, groups, members]. Totals have a row for each draw, or one for all."""

    profiles: Sequence[Profile]
    repeats: int
    # From the last arrival; for uneven traffic, from when the member's data would have passed at line rate.
    after_ps: Ints
    # From the last arrival: the launch, the copies and the tail.
    floor_ps: Ints
    library_ps: Ints
    # For uneven traffic: each member's payload at line rate, and how much of the busiest receiver's has passed by
    # the time that the first, second and further senders must have come.
    uneven_ps: tuple[Ints, Ints, Ints] | None
    counts: Floats
    loads: Floats
    uncertain_ps: Floats

    @classmethod
    def of(cls, profiles: Sequence[Profile], repeats: int, ps_per_byte: Floats) -> Self:
        """The groups run side by side, and slow each other where together they fill a link that one alone does not."""
        choices = [profile.choice for profile in profiles]
        launch_ps, floor_ps, tail_ps, library_ps = np.array(
            [(each.launch_ps, each.floor_ps, each.tail_ps, each.library_ps) for each in choices]
        ).T[..., None]
        finish_ps = np.stack([profile.finish_ps for profile in profiles], axis=2)
        loads, uncertain_ps = sum(p.loads for p in profiles), np.max([p.uncertain_ps for p in profiles], axis=0)
        assert isinstance(loads, np.ndarray)
        if len(profiles) > 1:
            own_ps = np.array([profile.loads[:, 0] for profile in profiles]) * ps_per_byte
            crowded_ps = np.where(own_ps > 0, loads[:, 0] * ps_per_byte, 0).max(axis=2) - own_ps.max(axis=2)
            finish_ps = finish_ps + crowded_ps.T[:, None, :, None]
            uncertain_ps = uncertain_ps + crowded_ps.max(axis=0) / 2
        # Copies that outlast the wire are the library's time.
        library_ps = library_ps + _whole(np.maximum(0, floor_ps - finish_ps.max(axis=-1, keepdims=True)))
        after_ps, uneven_ps = launch_ps + tail_ps + _whole(finish_ps), None
        if profiles[0].sending_ps is not None:
            sending_ps = _whole(np.stack([p.sending_ps for p in profiles if p.sending_ps is not None], axis=2))
            receiving_ps = _whole(np.stack([p.receiving_ps for p in profiles if p.receiving_ps is not None], axis=2))
            if choices[0].protocol.handshake:
                # Nothing can be sent to a member before it has come.
                sending_ps = np.maximum(sending_ps, receiving_ps)
            after_ps -= np.maximum(receiving_ps, sending_ps.max(axis=-1, keepdims=True))
            members = finish_ps.shape[-1]
            uneven_ps = (
                sending_ps,
                receiving_ps,
                receiving_ps.max(axis=-1, keepdims=True) // members * np.arange(members),
            )
        counts = np.sum([profile.counts for profile in profiles], axis=0) * repeats
        floor_ps = (launch_ps + floor_ps + tail_ps)[None, None]
        return cls(
            profiles,
            repeats,
            after_ps,
            floor_ps,
            library_ps,
            uneven_ps,
            counts,
            loads * repeats,
            uncertain_ps * repeats,
        )

    @property
    def algorithms(self) -> list[str]:
        return [profile.choice.algorithm for profile in self.profiles]

    @property
    def varies(self) -> bool:
        return len(self.after_ps[0]) > 1

    @property
    def frame_errors(self) -> Floats:
        return self.counts[:, FRAME_ERRORS]

    def finish_ps(self, arrivals_ps: Ints, repeats: slice) -> Ints:
        after_ps, floor_ps = _part(self.after_ps, repeats), _part(self.floor_ps, repeats)
        if self.uneven_ps is None:
            return np.asarray(arrivals_ps.max(axis=-1, keepdims=True) + np.maximum(after_ps, floor_ps))
        # Members that come early send early, and one with little to send may come late at no cost.
        sending_ps, receiving_ps, drained_ps = (_part(each, repeats) for each in self.uneven_ps)
        in_order_ps = np.sort(arrivals_ps)
        sent_ps = (arrivals_ps + sending_ps).max(axis=-1, keepdims=True)
        received_ps = (in_order_ps - drained_ps).max(axis=-1, keepdims=True) + receiving_ps
        return np.asarray(np.maximum(np.maximum(sent_ps, received_ps) + after_ps, in_order_ps[..., -1:] + floor_ps))
