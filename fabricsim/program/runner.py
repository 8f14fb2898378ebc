"""Running a Program: by the evaluator where the network can tell its times beforehand, and else by the executor."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.network.interface import Network, Occupancy, Series, Timing
from fabricsim.program.evaluate import Evaluation
from fabricsim.program.execute import Execution
from fabricsim.program.program import Collective, Program
from fabricsim.topology.plane import Floats, Ints


class Run(NamedTuple):
    """The draws of a Program that ran."""

    start_ps: int
    ends_ps: Ints
    # Over all of them, on the mean rank. The rest is waiting.
    parts_ps: dict[str, float]
    # In each: the link errors that it met, or that anyone did while it was executed.
    frame_errors: Floats
    # What other traffic on its links added to each.
    contention_ps: Ints
    schedule: Evaluation | Execution


def series_of(program: Program) -> Iterator[tuple[Collective, Series]]:
    ops = program.collectives
    for number, (op, repeats) in enumerate(ops):
        last = number + 1 == len(ops) or not op.is_like(ops[number + 1][0])
        yield op, Series(op.operations, repeats, op.usage, program.chances + number, op.tokens, op.rows, last)


class Runner:
    def __init__(self, env: simpy.Environment, network: Network) -> None:
        self.env, self.network = env, network
        self._occupancy: Occupancy | None = None
        # The latest, which may never finish.
        self.execution: Execution | None = None

    def stop(self) -> None:
        """Make the draw under way the last."""
        if self._occupancy:
            self._occupancy.stop()
            self._occupancy = None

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
        start_ps, timings = int(self.env.now), {}
        for op, series in series_of(program):
            if (timing := self.network.timing(series)) is None:
                return None
            timings[op] = timing
        evaluation = Evaluation(program, timings)
        if start_ps + evaluation.least_ps >= 2**63:
            raise OverflowError
        alone_ps = evaluation.lengths_ps.cumsum()

        def length_with(others: Sequence[Timing]) -> int:
            first = replace(program, chances=program.chances[:1])
            return int(Evaluation(first, dict(zip(timings, others, strict=True))).lengths_ps[0])

        if not (occupancy := self.network.occupy(list(timings.values()), alone_ps, length_with)):
            return None
        if len(alone_ps) > 1:
            self._occupancy = occupancy
        yield occupancy.done
        ends_ps, draws = occupancy.ends_ps, len(occupancy.ends_ps)
        parts_ps = {part: float(each[:draws].sum()) for part, each in evaluation.parts_ps.items()}
        contention_ps = np.diff(ends_ps - alone_ps[:draws], prepend=0)
        parts_ps["wire"] += int(ends_ps[-1] - alone_ps[draws - 1])
        errors = sum((timing.frame_errors for timing in timings.values()), np.zeros(len(alone_ps)))
        return Run(start_ps, start_ps + ends_ps, parts_ps, errors[:draws], contention_ps, evaluation)

    def _execute(self, program: Program) -> Generator[simpy.Event, Any, Run]:
        start_ps, errors = int(self.env.now), self.network.frame_errors
        execution = self.execution = Execution(self.env, self.network, program)
        yield execution.done
        parts_ps = {part: float(each[0]) for part, each in execution.parts_ps.items()}
        errors = self.network.frame_errors - errors
        return Run(
            start_ps, start_ps + execution.lengths_ps, parts_ps, np.array([errors]), np.zeros(1, np.int64), execution
        )
