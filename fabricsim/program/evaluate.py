"""The evaluator: a Program's times as a max-plus pass over arrays, for a fabric that nothing disturbs.

`form.py` lays the Program out as tables, and `loops/max_plus.py` makes the pass.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from fabricsim.loops import max_plus as loop
from fabricsim.network.interface import Timing
from fabricsim.packet.native.loops import compiled
from fabricsim.program.breakdown import CollectiveRow, Timeline
from fabricsim.program.form import FilledForm
from fabricsim.program.program import Collective, Groups, Kernel
from fabricsim.topology.plane import Floats, Ints

# The columns of `Evaluation.parts_ps`.
SPENT = ("compute", "library", "wire", "host")

_NOTHING, _UNRECORDED = np.zeros((1, 1, 1, 0), np.int64), np.zeros((0, 2, 0), np.int64)
_EVEN = _NOTHING, _NOTHING


@lru_cache(maxsize=1024)
def _members(groups: Groups, ranks: int) -> Ints:
    return _NOTHING if groups == (tuple(range(ranks)),) else np.array([[groups]], np.int64)


class Evaluation:
    def __init__(self, filled: FilledForm, timings: Sequence[Timing], draws: int) -> None:
        """`timings` are those of its collectives, in order."""
        self._filled, self._timings, self._traffic = filled, timings, list[Ints]()
        for traffic, timing in zip(filled.traffic, timings, strict=True):
            members = _members(traffic.groups, filled.form.ranks)
            self._traffic += members, timing.after_ps, timing.floor_ps, timing.library_ps, *(timing.ports_ps or _EVEN)
        # Each draw's end, and its parts on the mean rank, beyond which is waiting; and what all take at least.
        self.ends_ps, self.parts_ps, self.least_ps = self._run(0, draws, _UNRECORDED)
        self._record: tuple[int, list[Kernel | Collective], Ints] | None = None

    def _run(self, first_draw: int, draws: int, record_ps: Ints) -> tuple[Ints, Floats, float]:
        ends_ps, parts_ps = np.empty(draws, np.int64), np.empty((draws + 1, len(SPENT)))
        inputs = *self._filled.form.tables, self._filled.times_ps, self._traffic
        return ends_ps, parts_ps, compiled(loop.max_plus)(*inputs, first_draw, ends_ps, parts_ps, record_ps)

    def _recorded(self, draw: int) -> tuple[list[Kernel | Collective], Ints]:
        """The ops as they ran, and their times as [ops, start or end, ranks]."""
        if self._record is None or self._record[0] != draw:
            ops = self._record[1] if self._record else [op for b in self._filled.blocks() for op in b.ops * b.repeat]
            self._record = draw, ops, np.empty((len(ops), 2, self._filled.form.ranks), np.int64)
            self._run(draw, 1, self._record[2])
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
        for (op, own), timing in zip(places.items(), self._timings, strict=True):
            for operation, ranks, algorithm in zip(op.operations, op.groups, timing.algorithms, strict=True):
                start_ps, end_ps = times_ps[np.ix_(own, (0, 1), ranks)].transpose(1, 0, 2)
                rows = np.stack([start_ps.min(axis=1), start_ps.max(axis=1), end_ps.max(axis=1)], axis=1)
                yield from (CollectiveRow(operation.name, algorithm, len(ranks), *row) for row in rows.tolist())
