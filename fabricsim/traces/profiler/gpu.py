"""One GPU's events from a profiler trace, joined to their launches and turned into a recording."""

from array import array
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabricsim.traces.profiler.events import UNKNOWN, Events
from fabricsim.traces.profiler.streams import Timeline, schedule
from fabricsim.traces.recording import (
    COMMUNICATION,
    HOST,
    KERNEL,
    Recording,
)

Ints = NDArray[np.int64]

# Exchanges in two launches take this many streams by turns. DeepEP has buffers for two.
_MOST_UNDER_WAY = 2


def _column(values: Any) -> "array[int]":
    column = array("q")
    column.frombytes(np.ascontiguousarray(values, np.int64).view(np.uint8).data)
    return column


def _table(column: "array[int]", width: int) -> Ints:
    return np.frombuffer(column, np.int64).reshape(-1, width)


def _launch_rows(launches: Ints, correlations: Ints, starts_ns: Ints) -> Ints:
    """Each op's launch, if it has one. Joined profiles repeat their ids, so it is the latest before the op."""
    ids, times_ns = np.sort(launches[:, 0]), np.sort(launches[:, 1])

    def keys(correlation: Ints, time_ns: Ints | int) -> Ints:
        return np.searchsorted(ids, correlation) * (len(ids) + 1) + np.searchsorted(times_ns, time_ns, "right")

    own = keys(launches[:, 0], launches[:, 1])
    rows = np.argsort(own)
    own = own[rows]
    first = np.searchsorted(own, keys(correlations, -(2**62)))
    latest = np.searchsorted(own, keys(correlations, starts_ns), "right") - 1
    return np.asarray(rows[np.maximum(first, latest).clip(max=len(rows) - 1)])


