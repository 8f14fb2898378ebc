"""Of flows that are on the same links, those that can hold each other up."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fabricsim.network.fast.contention.flow import Flow
from fabricsim.network.fast.microbenchmark import Microbenchmark
from fabricsim.topology.plane import Mask

# Acknowledgements alone do not make a full link a crowded one.
_CROWDED = 1.1
# Two that both come in bursts meet if one has this share of a link that the other fills.
_NOTABLE_USE = 0.01


def _reached(start: Mask, meets: Mask, through: Mask) -> Mask:
    """Those that `start` meets, and those that they meet in turn if they are among `through`."""
    found, front = start.copy(), start
    while front.any():
        new = meets[front].any(axis=0) & ~found
        found |= new
        front = new & through
    return found


class Meetings:
    """Queues form where a link is asked for more than it has, or ECMP may send two connections one way.

    Pauses and lack of credits then spread back over every link of a long flow that has caused them.
    """

    def __init__(self, flows: Sequence[Flow], system: Microbenchmark) -> None:
        self._flows = np.array(flows, dtype=object)
        self._long = np.array([flow.is_long for flow in flows], dtype=bool)
        self._meets = np.zeros((len(flows), len(flows)), bool)
        if len(flows) < 2:
            return
        peaks, groups = np.array([flow.peak for flow in flows]), system.link_groups
        uses = peaks > 0
        hot = (peaks.sum(axis=0) > _CROWDED) | (groups.hashed & (uses.sum(axis=0) > 1))
        sending = peaks[:, groups.sender >= 0]
        # One sender cannot overfill a link by itself.
        hot |= uses[self._long & (uses[:, hot].any(axis=1) | ((sending > 0).sum(axis=1) > 1))].any(axis=0)
        shared = hot & (uses.sum(axis=0) > 1)
        self._meets = uses[:, shared].astype(np.float32) @ uses[:, shared].T.astype(np.float32) > 0
        for number in np.flatnonzero(~self._long).tolist():
            notable = (flows[number].use[shared] * peaks[:, shared]).max(axis=1, initial=0) >= _NOTABLE_USE
            self._meets[number] &= self._long | notable
        self._meets |= self._meets.T
        np.fill_diagonal(self._meets, False)

    def _one(self, number: int) -> Mask:
        return np.asarray(np.arange(len(self._flows)) == number)

    def groups(self) -> Iterator[list[Flow]]:
        """No flow meets one of another group."""
        left = np.ones(len(self._flows), bool)
        while left.any():
            group = _reached(self._one(int(left.argmax())), self._meets, left)
            left &= ~group
            yield self._flows[group].tolist()

    def views(self, group: Sequence[Flow]) -> Iterator[tuple[list[Flow], list[Flow]]]:
        """Each set that runs as an episode, with those of it whose pace that tells.

        Steps meet their neighbours, and all the long flows that those run into. They pass nothing on themselves.
        """
        if len(group) <= 2:
            yield list(group), list(group)
            return
        own = np.array([flow in group for flow in self._flows], dtype=bool)
        unseen = own & self._long
        for number in np.flatnonzero(own & ~self._long).tolist():
            start = self._one(number)
            long = _reached(start, self._meets & self._long, self._long)
            unseen &= ~long
            yield self._flows[long | self._meets[number]].tolist(), self._flows[long].tolist()
        while unseen.any():
            long = _reached(self._one(int(unseen.argmax())), self._meets & self._long, self._long)
            unseen &= ~long
            yield self._flows[long].tolist(), self._flows[long].tolist()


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
