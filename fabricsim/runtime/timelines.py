"""The ops of chosen ranks as a table."""

from collections.abc import Sequence

import numpy as np

from fabricsim.program.breakdown import Timeline
from fabricsim.program.program import Collective
from fabricsim.results.result import Columns
from fabricsim.spec.units import PS_PER_S


def op_table(timelines: Sequence[tuple[int, int, Timeline]]) -> Columns:
    """Each timeline comes with its rank, and the time at which its Program started."""
    ops = [op for *_, timeline in timelines for op in timeline.ops]
    names = [op.name or (op.operations[0].name if isinstance(op, Collective) else "") for op in ops]
    times_ps = [np.array(timeline[1:], np.int64) + start_ps for _, start_ps, timeline in timelines]
    starts_s, ends_s = np.hstack([np.zeros((2, 0)), *times_ps]) / PS_PER_S
    return {
        "rank": np.array([rank for rank, _, timeline in timelines for _ in timeline.ops], dtype=np.int64),
        "stream": np.array([op.stream for op in ops], dtype=object if ops and isinstance(ops[0].stream, str) else None),
        "kind": np.array([getattr(op, "kind", "kernel") for op in ops], dtype=object),
        "name": np.array(names, dtype=object),
        "start_s": starts_s,
        "end_s": ends_s,
    }
