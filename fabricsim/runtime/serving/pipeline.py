"""Running steps on a replica's GPUs: each pipeline stage's Program in turn."""

from collections import deque
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import simpy

from fabricsim.compute.batch import Draws, Step, StepBlocks
from fabricsim.compute.graphs import is_eager
from fabricsim.compute.step_program import StepBuilder
from fabricsim.program.form import OPEN, FilledForm, FilledPart, Form
from fabricsim.program.program import Block, Kernel, Program
from fabricsim.program.runner import Runner
from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.gaps import RECENT_RUNS, StageRun
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.spec.strategy import Speculative

# Fast-forwarding works out this many steps at most, and fewer where their arrays would pass this many entries.
MAX_FAST_FORWARD, _MOST_ENTRIES = 2048, 2**18
# Steps that are worked out and then cut off are wasted, so it looks ahead twice as far as it last came, or this far.
_LEAST_ENTRIES = 2**11

_Process = Generator[simpy.Event, Any, Ints]


class Pipeline:
    def __init__(
        self,
        name: str,
        ledger: Ledger,
        target: StepBuilder,
        draft: StepBuilder | None,
        speculation: Speculative | None,
        trained_ps: int,
    ) -> None:
        """`trained_ps` is the time to read one request's trained weights."""
        self.name, self.ledger, self.target, self.draft, self.trained_ps = name, ledger, target, draft, trained_ps
        self.draft_tokens = speculation.draft_tokens if speculation else 0
        self.acceptance = speculation.acceptance if speculation else 0.0
        self.env, self.engine, self.pool = ledger.env, target.engine, target.pool
        self._stages = [simpy.Resource(self.env) for _ in range(self.pool.pp)]
        self._runner, self._ranks = Runner(self.env, ledger.network), tuple(range(self.pool.stage_gpus))
        self._step_ps = self.engine.step_time_ps + (self.engine.rank_sync_time_ps if self.pool.dp > 1 else 0)
        self._scheduling = Form(len(self._ranks), [Block([Kernel(name="schedule", time_ps=0, gap_ps=OPEN)])])
        self._chance = int(np.random.default_rng(target.seed).integers(2**61))
        varies = target.router or target.workload.stragglers.jitter
        self._step_entries = self.pool.stage_gpus * (target.shard.model.layers if varies else 1)
        self._lookahead = self._next_step = self._interludes = self.in_flight = 0
        # While it has a step under way.
        self.occupied_ps = 0
        self.recent: deque[StageRun] = deque(maxlen=RECENT_RUNS)

    def stop(self, more: int) -> None:
        """End a fast-forward with the step that is under way, or so many `more` after it."""
        self._runner.stop(more)

    def follow(self, earlier: "Pipeline") -> None:
        """After a restart it must not meet the same link errors again."""
        self._next_step, self._interludes = earlier._next_step + MAX_FAST_FORWARD, earlier._interludes

    def one_off(self, step: Step) -> Draws:
        """For work between two steps."""
        return Draws(self._next_step, 1, is_eager(self.engine, step))

    def _drafts(self, draft: StepBuilder, step: Step, drafting: Ints, draws: Draws) -> list[StepBlocks]:
        """The first pass also reads the step's prompts, and in multi-token prediction all that it has verified."""
        plain = Step(drafting, drafting, step.context * drafting // np.maximum(step.sequences, 1), {})
        first = plain._replace(chunks=step.chunks)
        if draft.shard.predicts_ahead:
            first = first._replace(decode_tokens=drafting * (self.draft_tokens + 1))
        steps = [first, *[plain] * (self.draft_tokens - 1)] if drafting.any() else [first] if step.chunks else []
        return [draft.build(each, 0, draws) for each in steps]

    def _steps_ahead(self, first: int, steps: int) -> int:
        if self.pool.pp > 1:
            return 1
        entries = min(_MOST_ENTRIES, max(_LEAST_ENTRIES, self._lookahead * self._step_entries))
        steps = min(steps, MAX_FAST_FORWARD, max(1, entries // self._step_entries))
        return min(steps, self.target.router.steps_to_rebalance(first)) if self.target.router else steps

    def run_steps(self, step: Step, steps: int, drafting: Ints, weights: int) -> _Process:
        """Up to `steps` decode steps, or one with prefill. Returns when each that ran ended."""
        engine, stages = self.engine, range(self.pool.pp)
        first, self._next_step = self._next_step, self._next_step + 1
        if moves := {stage: each for stage in stages if (each := self.target.rebalancing(stage, first))}:
            yield from self.run_interlude("rebalance", None, moves)
        # Whoever came during a rebalancing could not stop a fast-forward.
        draws = Draws(first, 1 if moves else self._steps_ahead(first, steps), is_eager(engine, step))
        built = {stage: self.target.build(step, stage, draws) for stage in stages}
        if self.draft:
            built[stages[-1]] = built[stages[-1]].followed_by(self._drafts(self.draft, step, drafting, draws))
        decodes = any(sequences := step.sequences.tolist())
        if self._step_ps or (decodes and engine.sequence_time_ps):
            host_ps = np.array([[[self._step_ps + each * engine.sequence_time_ps for each in sequences]]])
            host_ps = host_ps.repeat(self.pool.tp, axis=2) if len(sequences) > 1 else host_ps
            built[0].filled = FilledForm(self._scheduling, [host_ps], []).followed_by(built[0].filled)
        for each in built.values() if weights else ():
            each.add_kernel("trained weights", weights * self.trained_ps)
        kind = "decode" if not step.chunks else "mixed" if decodes else "prefill"
        chances = np.arange(self._chance + first * 2**24, self._chance + (first + draws.steps) * 2**24, 2**24)
        ends_ps = yield from self._run(kind, step, built, chances)
        self._next_step += len(ends_ps) - 1
        self.ledger.steps += len(ends_ps)
        if steps > 1:
            self._lookahead = 2 * len(ends_ps)
        return ends_ps

    def run_interlude(self, kind: str, step: Step | None, built: Mapping[int, StepBlocks]) -> _Process:
        """Work that takes the GPUs between two steps, by pipeline stage."""
        self._interludes += 1
        return self._run(kind, step, built, np.array([self._chance - self._interludes * 2**24]))

    def _run(self, kind: str, step: Step | None, built: Mapping[int, StepBlocks], chances: Ints) -> _Process:
        ledger, pool = self.ledger, self.pool
        if not self.in_flight:
            self.occupied_ps -= int(self.env.now)
        self.in_flight += 1
        for stage, own in built.items():
            program = Program(
                len(self._ranks), [FilledPart(self._ranks, own.filled)], chances + stage * 2**12 if stage else chances
            )
            if pool.pp == 1:
                run = yield from self._runner.run(program)
            else:
                with self._stages[stage].request() as turn:
                    yield turn
                    run = yield from self._runner.run(program)
            track = f"{self.name}, stage {stage}" if pool.pp > 1 else self.name
            self.recent.append(ledger.record(track, kind, self.target, stage, step, own, program, run))
        self.in_flight -= 1
        if not self.in_flight:
            self.occupied_ps += int(self.env.now)
        return run.ends_ps
