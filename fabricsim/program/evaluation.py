"""What an evaluated Program shows: where its time went, and when each op and collective ran."""

from collections.abc import Iterator

import numpy as np

from fabricsim.program.breakdown import CollectiveRow, Timeline
from fabricsim.program.evaluate import BlockTimes, OpTimes, Timings, by_member, by_rank, evaluate
from fabricsim.program.program import COMMUNICATION, HOST, Collective, Kernel, Program, Times
from fabricsim.topology.plane import Floats, Ints


def _total_ps(times_ps: Times, repeats: int) -> Floats | float:
    """Over the repeats, on the mean rank."""
    if isinstance(times_ps, int):
        return times_ps * repeats
    return np.asarray(times_ps.sum(axis=(1, 2)) * (repeats / (times_ps.shape[1] * times_ps.shape[2])))


class Evaluation:
    def __init__(self, program: Program, timings: Timings) -> None:
        self._program, self._timings = program, timings
        self.lengths_ps, self._blocks = evaluate(program, timings)
        # For each draw, on the mean rank. The rest of its length is waiting.
        self.parts_ps = {part: np.zeros(len(self.lengths_ps)) for part in ("compute", "library", "wire", "host")}
        self._split()

    def _library_and_wire_ps(self, op: Collective, times: OpTimes) -> tuple[Ints, Ints]:
        """A collective is waiting until its last member has come, then the library's time, then the wire's."""
        start_ps, end_ps = by_member(op, times.start_ps), by_member(op, times.end_ps)
        library_ps = np.minimum(self._timings[op].library_ps, end_ps - start_ps)
        wire_ps = np.maximum(0, end_ps - start_ps.max(axis=-1, keepdims=True) - library_ps)
        none = np.zeros_like(times.end_ps)
        return by_rank(op, library_ps, none), by_rank(op, wire_ps, none)

    def _split(self) -> None:
        """Of a collective on its own stream, only the part counts for which a kernel had to wait."""
        parts_ps, launches_ps = self.parts_ps, 0.0
        latest: dict[str | None, tuple[Ints, Ints]] = {}
        for block, ops, source, _ in self._blocks:
            pairs, library_ps, wire_ps = list(zip(block.ops, ops, strict=True)), [], []
            spent = {op: self._library_and_wire_ps(op, times) for op, times in pairs if isinstance(op, Collective)}
            # The first ops of a repeat wait for the last ones of the repeat before, for which its own stand.
            latest = {name: (library[:, -1:], wire[:, -1:]) for name, (library, wire) in latest.items()}
            latest |= {op.id: each for op, each in spent.items() if op.stream == COMMUNICATION and block.repeat > 1}
            for op, times in pairs:
                if op.stream == COMMUNICATION and isinstance(op, Collective):
                    latest[op.id] = spent[op]
                    continue
                if op.stream == HOST and isinstance(op, Kernel):
                    launches_ps = launches_ps + _total_ps(op.time_ps, block.repeat)  # type: ignore[assignment]
                    continue
                parts_ps["host"] += _total_ps(op.gap_ps, block.repeat)
                if awaited := [latest[name] for name in op.after if name in latest]:
                    idle_ps = times.start_ps - op.gap_ps - times.free_ps
                    wire_ps.append(np.minimum(idle_ps, sum(wire for _, wire in awaited)))
                    library_ps.append(np.minimum(idle_ps - wire_ps[-1], sum(library for library, _ in awaited)))
                if isinstance(op, Collective):
                    library_ps.append(spent[op][0])
                    wire_ps.append(spent[op][1])
                    continue
                parts_ps["compute"] += _total_ps(op.time_ps, block.repeat)
                if op.beside:
                    library_ps.append(times.end_ps - times.start_ps - op.time_ps)
            weights = np.bincount(source) / self._program.ranks
            for part, each in (("library", library_ps), ("wire", wire_ps)):
                if each:
                    parts_ps[part] += np.sum(each, axis=(0, 3)) @ weights
        # Launches show only where they outlast all that the GPU does.
        parts_ps["host"] += np.maximum(0, launches_ps - sum(parts_ps.values()))

    def _unrolled(self, draw: int, block: BlockTimes, times_ps: Ints) -> Ints:
        """[repeats, ranks]"""
        return np.asarray(times_ps[draw, block.source] + block.shift_ps[min(draw, len(block.shift_ps) - 1), :, None])

    def timeline(self, rank: int, draw: int) -> Timeline:
        ops, columns = [], [np.zeros((2, 0), np.int64)]
        for block in self._blocks:
            ops += block.block.ops * block.block.repeat
            own = [
                [self._unrolled(draw, block, each[..., rank, None])[:, 0] for each in times[1:]] for times in block.ops
            ]
            for row, op in zip(own, block.block.ops, strict=True):
                if op.stream == HOST:
                    # The host's skipped repeats follow each other at its own pace.
                    skipped = np.arange(block.block.repeat) - block.source
                    pace_ps = sum(
                        each[1][0] - each[0][0]
                        for each, other in zip(own, block.block.ops, strict=True)
                        if other.stream == HOST
                    )
                    row[:] = [
                        each - block.shift_ps[min(draw, len(block.shift_ps) - 1)] + skipped * pace_ps for each in row
                    ]
            columns.append(np.array(own).transpose(1, 2, 0).reshape(2, -1))
        return Timeline(ops, *np.hstack(columns))

    def collective_rows(self) -> Iterator[CollectiveRow]:
        for block in self._blocks:
            for op, times in zip(block.block.ops, block.ops, strict=True):
                if isinstance(op, Collective):
                    start_ps, end_ps = (by_member(op, self._unrolled(0, block, each)) for each in times[1:])
                    times_ps = np.stack([start_ps.min(axis=2), start_ps.max(axis=2), end_ps.max(axis=2)], axis=2)
                    for group, algorithm in enumerate(self._timings[op].algorithms):
                        what = op.operations[group].name, algorithm, len(op.groups[group])
                        yield from (CollectiveRow(*what, *each) for each in times_ps[:, group].tolist())
