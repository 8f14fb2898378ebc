"""Which op waited for which, and how long the host then kept it waiting, from when each was launched and ran."""

import heapq
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fabricsim.traces.recording import COMMUNICATION

# Older traces round times to whole microseconds.
_ROUNDING_NS = 1000
# A kernel starts within this long of its launch, unless something holds it.
_LAUNCH_NS = 20_000
# Past this many, looking at every stream for every op would take hours.
_MOST_STREAMS = 256


@dataclass
class Timeline:
    """One GPU's ops, a column for each thing that is known of them."""

    # Whether the trace has calls that wait. Without them, timing is the only evidence.
    has_waits: bool
    kinds: "array[int]"
    streams: "array[int]"
    starts_ns: "array[int]"
    ends_ns: "array[int]"
    # When the host launched it, or its start where that is unknown.
    launches_ns: "array[int]"
    # The launching thread, or -1.
    threads: "array[int]"
    # Whether its thread made a stream or itself wait since its last launch.
    waited: "array[int]"
    # Dependencies that are certain.
    known: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list), init=False)

    def add(self, stream: int, start_ns: int, end_ns: int, launch_ns: int) -> int:
        """Append a collective that has no kernel."""
        values = (COMMUNICATION, stream, start_ns, end_ns, launch_ns, -1, 0)
        columns = (self.kinds, self.streams, self.starts_ns, self.ends_ns, self.launches_ns, self.threads, self.waited)
        for column, value in zip(columns, values, strict=True):
            column.append(value)
        return len(self.kinds) - 1


def _held_by(timeline: Timeline, op: int, other: int, free_ns: int) -> bool:
    """Whether `op` waited for `other`, which ended on another stream while its own, free since `free_ns`, was idle."""
    start_ns, end_ns = timeline.starts_ns[op], timeline.ends_ns[other]
    held_ns, lag_ns = end_ns - free_ns, start_ns - end_ns
    queued = timeline.threads[op] < 0 or timeline.launches_ns[op] + _LAUNCH_NS < end_ns
    if timeline.waited[op] or (queued and held_ns >= lag_ns):
        return True
    if timeline.kinds[other] != COMMUNICATION:
        # Timing an op from its own stream's distant past would pin it there, however fast the fabric.
        return start_ns - free_ns > _LAUNCH_NS or timeline.kinds[op] == COMMUNICATION
    return not timeline.has_waits and (free_ns <= timeline.starts_ns[other] + _ROUNDING_NS or lag_ns * 10 < held_ns)


class _Streams:
    """The ops that have been placed so far, in order of start."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.placed: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self.places = array("q", [-1]) * len(timeline.kinds)
        self.running: list[tuple[int, int]] = []
        # The latest kernel and the latest collective to have ended.
        self.ended: dict[bool, int] = {}
        # For two streams, the place of the second's latest op that the first already waits for.
        self.reached: dict[tuple[int, int], int] = defaultdict(lambda: -1)

    def _launched_before(self, op: int) -> Iterator[int]:
        """A collective reads what was launched before it, and a wait is for the last thing launched."""
        kinds, launches_ns = self.timeline.kinds, self.timeline.launches_ns
        for ops in self.placed.values() if len(self.placed) <= _MOST_STREAMS else ():
            if at := bisect_right(ops, launches_ns[op], key=launches_ns.__getitem__):
                other = ops[at - 1]
                in_time = self.timeline.ends_ns[other] <= self.timeline.starts_ns[op] + _ROUNDING_NS
                if in_time and not kinds[other] == kinds[op] == COMMUNICATION:
                    yield other

    def place(self, op: int, place: int, origin_ns: int) -> list[int]:
        """Returns the ops of other streams that it waits for."""
        timeline, running = self.timeline, self.running
        streams, ends_ns = timeline.streams, timeline.ends_ns
        stream, started_ns = streams[op], timeline.starts_ns[op] + _ROUNDING_NS
        while running and running[0][0] <= started_ns:
            done = heapq.heappop(running)[1]
            self.ended[timeline.kinds[done] == COMMUNICATION] = done
        own = self.placed[stream]
        free_ns = ends_ns[own[-1]] if own else origin_ns
        causes, after = timeline.known.pop(op, []), []
        for other in self.ended.values():
            if ends_ns[other] > free_ns and streams[other] != stream and _held_by(timeline, op, other, free_ns):
                causes.append(other)
        if timeline.waited[op] or timeline.kinds[op] == COMMUNICATION:
            causes += self._launched_before(op)
        for other in causes and sorted(causes, key=self.places.__getitem__, reverse=True):
            if streams[other] != stream and self.places[other] > self.reached[stream, streams[other]]:
                self.reached[stream, streams[other]] = self.places[other]
                after.append(other)
        self.places[op] = place
        own.append(op)
        heapq.heappush(running, (ends_ns[op], op))
        return after


def schedule(timeline: Timeline, order: "array[int]") -> Iterator[tuple[int, list[int], int]]:
    """Each op of `order`, which is by start, with the ops of other streams that it waits for and its gap.

    Replayed with their recorded times, the ops start when they did. Kernels of a stream may overlap a little, yet keep
    their whole times: later gaps give that back.
    """
    streams, origin_ns = _Streams(timeline), timeline.starts_ns[order[0]]
    replayed_ends_ns = array("q", [0]) * len(timeline.kinds)
    free_ns: dict[int, int] = defaultdict(lambda: origin_ns)
    for place, op in enumerate(order):
        after, stream, start_ns = streams.place(op, place, origin_ns), timeline.streams[op], timeline.starts_ns[op]
        ready_ns = free_ns[stream]
        for other in after:
            ready_ns = max(ready_ns, replayed_ends_ns[other])
        gap_ns = start_ns - ready_ns if start_ns > ready_ns else 0
        yield op, after, gap_ns
        free_ns[stream] = replayed_ends_ns[op] = ready_ns + gap_ns + timeline.ends_ns[op] - start_ns
