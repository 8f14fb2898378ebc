"""What a Program would cost in packets, and a smaller one like it."""

from dataclasses import replace
from typing import Any

import numpy as np

from fabricsim.network.cost import CostEstimator
from fabricsim.program.program import Block, Collective, Kernel, Part, Program

_ONE_TO_ONE = ("send_recv", "broadcast", "reduce")


def rough_totals(program: Program) -> tuple[float, float, float]:
    """Operations, messages and bytes of a draw. An operation that parts share counts for each by its members."""
    totals = np.zeros(3)
    for part in program.parts:
        ranks, known = set(part.ranks), dict[object, Any]()
        for block in part.blocks:
            for op in (op for op in block.ops if isinstance(op, Collective)):
                if (key := (id(op.operations), op.bytes_to)) not in known:
                    known[key] = np.zeros(3)
                    for operation, group in zip(op.operations, op.groups, strict=True):
                        members = len(group)
                        messages = members if operation.name in _ONE_TO_ONE else members * (members - 1)
                        sent_bytes = members * sum(op.bytes_to) if op.bytes_to else operation.rough_bytes
                        known[key] += np.array([1, messages, sent_bytes]) * (sum(r in ranks for r in group) / members)
                totals += block.repeat * known[key]
    return float(totals[0]), float(totals[1]), float(totals[2])


def rough_hops(program: Program, estimator: CostEstimator) -> float:
    return estimator.rough_hops(*rough_totals(program))


def first_draw(program: Program, most_repeats: int) -> Program:
    """With no block repeated more often than that."""

    def cut(op: Kernel | Collective) -> Kernel | Collective:
        arrays: dict[str, Any] = {name: getattr(op, name, None) for name in ("gap_ps", "time_ps", "rows")}
        changes = {name: each[:1, :most_repeats] for name, each in arrays.items() if np.ndim(each)}
        return replace(op, **changes)

    parts = [
        Part(part.ranks, [Block(list(map(cut, block.ops)), min(block.repeat, most_repeats)) for block in part.blocks])
        for part in program.parts
    ]
    return replace(program, parts=parts, chances=program.chances[:1])
