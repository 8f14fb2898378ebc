"""Running a Program: by the evaluator where the network can tell its times beforehand, and else by the executor."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.loops.steps import sum_rows
from fabricsim.network.interface import Network, Occupancy, Series, Timing
from fabricsim.packet.native.loops import compiled
from fabricsim.program.evaluate import SPENT, Evaluation
from fabricsim.program.execute import Execution
from fabricsim.program.form import FilledForm, filled_form
from fabricsim.program.program import Program
from fabricsim.topology.plane import Floats, Ints


class Run(NamedTuple):
    """The draws of a Program that ran."""

    start_ps: int
    ends_ps: Ints
    # Over all of them, on the mean rank. The rest is waiting.
    parts_ps: dict[str, float]
    # The link errors that each collective met in each draw, or alike in all; or that anyone did while it was executed.
    frame_errors: list[Floats]
    # From the start, when each would have ended with no other traffic on its links. There may be more entries.
    alone_ps: Ints
    schedule: Evaluation | Execution


def series_of(filled: FilledForm, chances: Ints) -> list[Series]:
    found, all_traffic = [], filled.traffic
    for number, (traffic, repeats) in enumerate(zip(all_traffic, filled.form.repeats, strict=True)):
        last = number + 1 == len(all_traffic) or not traffic.is_like(all_traffic[number + 1])
        operations, _, usage, tokens, rows = traffic
        found.append(Series(operations, repeats, usage, chances + number, tokens, rows, last))
    return found


class Runner:
    def __init__(self, env: simpy.Environment, network: Network) -> None:
        self.env, self.network = env, network
        self._occupancy: Occupancy | None = None
        # The latest, which may never finish.
        self.execution: Execution | None = None

    def stop(self, more: int = 0) -> None:
        """Make the draw under way the last, or so many `more` after it."""
        if self._occupancy:
            self._occupancy.stop(more)
            self._occupancy = self._occupancy if more else None

    def run_alone(self, program: Program) -> Run | None:
        """As SimPy's only work, until it has no events left. None if the Program did not finish."""
        process = self.env.process(self.run(program))
        self.env.run()
        return process.value if process.triggered else None

    def run(self, program: Program) -> Generator[simpy.Event, Any, Run]:
        """At least its first draw runs."""
        run = (yield from self._evaluate(program)) if program.evaluable else None
        return run or (yield from self._execute(program))

    def _evaluate(self, program: Program) -> Generator[simpy.Event, Any, Run | None]:
        start_ps, filled, timings = int(self.env.now), filled_form(program.parts[0]), []
        for series in series_of(filled, program.chances):
            if (timing := self.network.timing(series)) is None:
                return None
            timings.append(timing)
        evaluation = Evaluation(filled, timings, len(program.chances))
        if start_ps + evaluation.least_ps >= 2**63:
            raise OverflowError
        alone_ps = evaluation.ends_ps

        def length_with(others: Sequence[Timing]) -> int:
            return int(Evaluation(filled, others, 1).ends_ps[0])

        if not (occupancy := self.network.occupy(timings, alone_ps, length_with)):
            return None
        if len(alone_ps) > 1:
            self._occupancy = occupancy
        yield occupancy.done
        ends_ps, totals_ps = occupancy.ends_ps, np.zeros(len(SPENT))
        compiled(sum_rows)(evaluation.parts_ps, len(ends_ps), totals_ps)
        parts_ps = dict(zip(SPENT, totals_ps.tolist(), strict=True))
        parts_ps["wire"] += ends_ps.item(-1) - alone_ps.item(len(ends_ps) - 1)
        errors = [timing.frame_errors for timing in timings]
        return Run(start_ps, start_ps + ends_ps, parts_ps, errors, alone_ps, evaluation)

    def _execute(self, program: Program) -> Generator[simpy.Event, Any, Run]:
        start_ps, errors = int(self.env.now), self.network.frame_errors
        execution = self.execution = Execution(self.env, self.network, program)
        yield execution.done
        parts_ps = {part: float(each[0]) for part, each in execution.parts_ps.items()}
        met = [np.array([self.network.frame_errors - errors])]
        return Run(start_ps, start_ps + execution.lengths_ps, parts_ps, met, execution.lengths_ps, execution)
