"""What a strategy can ask of the cluster. Each method returns a SimPy event to yield."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.memory import Tenants
from fabricsim.runtime.serving.offload import Offloading
from fabricsim.runtime.serving.pool import ReplicaPool
from fabricsim.runtime.serving.replica import Replica
from fabricsim.runtime.serving.requests import Outage, Request
from fabricsim.runtime.serving.scheduler import Rank
from fabricsim.runtime.serving.sequences import Sequence
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.strategy import MAX_CALLS
from fabricsim.spec.units import PS_PER_S

Process = Generator[simpy.Event, Any, Context]
# Answers the context in about that many tokens, and returns the context with the answer.
Answerer = Callable[["Task", Context, int], Process]


@dataclass
class Service:
    env: simpy.Environment
    tenants: Tenants
    decode: ReplicaPool
    prefill: ReplicaPool | None
    seed: int
    offloading: Offloading | None = None
    # The longest context that a call asked for.
    longest: int = 0
    trainings: int = 0

    @cached_property
    def slots(self) -> list[simpy.Resource]:
        """For each team of replicas that train together, its room for trained weights."""
        training = self.tenants.training
        assert training
        return [simpy.Resource(self.env, training.slots) for _ in self.decode.replicas[:: training.replicas]]


class _Attempt(NamedTuple):
    """How far one call came, and where."""

    sequence: Sequence
    pool: ReplicaPool
    rank: Rank
    # False if it was lost while it still waited in a queue.
    had_started: bool


@dataclass
class Task:
    """One request, as one strategy sees it."""

    service: Service
    request: Request
    # The strategies inside this one, outermost first.
    inner: tuple[Answerer, ...] = ()
    context_policy: str = "keep"
    drafts: int = 0
    # Which trained weights its calls read, and the replicas that have them.
    weights: int = 0
    team: tuple[Replica, ...] = ()
    # Its place among the request's branches, so that random draws do not depend on timing.
    path: tuple[int, ...] = ()
    _branches: int = field(default=0, init=False)
    # The request's: where each context was first cached, and the prefills under way.
    _cached_on: dict[tuple[ReplicaPool, Context], Rank] = field(default_factory=dict)
    _prefills: dict[Context, simpy.Event] = field(default_factory=dict)
    # What its calls have written since it last waited.
    _unsaved: list[tuple[Rank, Context]] = field(default_factory=list)

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.service.seed, self.request.index, *self.path, 1])

    @property
    def difficulty(self) -> float:
        """Of the request's prompt: uniform from 0 to 1."""
        return np.random.default_rng([self.service.seed, self.request.index, 2**32 - 1]).random()

    def branch(self, **changes: Any) -> "Task":
        self._branches += 1
        return replace(self, path=(*self.path, self._branches), **changes)

    def answer(self, context: Context, tokens: int) -> simpy.Event:
        """By the strategy inside this one, or else in one sequence. Gives the context with the answer."""
        if not self.inner:
            return self.generate(context, tokens)
        return self.service.env.process(self.inner[0](self.branch(inner=self.inner[1:]), context, tokens))

    def generate(self, context: Context, tokens: int) -> simpy.Event:
        """One call of the model. Gives the context with the new tokens."""
        if not isinstance(context, Context) or tokens < 0 or tokens != int(tokens):
            raise ValueError(f"generate takes a context and a whole number of tokens, not {context!r} and {tokens!r}")
        self.request.calls += bool(tokens)
        if self.request.calls > MAX_CALLS:
            raise SimulationError(f"request {self.request.index} passes {MAX_CALLS:,} calls; end its strategy sooner")
        return self.service.env.process(self._call(context, int(tokens)))

    def wait(self, seconds: float) -> simpy.Event:
        while self._unsaved and self.service.offloading:
            rank, context = self._unsaved.pop(0)
            self.service.offloading.save(rank, self.request.index, context)
        return self.service.env.timeout(round(seconds * PS_PER_S))

    def together(self, branches: Iterable[simpy.Event | Process]) -> simpy.Event:
        """Events or generators, all at once. Gives their results in order."""
        env = self.service.env
        events = [each if isinstance(each, simpy.Event) else env.process(each) for each in branches]

        def gather() -> Generator[simpy.Event, Any, list[Any]]:
            yield env.all_of(events)
            return [event.value for event in events]

        return env.process(gather())

    def cached_on(self, pool: ReplicaPool, context: Context) -> Rank | None:
        """The rank that first cached the longest part of this context, and still runs."""
        ranks = (self._cached_on.get((pool, each)) for each in (reversed(context.chain()) if self._cached_on else ()))
        return next((rank for rank in ranks if rank and not rank.replica.stopped), None)

    def lose(self, outage: Outage) -> None:
        self.request.lose(outage, self.service.tenants.workload.retries)

    def check_team(self) -> None:
        """Trained weights go with their replica, and no retry brings them back."""
        if outage := next((each.stopped for each in self.team if each.stopped), None):
            self.request.lose(outage, 0)

    def _submit(self, pool: ReplicaPool, sequence: Sequence, context: Context) -> Rank:
        holder, keeps = self.cached_on(pool, context), self.context_policy == "keep"
        within = range(self.team[0].number, self.team[-1].number + 1) if self.team else None
        rank = holder if holder and keeps else pool.route(context, within)
        if not sequence.handed_over:
            sequence.source = other = holder if self.context_policy == "move" and holder is not rank else None
            if offloading := self.service.offloading:
                sequence.source = offloading.source_for(rank, sequence.context, other)
        if self._cached_on.setdefault((pool, context), rank).replica.stopped:
            self._cached_on[pool, context] = rank
        pool.count(rank, 1)
        rank.submit(sequence)
        return rank

    def _prefill(self, pool: ReplicaPool, sequence: Sequence, context: Context) -> Rank:
        rank = self._submit(pool, sequence, context)
        sequence.done.callbacks.append(lambda _: pool.count(rank, -1))
        return rank

    def _call(self, context: Context, tokens: int) -> Process:
        service, request = self.service, self.request
        env, decode, engine = service.env, service.decode, service.tenants.workload.engine
        # The prefill pool has no copy of trained weights.
        prefill = None if self.weights else service.prefill
        end = context.tokens + tokens
        if request.failed:
            return context
        service.longest = max(service.longest, end)
        request.rejected |= not decode.footprint.holds(end)
        request.rejected |= bool(prefill and not prefill.footprint.holds(context.tokens + 1))
        if request.rejected or not tokens:
            return context
        if front_end_ps := engine.request_time_ps + context.tokens * engine.token_time_ps:
            yield env.timeout(front_end_ps)
        shares = engine.prefix_cache and (self.context_policy != "recompute" or request.calls == 1)
        # The context with what has been output, and the sequence that output the last of that.
        reached, earlier = context, None
        while True:
            self.check_team()
            for pool in filter(None, (prefill, decode)) if not request.failed else ():
                yield from pool.available()
            if request.failed:
                return context
            sequence, pool, rank, had_started = yield from self._attempt(reached, end, prefill, shares, earlier)
            if not sequence.lost:
                break
            if sequence.first_token_ps is not None and not sequence.resumes:
                reached, earlier = reached.extend(sequence.length - reached.tokens), sequence
            if had_started and not self.team:
                self.lose(sequence.lost)
            if prefill and not prefill.footprint.holds(reached.tokens + 1):
                request.lose(sequence.lost, 0)
            if request.is_over:
                return context
        request.note(rank.replica.number, tokens, sequence.first_token_ps or 0, int(env.now))
        written = sequence.context if shares else context.extend(tokens)
        self._cached_on[pool, written] = rank
        if service.offloading and shares:
            self._unsaved.append((rank, written))
        return written

    def _attempt(
        self, context: Context, end: int, prefill: ReplicaPool | None, shares: bool, earlier: Sequence | None
    ) -> Generator[simpy.Event, Any, _Attempt]:
        env, decode, engine = self.service.env, self.service.decode, self.service.tenants.workload.engine
        first = Sequence(self.request, context if shares else Context(context.tokens), context.tokens, end, env.event())
        sequence, lender = first, None
        if prefill and end > context.tokens + 1:
            first.end = first.length + 1
            sequence = Sequence(self.request, first.context, first.end, end, env.event(), handed_over=True)
        if earlier:
            sequence.first_token_ps, sequence.last_output_ps = earlier.first_token_ps, earlier.last_output_ps
            sequence.resumes = True
        elif self.context_policy == "move":
            # Cache can be sent only once it has been computed.
            if context in self._prefills:
                yield self._prefills[context]
            else:
                self._prefills[context] = first.first_token = env.event()
        if prefill and sequence is not first and engine.cache_transfer != "whole":
            sequence.start_prefill = lambda: (self._prefill(prefill, first, context), first)
        elif prefill:
            lender = self._prefill(prefill, first, context)
            yield first.done
            if first.lost:
                self._stop_promising(first, context)
                return _Attempt(replace(sequence, lost=first.lost), prefill, lender, bool(first.chain))
            if sequence is first:
                lender.release_lent(first.chain)
                first.context = first.context.extend(1)
                return _Attempt(first, prefill, lender, True)
            sequence.source = lender
        sequence.drafts, sequence.weights = self.drafts, self.weights
        rank = self._submit(decode, sequence, context)
        yield sequence.done
        decode.count(rank, -1)
        if sequence.lost:
            self._stop_promising(first, context)
            if lender and not sequence.chain:
                lender.release_lent(first.chain)
        return _Attempt(sequence, decode, rank, bool(first.chain and sequence.chain))

    def _stop_promising(self, lost: Sequence, context: Context) -> None:
        """Calls that wait for its prefill must do their own."""
        if lost.first_token and not lost.first_token.triggered:
            self._prefills.pop(context).succeed()
            lost.first_token = None
