"""A few steps that stand for all that a pool has run: those under way at evenly spaced moments of its work."""

from collections.abc import Sequence
from dataclasses import replace

from fabricsim.program.program import Block, Collective, Kernel, Part, Program
from fabricsim.program.size import first_draw
from fabricsim.runtime.serving.placement import Stages

_FEWEST, _ALL_REPEATS = 12, 2**20


class StepSamples:
    def __init__(self) -> None:
        # Over all stages of all replicas.
        self.total_ps, self._stride_ps = 0, 1
        self._kept: list[tuple[Program, Stages]] = []

    def add(self, program: Program, stages: Sequence[tuple[int, ...]], length_ps: int) -> None:
        """`stages` are all those of its replica."""
        self.total_ps += length_ps
        while self.total_ps // self._stride_ps >= 2 * _FEWEST:
            self._kept, self._stride_ps = self._kept[1::2], 2 * self._stride_ps
        self._kept += [(program, tuple(stages))] * (self.total_ps // self._stride_ps - len(self._kept))

    def on(self, gpus: tuple[int, ...]) -> list[tuple[Program, float]]:
        """Each step as a replica on these GPUs would run it, with its share of the time."""
        found = []
        for program, own in dict.fromkeys(self._kept):
            moved = _moved(first_draw(program, _ALL_REPEATS), dict(zip(sum(own, ()), gpus, strict=True)))
            found.append((moved, self._kept.count((program, own)) / len(self._kept)))
        return found


def _moved(program: Program, new: dict[int, int]) -> Program:
    def move(op: Kernel | Collective) -> Kernel | Collective:
        if isinstance(op, Kernel):
            return op
        operations = (replace(each, gpus=tuple(new[gpu] for gpu in each.gpus)) for each in op.operations)
        return replace(op, operations=tuple(operations))

    parts = [
        Part(part.ranks, [Block(list(map(move, block.ops)), block.repeat) for block in part.blocks])
        for part in program.parts
    ]
    return replace(program, parts=parts)
