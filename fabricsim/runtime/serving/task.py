"""What a strategy can ask of the cluster. Each method returns a SimPy event to yield."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import simpy

from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.memory import Tenants
from fabricsim.runtime.serving.pool import ReplicaPool
from fabricsim.runtime.serving.requests import Request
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
    # The longest context that a call asked for.
    longest: int = 0
    trainings: int = 0

    @cached_property
    def slots(self) -> list[simpy.Resource]:
        """For each team of replicas that train together, its room for trained weights."""
        training = self.tenants.training
        assert training
        return [simpy.Resource(self.env, training.slots) for _ in self.decode.replicas[:: training.replicas]]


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
    team: range | None = None
    # Its place among the request's branches, so that random draws do not depend on timing.
    path: tuple[int, ...] = ()
    _branches: int = field(default=0, init=False)
    # The request's: where each context was first cached, and the prefills under way.
    _cached_on: dict[tuple[ReplicaPool, Context], Rank] = field(default_factory=dict)
    _prefills: dict[Context, simpy.Event] = field(default_factory=dict)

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
        """The rank that first cached the longest part of this context."""
        places = ((pool, each) for each in reversed(context.chain()))
        return (
            next((self._cached_on[place] for place in places if place in self._cached_on), None)
            if self._cached_on
            else None
        )

    def _submit(self, pool: ReplicaPool, sequence: Sequence, context: Context) -> Rank:
        holder, keeps = self.cached_on(pool, context), self.context_policy == "keep"
        rank = holder if holder and keeps else pool.route(context, self.team)
        if self.context_policy == "move" and holder is not rank and not sequence.handed_over:
            sequence.source = holder
        self._cached_on.setdefault((pool, context), rank)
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
        service.longest = max(service.longest, end)
        request.rejected |= not decode.footprint.holds(end)
        request.rejected |= bool(prefill and not prefill.footprint.holds(context.tokens + 1))
        if request.rejected or not tokens:
            return context
        if front_end_ps := engine.request_time_ps + context.tokens * engine.token_time_ps:
            yield env.timeout(front_end_ps)
        shares = engine.prefix_cache and (self.context_policy != "recompute" or request.calls == 1)
        sequence = Sequence(request, context if shares else Context(context.tokens), context.tokens, end, env.event())
        if self.context_policy == "move":
            # Cache can be sent only once it has been computed.
            if context in self._prefills:
                yield self._prefills[context]
            else:
                self._prefills[context] = sequence.first_token = env.event()
        pool = decode
        if prefill:
            first, sequence.end = sequence, sequence.length + 1
            sequence = Sequence(request, first.context, first.end, end, env.event(), handed_over=True)
            if tokens > 1 and engine.cache_transfer != "whole":
                sequence.start_prefill = lambda: (self._prefill(prefill, first, context), first)
            else:
                pool, rank = prefill, self._prefill(prefill, first, context)
                yield first.done
                sequence.source = rank
            if tokens == 1:
                rank.release_lent(first.chain)
                sequence, first.context = first, first.context.extend(1)
        if sequence.length < end:
            sequence.drafts, sequence.weights = self.drafts, self.weights
            pool, rank = decode, self._submit(decode, sequence, context)
            yield sequence.done
            decode.count(rank, -1)
        request.note(rank.replica.number, tokens, sequence.first_token_ps or 0, int(env.now))
        written = sequence.context if shares else context.extend(tokens)
        self._cached_on[pool, written] = rank
        return written