class Gpu:
    """An op is a place in `events.names` and in the timeline's columns."""

    def __init__(self, recording: Recording, events: Events) -> None:
        self.recording, self.events = recording, events
        gpu = _table(events.gpu, 7)
        devices, counts = np.unique(gpu[:, 1], return_counts=True)
        self.device = int(devices[counts.argmax()]) if len(gpu) else 0
        if len(devices) > 1:
            recording.notes[f"only device {self.device}, the busiest of {len(devices)} in the file, is imported"] = 1
        kinds, _, streams, starts_ns, ends_ns = gpu.T[:5]
        self.correlations, self.external_ids = gpu[:, 5].copy(), gpu[:, 6].copy()
        self.used = gpu[:, 1] == self.device
        launches_ns, threads = starts_ns.copy(), np.full(len(gpu), UNKNOWN)
        if len(launches := _table(events.launches, 3)):
            rows = _launch_rows(launches, self.correlations, starts_ns)
            found = (launches[rows, 0] == self.correlations) & (self.correlations != UNKNOWN)
            launches_ns[found], threads[found] = launches[rows[found], 1], launches[rows[found], 2]
            first_id, first_ns = launches[:, :2].min(axis=0).tolist()
            for op, facts in events.communications.items():
                is_early = starts_ns[op] < first_ns or UNKNOWN < self.correlations[op] < first_id
                facts.missed_launch = bool(is_early and not found[op])
        del events.launches, launches
        columns = (kinds, streams.clip(min=0), starts_ns, ends_ns, launches_ns, threads, np.zeros_like(threads))
        self.timeline = Timeline(len(events.waits) > 0, *map(_column, columns))
        self.spare_stream = int(streams.max(initial=0)) + 1
        # The ops in order of launch, and when that was.
        by_launch = np.lexsort((starts_ns, launches_ns))
        del events.gpu, gpu, kinds, _, streams, starts_ns, ends_ns, columns
        self.launched = _column(by_launch[self.used[by_launch]])
        self.launched_ns = _column(launches_ns[self.launched])
        # A kernel may carry a batch of sends and receives.
        self.batches = {op: [facts, *facts.beside] for op, facts in events.communications.items()}
        events.communications.clear()
        self.claimed: set[int] = set()
        # For a launch that only sends, the one that receives.
        self.received_at: dict[int, int] = {}

    def absorb(self, op: int, into: int) -> None:
        """Merge a collective's second kernel into it, adding that kernel's time."""
        timeline = self.timeline
        timeline.starts_ns[into] = min(timeline.starts_ns[into], timeline.starts_ns[op])
        timeline.ends_ns[into] = max(timeline.ends_ns[into], timeline.ends_ns[op])
        timeline.launches_ns[into] = min(timeline.launches_ns[into], timeline.launches_ns[op])
        self.used[op] = False
        self.batches.pop(op, None)

    def make_kernel(self, op: int) -> None:
        del self.batches[op]
        self.timeline.kinds[op] = KERNEL

    def mark_waits(self) -> None:
        """A wait that the trace resolves is certain. Any other is taken to be for the thread's next launch."""
        timeline, launched = self.timeline, np.asarray(self.launched)
        by_stream: dict[int, Ints] = {}
        for stream, correlation, other_stream, recorded in self.events.stream_waits:
            for each in {stream, other_stream} - by_stream.keys():
                ops = launched[np.asarray(timeline.streams)[launched] == each]
                by_stream[each] = ops[np.argsort(self.correlations[ops], kind="stable")]
            waiter = bisect_right(by_stream[stream], correlation, key=self.correlations.__getitem__)
            awaited = bisect_left(by_stream[other_stream], recorded, key=self.correlations.__getitem__)
            if waiter < len(by_stream[stream]) and awaited:
                timeline.known[int(by_stream[stream][waiter])].append(int(by_stream[other_stream][awaited - 1]))
        waits = _table(self.events.waits, 3)
        waits = waits[~np.isin(waits[:, 0], [wait[1] for wait in self.events.stream_waits])]
        threads = np.asarray(timeline.threads)[launched]
        for thread in np.intersect1d(waits[:, 2], threads):
            places = np.flatnonzero(threads == thread)
            following = np.searchsorted(np.asarray(self.launched_ns)[places], waits[waits[:, 2] == thread, 1])
            np.asarray(timeline.waited)[launched[places[following[following < len(places)]]]] = 1

    def next_launch(self, time_ns: int) -> int | None:
        at = bisect_left(self.launched_ns, time_ns)
        return self.launched[at] if at < len(self.launched) else None

    def record(self, epoch_ns: int) -> None:
        """The file's times count from `epoch_ns`."""
        timeline, recording = self.timeline, self.recording
        ops = np.concatenate([np.flatnonzero(self.used), np.arange(len(self.used), len(timeline.kinds))])
        if not len(ops):
            return
        starts_ns, launches_ns = np.asarray(timeline.starts_ns)[ops], np.asarray(timeline.launches_ns)[ops]
        recording.span_ns = int(np.asarray(timeline.ends_ns)[ops].max() - starts_ns.min())
        recording.start_ns = epoch_ns + int(starts_ns.min())
        order = _column(ops[np.lexsort((launches_ns, starts_ns))])
        del ops, starts_ns, launches_ns, self.launched, self.launched_ns, self.correlations, self.external_ids
        places = array("q", [0]) * len(timeline.kinds)
        latest: dict[int, int] = {}
        # For a launch that receives, the place of its collective.
        under_way, sends = dict[int, int](), 0
        for op, after, gap_ns in schedule(timeline, order):
            name, stream, after = self.events.names[op], timeline.streams[op], list(map(places.__getitem__, after))
            time_ns, batch = timeline.ends_ns[op] - timeline.starts_ns[op], self.batches.get(op, ())
            for facts in batch:
                facts.span_ns = (
                    epoch_ns + timeline.starts_ns[op],
                    epoch_ns + timeline.ends_ns[self.received_at.get(op, op)],
                )
            if op in under_way:
                place = recording.add("receive", HOST, stream, 0, gap_ns, [*after, under_way.pop(op)])
            elif batch and op in self.received_at:
                # The collective runs beside the kernels between its two launches, and takes the time of both.
                place, receive = recording.add("send", HOST, stream, 0, gap_ns, after), self.received_at[op]
                time_ns = timeline.ends_ns[receive] - timeline.starts_ns[op]
                beside = self.spare_stream + 1 + sends % _MOST_UNDER_WAY
                sends += 1
                under_way[receive] = recording.add(name, COMMUNICATION, beside, time_ns, 0, [place])
                recording.communications[under_way[receive]] = batch[0]
            elif len(batch) <= 1:
                place = recording.add(name, timeline.kinds[op], stream, time_ns, gap_ns, after)
                if batch:
                    recording.communications[place] = batch[0]
            else:
                # Side by side, or two ranks that both send first would wait for ever.
                after += [latest[stream]] if stream in latest else []
                parts = [
                    recording.add(name, COMMUNICATION, self.spare_stream + 1 + part, time_ns, gap_ns, after)
                    for part in range(len(batch))
                ]
                recording.communications |= zip(parts, batch, strict=True)
                place = recording.add("batch", HOST, stream, 0, 0, parts)
            places[op] = latest[stream] = place
