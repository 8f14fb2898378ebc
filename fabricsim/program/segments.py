"""A part of a Program unrolled once for all its ranks, and cut into segments that need one SimPy event each."""

from typing import NamedTuple

import numpy as np

from fabricsim.program.program import Block, Collective, Kernel, Part, Stream, Times
from fabricsim.topology.plane import Ints


class Segment(NamedTuple):
    """Ops in a row on one stream. Only the first waits for other streams, and only the last is waited for or has a
    length that is not known beforehand: a communication op, or a kernel beside one.
    """

    number: int
    # The segments of other streams that must be over.
    after: tuple[int, ...]
    # The row of its last op, and the segment that this op runs beside, or -1.
    last: int
    beside: int
    awaited: bool


def _unrolled_ps(blocks: list[Block], times_ps: list[list[Times]]) -> Ints:
    """[rows, ranks or 1], in the first draw."""
    width = max((each.shape[2] for block in times_ps for each in block if not isinstance(each, int)), default=1)
    parts = [np.zeros((0, width), np.int64)]
    for block, own in zip(blocks, times_ps, strict=True):
        table = np.empty((block.repeat, len(own), width), np.int64)
        table[:] = np.array([each if isinstance(each, int) else 0 for each in own], np.int64)[:, None]
        for place, each in enumerate(own):
            if not isinstance(each, int):
                table[:, place] = each[0]
        parts.append(table.reshape(-1, width))
    return np.concatenate(parts)


class Unrolled:
    """Arrays have a row for each op that runs, and a column for each rank or one for all."""

    def __init__(self, part: Part) -> None:
        self.ranks, blocks = part.ranks, part.blocks
        self.ops: list[Kernel | Collective] = [op for block in blocks for op in block.ops * block.repeat]
        gaps_ps = _unrolled_ps(blocks, [[op.gap_ps for op in block.ops] for block in blocks])
        times_ps = _unrolled_ps(blocks, [[getattr(op, "time_ps", 0) for op in block.ops] for block in blocks])
        self.gap_ps, self.time_ps = np.broadcast_arrays(gaps_ps, times_ps)
        # Each communication op with its repeat, and their rows.
        self.collectives = [
            (op, repeat) for b in blocks for repeat in range(b.repeat) for op in b.ops if isinstance(op, Collective)
        ]
        self.collective_rows = np.flatnonzero([isinstance(op, Collective) for op in self.ops])

        waits: dict[int, list[int]] = {}
        besides: dict[int, int] = {}
        latest: dict[str | None, int] = {}
        by_stream: dict[Stream, list[int]] = {}
        for row, op in enumerate(self.ops):
            if op.after and (
                others := [latest[n] for n in op.after if n in latest and self.ops[latest[n]].stream != op.stream]
            ):
                waits[row] = others
            if isinstance(op, Kernel) and op.beside and op.beside in latest:
                besides[row] = latest[op.beside]
            latest[op.id] = row
            by_stream.setdefault(op.stream, []).append(row)
        awaited, waiting, closes = np.zeros((3, len(self.ops)), dtype=bool)
        awaited[[row for others in (*waits.values(), besides.values()) for row in others]] = True
        waiting[list(waits)] = True
        closes[self.collective_rows] = closes[list(besides)] = True

        # Each op's segment, and when it starts within that.
        self.segment, self.offset_ps = np.zeros(len(self.ops), np.int64), np.zeros_like(self.time_ps)
        self.count, bounds = 0, []
        for stream in map(np.array, by_stream.values()):
            opens = waiting[stream] | np.roll(closes[stream] | awaited[stream], 1)
            opens[0] = True
            firsts, number = np.flatnonzero(opens), np.cumsum(opens) - 1
            starts_ps = np.cumsum(self.gap_ps[stream] + self.time_ps[stream], axis=0) - self.time_ps[stream]
            self.segment[stream] = self.count + number
            self.offset_ps[stream] = starts_ps - (starts_ps - self.gap_ps[stream])[firsts][number]
            self.count += len(firsts)
            bounds.append(zip(stream[firsts].tolist(), stream[np.roll(opens, -1)].tolist(), strict=True))
        self.streams = [
            [
                Segment(
                    number=int(self.segment[last]),
                    after=tuple(int(self.segment[row]) for row in waits.get(first, ())),
                    last=last,
                    beside=int(self.segment[besides[last]]) if last in besides else -1,
                    awaited=bool(awaited[last]),
                )
                for first, last in pairs
            ]
            for pairs in bounds
        ]
