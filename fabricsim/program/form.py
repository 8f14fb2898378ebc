"""A form is a Program's blocks with their arrays and their traffic left open. Steps differ in little else.

It is laid out once as the tables of `loops/max_plus.py`. A step only fills it in, and has ops of its own only if they
are asked for.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.loops import max_plus as loop
from fabricsim.network.interface import Usage
from fabricsim.program.program import COMMUNICATION, HOST, Block, Collective, Groups, Kernel, Part, Times
from fabricsim.topology.plane import Floats, Ints

# Stands for an array in a form that is written as one. Any other array is open too.
OPEN = np.zeros((0, 0, 0), np.int64)


class Traffic(NamedTuple):
    """What a form leaves open of a Collective."""

    operations: tuple[Operation, ...]
    groups: Groups
    usage: Usage
    tokens: Ints | None = None
    rows: Ints | None = None

    def is_like(self, other: "Traffic") -> bool:
        """Whether the two send over much the same connections."""
        exchanges = self.rows is not None and other.rows is not None
        return (exchanges or self.operations[0].name == other.operations[0].name) and self.groups == other.groups


def open_collective(**keys: Any) -> Collective:
    return Collective(operations=(), groups=(), usage=Usage(), **keys)


def _open_times(op: Kernel | Collective) -> list[str]:
    return [name for name in ("gap_ps", "time_ps") if isinstance(getattr(op, name, 0), np.ndarray)]


class _Tables:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._slots, self._after, self._times, self._collectives = dict[Hashable, int](), list[int](), 0, 0
        ops, shares, rows = list[tuple[int, ...]](), list[float](), []
        for block in (block for block in blocks if block.ops):
            ops += map(self._op, block.ops)
            shares += [getattr(op, "share", 0.0) for op in block.ops]
            # What waits for another stream, or runs beside it, may feel in its first two repeats what came before.
            waits = any(op.after or op.id or getattr(op, "beside", None) for op in block.ops)
            rows.append((len(ops) - len(block.ops), len(ops), block.repeat, 2 * waits, 0))
        self.slots = len(self._slots)
        self.arrays = (
            np.array(rows, np.int64).reshape(-1, loop.VARIES + 1),
            np.array(ops, np.int64).reshape(-1, loop.TIMES + 1),
            np.array(shares, np.float64),
            np.array(self._after, np.int64),
        )

    def _slot(self, key: Hashable) -> int:
        return loop.NONE if key is None else self._slots.setdefault(key, len(self._slots))

    def _time(self, times_ps: Times) -> tuple[int, int]:
        if not isinstance(times_ps, np.ndarray):
            return times_ps, loop.NONE
        self._times += 1
        return 0, self._times - 1

    def _op(self, op: Kernel | Collective) -> tuple[int, ...]:
        first_after, gap = len(self._after), self._time(op.gap_ps)
        self._after += [self._slot(name) for name in op.after if name != HOST]
        if isinstance(op, Kernel):
            kind, beside, time = (
                loop.HOST_LAUNCH if op.stream == HOST else loop.KERNEL,
                op.beside,
                self._time(op.time_ps),
            )
        else:
            kind, beside = loop.HIDDEN if op.stream == COMMUNICATION else loop.COLLECTIVE, None
            time, self._collectives = (0, self._collectives * (loop.RECEIVING_PS + 1)), self._collectives + 1
        slots = map(self._slot, (("stream", op.stream), op.id, beside, HOST if HOST in op.after else None))
        return kind, *slots, first_after, len(self._after), *gap, *time


class Form:
    def __init__(self, ranks: int, blocks: Sequence[Block]) -> None:
        self.ranks, self.blocks = ranks, blocks
        # Of each collective.
        self.repeats = [block.repeat for block in blocks for op in block.ops if isinstance(op, Collective)]

    @cached_property
    def tables(self) -> tuple[Ints, Ints, Floats, Ints, Ints, Ints]:
        """The first arguments of the loop."""
        tables = _Tables(self.blocks)
        slots = np.empty((loop.ON_WIRE + 1, tables.slots, self.ranks), np.int64)
        return *tables.arrays, slots, np.empty((loop.WORK_ROWS, 2 * self.ranks + 1), np.int64)


@lru_cache(maxsize=256)
def _joined(first: Form, second: Form) -> Form:
    return Form(first.ranks, [*first.blocks, *second.blocks])


class FilledForm(NamedTuple):
    form: Form
    # In the order of the ops, and an op's gap before its time.
    times_ps: list[Ints]
    traffic: list[Traffic]

    @classmethod
    def of(cls, ranks: int, blocks: Sequence[Block]) -> "FilledForm":
        ops = [op for block in blocks for op in block.ops]
        times_ps = [np.ascontiguousarray(getattr(op, name)) for op in ops for name in _open_times(op)]
        collectives = (op for op in ops if isinstance(op, Collective))
        traffic = [Traffic(op.operations, op.groups, op.usage, op.tokens, op.rows) for op in collectives]
        return cls(Form(ranks, blocks), times_ps, traffic)

    def followed_by(self, other: "FilledForm") -> "FilledForm":
        return FilledForm(_joined(self.form, other.form), self.times_ps + other.times_ps, self.traffic + other.traffic)

    def blocks(self) -> list[Block]:
        times_ps, traffic = iter(self.times_ps), iter(self.traffic)

        def filled(op: Kernel | Collective) -> Kernel | Collective:
            changes: dict[str, Any] = {name: next(times_ps) for name in _open_times(op)}
            return replace(op, **changes, **next(traffic)._asdict() if isinstance(op, Collective) else {})

        return [Block(list(map(filled, block.ops)), block.repeat) for block in self.form.blocks]


class FilledPart(Part):
    """All ranks of a Program."""

    def __init__(self, ranks: tuple[int, ...], filled: FilledForm) -> None:
        self.ranks, self.filled = ranks, filled

    @cached_property
    def blocks(self) -> list[Block]:  # type: ignore[override]
        return self.filled.blocks()


def filled_form(part: Part) -> FilledForm:
    """Of a Program's only part."""
    return part.filled if isinstance(part, FilledPart) else FilledForm.of(len(part.ranks), part.blocks)
