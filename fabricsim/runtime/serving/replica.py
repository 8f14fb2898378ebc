"""The engine of one replica: continuous batching, with a SimPy process for each batch in its pipeline."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import simpy

from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.calls import Call, Decoding
from fabricsim.runtime.serving.executor import Executor
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.runtime.serving.memory import Footprint
from fabricsim.runtime.serving.placement import Stages
from fabricsim.runtime.serving.scheduler import Rank
from fabricsim.runtime.serving.steps import Cost, Step

# Unchanged decode steps are jumped over, this many at most.
MAX_JUMP = 2048

_Prefills = dict[int, list[tuple[Call, int, int]]]


@dataclass(frozen=True)
class Job:
    """Work that takes the replica's GPUs between two steps, with its cost by pipeline stage."""

    name: str
    costs: Mapping[int, Cost]
    done: simpy.Event


class Replica:
    def __init__(self, number: int, executor: Executor, footprint: Footprint, prefills_only: bool, seed: int) -> None:
        self.number, self.executor, self.footprint, self.prefills_only = number, executor, footprint, prefills_only
        self.ledger: Ledger = executor.ledger
        self.stages: Stages = executor.target.stages
        self.env, self.pool, self.engine = self.ledger.env, executor.target.pool, executor.target.workload.engine
        self.free = np.full(self.pool.dp, footprint.blocks)
        self.least_free = footprint.blocks
        self.ranks = [Rank(self, lane) for lane in range(self.pool.dp)]
        # The ranks that have calls queued, as an ordered set.
        self.pending: dict[Rank, None] = {}
        self.last_queued_ps = 0
        self._jobs: list[Job] = []
        self._random = np.random.default_rng([seed, 2**32 - 1, number])
        self._none = np.zeros(self.pool.dp, np.int64)
        self._asleep: list[simpy.Event] = []
        for _ in range(self.pool.pp):
            self.env.process(self._loop(Decoding()))

    def wake(self) -> None:
        self.executor.stop()
        while self._asleep:
            self._asleep.pop(0).succeed()

    def run_job(self, name: str, costs: Mapping[int, Cost]) -> simpy.Event:
        self._jobs.append(job := Job(name, costs, self.env.event()))
        self.wake()
        return job.done

    def _loop(self, batch: Decoding) -> Generator[simpy.Event, Any, None]:
        # When the next step was planned, if that was ahead of time.
        ahead_ps: int | None = None
        while True:
            for _ in range(len(self._jobs)):
                if self._jobs:
                    job = self._jobs.pop(0)
                    yield from self.executor.run_job(job.name, job.costs)
                    job.done.succeed()
            self._grow(batch)
            planned_ps, ahead_ps = int(self.env.now) if ahead_ps is None else ahead_ps, None
            prefills = self._schedule(batch, planned_ps) if self.pending else {}
            missed = self.last_queued_ps > planned_ps
            if not prefills and not batch.calls:
                if not self._jobs and not missed:
                    self._asleep.append(self.env.event())
                    yield self._asleep[-1]
                continue
            decodes = bool(batch.calls) and (self.engine.mixed_steps or not prefills)
            step = self._describe(batch, prefills, decodes)
            drafting = self._by_lane(batch, batch.drafts > 0) if decodes and self.executor.draft else self._none
            speculates = drafting is not self._none and bool(drafting.any())
            alone = not self.executor.in_flight and not self._jobs and not missed
            steps = self._jump(batch) if alone and not prefills and not speculates else 1
            weights = len(set(batch.weights.tolist()) - {0}) if decodes and self.executor.trained_ps else 0
            # Another batch may take what this one could not.
            if self.pending and self._asleep and prefills:
                self.wake()
            # A call ends a jump with the step under way, so the jump's start stands for that step's.
            ahead_ps = int(self.env.now) if self.engine.schedule_ahead else None
            steps = yield from self.executor.run_step(step, steps, drafting, weights)
            if steps > 1:
                growth = self._growth(batch, steps)
                batch.blocks += growth
                self.free -= self._by_lane(batch, growth)
            self.least_free = min(self.least_free, max(0, int(self.free.min())))
            if decodes:
                self._advance(batch, steps, speculates)
            for lane, chunks in prefills.items():
                for call, past, new in chunks:
                    if past + new == call.length:
                        call.length += 1
                        self._start_decoding(batch, call, lane)
            if self.pending and self._asleep:
                self.wake()

    def _by_lane(self, batch: Decoding, values: Any = None) -> Ints:
        return np.bincount(batch.lane, values, self.pool.dp).astype(np.int64)

    def _growth(self, batch: Decoding, steps: int) -> Ints:
        """The blocks that each call lacks for so many steps."""
        tokens = np.minimum(batch.length + batch.drafts + (steps - 1), batch.end)
        growth: Ints = np.maximum(self.footprint.paging.blocks_of_each(tokens) - batch.blocks, 0)
        return growth

    def _grow(self, batch: Decoding) -> None:
        """Book the next step's blocks. Where they run out, the calls admitted last give up theirs."""
        while batch.calls and not self.engine.reserve_output:
            growth = self._growth(batch, 1)
            wanted = self._by_lane(batch, growth)
            short = (wanted > np.maximum(self.free, 0)).nonzero()[0]
            if not len(short):
                batch.blocks += growth
                self.free -= wanted
                return
            for lane in short:
                places = np.flatnonzero(batch.lane == lane).tolist()
                newest = max(places, key=lambda at: (batch.calls[at].admitted_ps, batch.calls[at].request.index))
                self.ranks[lane].preempt(batch.remove(newest)[0])

    def _jump(self, batch: Decoding) -> int:
        """Until a call ends or a cache fills. The blocks of those steps are booked after them."""
        steps = min(int((batch.end - batch.length).min()), MAX_JUMP)
        if self.engine.reserve_output or len(batch.calls) * self.footprint.paging.blocks(steps) <= self.free.min():
            return steps
        while steps > 1 and (self._by_lane(batch, self._growth(batch, steps)) > self.free).any():
            steps //= 2
        return steps

    def _schedule(self, batch: Decoding, planned_ps: int) -> _Prefills:
        sequences = self._by_lane(batch).tolist()
        decoded = self._by_lane(batch, batch.drafts + 1).tolist() if self.executor.draft else sequences
        prefills = {}
        for rank in list(self.pending):
            # The batches of a pipeline take equal shares.
            room = -(-(rank.admitted + len(rank.waiting)) // self.pool.pp) - sequences[rank.lane]
            while rank.received and room > 0:
                self._start_decoding(batch, rank.received.popleft(), rank.lane)
                room -= 1
            budget = self.engine.step_tokens - decoded[rank.lane] * self.engine.mixed_steps
            if chunks := rank.take_chunks(budget, room, planned_ps):
                prefills[rank.lane] = chunks
            if not (rank.waiting or rank.prefilling or rank.received):
                del self.pending[rank]
        return prefills

    def _describe(self, batch: Decoding, prefills: _Prefills, decodes: bool) -> Step:
        chunks = {lane: [(past, new) for _, past, new in each] for lane, each in prefills.items()}
        if not decodes:
            return Step(self._none, self._none, self._none, chunks)
        sequences = self._by_lane(batch)
        tokens = self._by_lane(batch, batch.drafts + 1) if self.executor.draft else sequences
        return Step(sequences, tokens, self._by_lane(batch, batch.length), chunks)

    def _advance(self, batch: Decoding, steps: int, speculates: bool) -> None:
        batch.length += steps
        if speculates:
            # A draft token stands if it and all before it are accepted.
            tries = self._random.random((self.executor.draft_tokens, len(batch.calls))) < self.executor.acceptance
            accepted = np.minimum(np.logical_and.accumulate(tries).sum(axis=0), batch.drafts)
            self.ledger.verified += int(np.count_nonzero(batch.drafts))
            self.ledger.accepted += int(accepted.sum())
            np.minimum(batch.length + accepted, batch.end, out=batch.length)
        for place in (batch.length == batch.end).nonzero()[0][::-1].tolist():
            self._finish(*batch.remove(place))

    def _start_decoding(self, batch: Decoding, call: Call, lane: int) -> None:
        if call.first_token_ps is None:
            call.first_token_ps = int(self.env.now)
            if call.first_token:
                call.first_token.succeed()
        if call.length < call.end:
            batch.add(call, lane)
        else:
            self._finish(call, lane)

    def _finish(self, call: Call, lane: int) -> None:
        self.ranks[lane].leave(call)
        call.done.succeed()
