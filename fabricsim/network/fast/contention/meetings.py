"""Of flows that are on the same links, those that can hold each other up."""

import functools
import itertools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from fabricsim.network.fast.contention.flow import Flow
from fabricsim.network.fast.link_groups import LinkGroups

# Acknowledgements alone do not make a full link a crowded one.
_CROWDED = 1.1
# Two that both come in bursts meet if one has this share of a link that the other fills.
_NOTABLE_USE = 0.01
# Steps with this share of a transfer's link throttle it, so that it builds less of a queue at its other end.
_THROTTLING_USE = 0.2


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits).bit_length() - 1
        bits ^= lowest


def shared_mask(flows: Sequence[Flow]) -> int:
    """Of the link groups that two of these use."""
    used = shared = 0
    for flow in flows:
        used, shared = used | flow.mask, shared | used & flow.mask
    return shared


def _crowded(flows: Sequence[Flow], groups: LinkGroups) -> int:
    """The mask of the link groups on which two of these can be in each other's way."""
    if not (shared := shared_mask(flows)):
        return 0
    hot = groups.mask(sum((flow.peak for flow in flows[1:]), flows[0].peak) > _CROWDED) | groups.hashed_mask & shared
    spread = hot
    for flow in flows:
        # One sender cannot overfill a link by itself.
        if flow.is_long and (flow.mask & hot or (flow.mask & groups.sender_mask).bit_count() > 1):
            spread |= flow.mask
    return spread & shared


class Meetings:
    """Queues form where a link is asked for more than it has, or ECMP may send two connections one way.

    Pauses and lack of credits then spread back over every link of a long flow that has caused them.
    Sets of flows are bits here, by their places in `flows`.
    """

    def __init__(self, flows: Sequence[Flow], groups: LinkGroups, apart: Container[tuple[Flow, Flow]]) -> None:
        """Steps and transfers that are `apart` are taken not to meet."""
        self._flows, self._meets = flows, [0] * len(flows)
        self._long = sum(flow.is_long << number for number, flow in enumerate(flows))
        crowded = _crowded(flows, groups)
        present = [(number, flow) for number, flow in enumerate(flows) if flow.mask & crowded]
        for (first, one), (second, other) in itertools.combinations(present, 2):
            if not (common := one.mask & other.mask & crowded) or (one, other) in apart or (other, one) in apart:
                continue
            if not (one.is_long or other.is_long):
                at = groups.of_mask(common)
                if max((one.use * other.peak)[at].max(), (other.use * one.peak)[at].max()) < _NOTABLE_USE:
                    continue
            self._meets[first] |= 1 << second
            self._meets[second] |= 1 << first

    def _reached(self, start: int, among: int) -> int:
        """The flow at `start`, those `among` these that it meets, and those that they meet in turn."""
        found = front = 1 << start
        while front:
            met = functools.reduce(operator.or_, map(self._meets.__getitem__, _members(front)))
            front = met & among & ~found
            found |= front
        return found

    def _throttling(self, long: int, but: int) -> int:
        """The steps, `but` for these, that take much of a link from one of the long flows."""
        found = 0
        for number in _members(long):
            for other in _members(self._meets[number] & ~self._long & ~but & ~found):
                if (self._flows[other].use * self._flows[number].peak).max() >= _THROTTLING_USE:
                    found |= 1 << other
        return found

    def _listed(self, bits: int) -> list[Flow]:
        return [self._flows[number] for number in _members(bits)]

    def groups(self) -> Iterator[tuple[list[Flow], int]]:
        """No flow meets one of another group. Each comes with its bits, for `views`."""
        left = (1 << len(self._flows)) - 1
        while left:
            group = self._reached(next(_members(left)), left)
            left &= ~group
            yield self._listed(group), group

    def views(self, group: int) -> Iterator[tuple[list[Flow], list[Flow]]]:
        """Each set that runs as an episode, with those of it whose pace that tells.

        Steps meet their neighbours, all the long flows that those run into, and the steps that throttle those.
        """
        if group.bit_count() <= 2:
            yield self._listed(group), self._listed(group)
            return
        unseen = group & self._long
        for number in _members(group & ~self._long):
            long = self._reached(number, self._long)
            unseen &= ~long
            view = long | self._meets[number]
            yield self._listed(view | self._throttling(long & self._long, view)), self._listed(long)
        while unseen:
            long = self._reached(next(_members(unseen)), self._long)
            unseen &= ~long
            yield self._listed(long), self._listed(long)


def fair_speeds(flows: Sequence[Flow], felt: Sequence[Flow], class_weights: Mapping[str, float]) -> list[float]:
    """With no packet run: bytes take longer by what others use of their links, where one of the two is `felt`."""
    first = next(iter(class_weights.values()))
    weights = np.array([class_weights.get(flow.demand.traffic_class, first) for flow in flows])
    is_felt = np.array(list(map(set(felt).__contains__, flows)))
    shares = np.minimum(1, weights / weights[:, None]) * (is_felt | is_felt[:, None])
    np.fill_diagonal(shares, 0)
    peaks = np.array([flow.peak for flow in flows])
    asked = np.where(peaks > 0, peaks + shares @ np.array([flow.use for flow in flows]), 0)
    # A link holds a flow up only for the part of its bytes that cross it.
    longer = np.minimum(np.maximum(0, asked - 1), asked * peaks / _NOTABLE_USE / 10).max(axis=1)
    on_wire = np.array([min(1.0, flow.demand.busy_ps.max() / max(1.0, flow.demand.time_ps)) for flow in flows])
    return list((1 / (1 + longer * on_wire)).tolist())
