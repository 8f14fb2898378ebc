"""The evaluator: a Program's times as a max-plus pass over arrays, for a fabric that nothing disturbs.

This lays the Program out as tables, and `loops/max_plus.py` makes the pass.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from fabricsim.loops import max_plus as loop
from fabricsim.network.interface import Timing
from fabricsim.packet.native.loops import compiled
from fabricsim.program.breakdown import CollectiveRow, Timeline
from fabricsim.program.program import COMMUNICATION, HOST, Collective, Groups, Kernel, Program, Times
from fabricsim.topology.plane import Floats, Ints

Timings = Mapping[Collective, Timing]

_EVEN, _UNRECORDED = np.zeros((1, 1, 1, 0), np.int64), np.zeros((0, 2, 0), np.int64)


@lru_cache(maxsize=1024)
def _members(groups: Groups) -> Ints:
    return np.array([[groups]], np.int64)


class _Tables:
    def __init__(self, program: Program, timings: Timings) -> None:
        self._ranks, self._slots, self._arrays, self._after = program.ranks, dict[Hashable, int](), [_EVEN], list[int]()
        (part,), ops, shares, blocks = program.parts, list[tuple[int, ...]](), list[float](), []
        for block in (block for block in part.blocks if block.ops):
            first_op, first_array = len(ops), len(self._arrays)
            ops += [self._op(op, timings) for op in block.ops]
            shares += [getattr(op, "share", 0.0) for op in block.ops]
            varies = any(each.shape[1] > 1 for each in self._arrays[first_array:])
            blocks.append((first_op, len(ops), block.repeat, varies))
        self._blocks = np.array(blocks, np.int64).reshape(-1, loop.VARIES + 1)
        self._ops, self._shares = np.array(ops, np.int64).reshape(-1, loop.TIMES + 1), np.array(shares)

    def _slot(self, key: Hashable) -> int:
        return loop.NONE if key is None else self._slots.setdefault(key, len(self._slots))

    def _times(self, times_ps: Times) -> tuple[int, int]:
        if isinstance(times_ps, int):
            return times_ps, loop.NONE
        self._arrays.append(np.ascontiguousarray(times_ps[:, :, None]))
        return 0, len(self._arrays) - 1

    def _op(self, op: Kernel | Collective, timings: Timings) -> tuple[int, ...]:
        first_after = len(self._after)
        self._after += [self._slot(name) for name in op.after if name != HOST]
        if isinstance(op, Kernel):
            kind, beside = loop.HOST_LAUNCH if op.stream == HOST else loop.KERNEL, op.beside
            times = self._times(op.time_ps)
        else:
            kind, beside = loop.HIDDEN if op.stream == COMMUNICATION else loop.COLLECTIVE, None
            times, timing = (0, len(self._arrays)), timings[op]
            self._arrays += [_members(op.groups), timing.after_ps, timing.floor_ps, timing.library_ps]
            self._arrays += timing.ports_ps or (_EVEN, _EVEN)
        slots = map(self._slot, (("stream", op.stream), op.id, beside, HOST if HOST in op.after else None))
        return kind, *slots, first_after, len(self._after), *self._times(op.gap_ps), *times

    def run(self, first_draw: int, draws: int, record_ps: Ints = _UNRECORDED) -> tuple[Ints, Floats]:
        lengths_ps, parts_ps = np.zeros(draws, np.int64), np.zeros((draws + 1, loop.HOST + 1))
        program = self._blocks, self._ops, self._shares, np.array(self._after, np.int64), self._arrays
        slots = np.empty((loop.ON_WIRE + 1, len(self._slots), self._ranks), np.int64)
        work = np.empty((loop.WORK_ROWS, 2 * self._ranks + 1), np.int64)
        compiled(loop.max_plus)(*program, first_draw, slots, work, lengths_ps, parts_ps, record_ps)
        return lengths_ps, parts_ps[:draws] / self._ranks


class Evaluation:
    def __init__(self, program: Program, timings: Timings) -> None:
        self._program, self._timings, self._tables = program, timings, _Tables(program, timings)
        self.lengths_ps, parts_ps = self._tables.run(0, len(program.chances))
        # Whole numbers wrap around in silence, and the parts are floats.
        self.least_ps = max(float(parts_ps.sum()), float(self.lengths_ps.sum(dtype=np.float64)))
        # For each draw, on the mean rank. The rest of its length is waiting.
        self.parts_ps = dict(zip(("compute", "library", "wire", "host"), parts_ps.T, strict=True))
        self._record: tuple[int, list[Kernel | Collective], Ints] | None = None

    def _recorded(self, draw: int) -> tuple[list[Kernel | Collective], Ints]:
        """The ops as they ran, and their times as [ops, start or end, ranks]."""
        if self._record is None or self._record[0] != draw:
            ops = [op for block in self._program.parts[0].blocks for op in block.ops * block.repeat]
            self._record = draw, ops, np.empty((len(ops), 2, self._program.ranks), np.int64)
            self._tables.run(draw, 1, self._record[2])
        return self._record[1:]

    def timeline(self, rank: int, draw: int) -> Timeline:
        ops, times_ps = self._recorded(draw)
        return Timeline(ops, *times_ps[:, :, rank].T.copy())

    def collective_rows(self) -> Iterator[CollectiveRow]:
        ops, times_ps = self._recorded(0)
        places: dict[Collective, list[int]] = {}
        for place, op in enumerate(ops):
            if isinstance(op, Collective):
                places.setdefault(op, []).append(place)
        for op, own in places.items():
            for operation, ranks, algorithm in zip(op.operations, op.groups, self._timings[op].algorithms, strict=True):
                start_ps, end_ps = times_ps[np.ix_(own, (0, 1), ranks)].transpose(1, 0, 2)
                rows = np.stack([start_ps.min(axis=1), start_ps.max(axis=1), end_ps.max(axis=1)], axis=1)
                yield from (CollectiveRow(operation.name, algorithm, len(ranks), *row) for row in rows.tolist())
