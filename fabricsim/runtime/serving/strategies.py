"""Reasoning strategies. Each answers a context, and asks the strategy inside it for its own answers."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, cast

import numpy as np

from fabricsim.compute.batch import Step
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.task import Answerer, Process, Task
from fabricsim.runtime.serving.training import test_time_training
from fabricsim.spec import strategy as spec
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import PS_PER_S


def speculative(settings: spec.Speculative, task: Task, context: Context, tokens: int) -> Process:
    answer: Context = yield task.branch(drafts=settings.draft_tokens).answer(context, tokens)
    return answer


def best_of_n(settings: spec.BestOfN, task: Task, context: Context, tokens: int) -> Process:
    def sample(task: Task) -> Process:
        answer: Context = yield task.answer(context, tokens)
        if not settings.verifier_model:
            yield task.generate(answer, settings.verifier_tokens)
        return answer

    samples: list[Context] = yield task.together(sample(task.branch()) for _ in range(settings.n))
    while settings.verifier_model and not task.request.is_over:
        # The verifier reads the context once, and each sample after it, on the rank that wrote the first.
        pool = task.service.decode
        yield from pool.available()
        rank = task.cached_on(pool, samples[0]) or pool.route(context)
        shard = pool.footprint.verifiers[task.service.tenants.verifiers[settings.verifier_model]]
        chunks = [(0, context.tokens), *((context.tokens, max(1, each.tokens - context.tokens)) for each in samples)]
        none = np.zeros(pool.pool.dp, np.int64)
        step, replica = Step(none, none, none, {rank.number: chunks}), rank.replica
        built = pool.builder(shard, replica.stages[-1:]).build(step, 0, replica.pipeline.one_off(step))
        yield replica.run_interlude("verify", step, {pool.pool.pp - 1: built})
        if not replica.stopped:
            break
        task.lose(replica.stopped)
    return samples[0]


def refine(settings: spec.Refine, task: Task, context: Context, tokens: int) -> Process:
    answer = yield task.answer(context, tokens)
    for _ in range(settings.rounds):
        critique = yield task.generate(answer, settings.critique_tokens)
        answer = yield task.answer(critique, tokens)
    return cast(Context, answer)


def verify(settings: spec.Verify, task: Task, context: Context, tokens: int) -> Process:
    for _ in range(settings.attempts):
        context = yield task.answer(context, tokens)
        yield task.wait(settings.tool_time_ps / PS_PER_S)
        context = yield task.generate(context.extend(settings.tool_tokens), settings.check_tokens)
        if task.random.random() < settings.pass_rate:
            break
    return context


def adaptive(settings: spec.Adaptive, task: Task, context: Context, tokens: int) -> Process:
    bounds = list(accumulate(level.share for level in settings.levels))
    level = settings.levels[int(np.searchsorted(bounds, task.difficulty * bounds[-1]))]
    samples: list[Context] = yield task.together(
        task.answer(context, level.thinking_tokens + tokens) for _ in range(level.samples)
    )
    return samples[0]


def agent(settings: spec.Agent, task: Task, context: Context, tokens: int) -> Process:
    def subtask(task: Task, plan: Context) -> Process:
        work: Context = yield task.answer(plan, tokens)
        yield task.wait(task.random.exponential(settings.tool_time_ps / PS_PER_S))
        return work

    for _ in range(settings.turns):
        plan: Context = yield task.generate(context, settings.plan_tokens)
        results: list[Context] = yield task.together(subtask(task.branch(), plan) for _ in range(settings.subtasks))
        # The first sub-task's cache serves as it is. The others' answers, and the tools', are new input.
        context = results[0].extend((len(results) - 1) * tokens + settings.subtasks * settings.tool_tokens)
    answer: Context = yield task.generate(context, tokens)
    return answer


def custom(settings: spec.Custom, task: Task, context: Context, tokens: int) -> Process:
    process = settings.function(task, context, tokens)
    if not isinstance(process, Generator):
        raise InputError("strategy: the function must be a generator, as in `yield task.generate(context, tokens)`")
    answer = yield from process
    if answer is not None and not isinstance(answer, Context):
        raise InputError(f"strategy: the function must return a context or nothing, not {answer!r}")
    return answer or context


_KINDS: dict[str, Callable[[Any, Task, Context, int], Process]] = {
    "speculative": speculative,
    "best-of-n": best_of_n,
    "refine": refine,
    "verify": verify,
    "adaptive": adaptive,
    "agent": agent,
    "test-time-training": test_time_training,
    "custom": custom,
}


def _run(settings: spec.Strategy, task: Task, context: Context, tokens: int) -> Process:
    task = replace(task, context_policy=settings.context or task.context_policy)
    return _KINDS[settings.kind](settings, task, context, tokens)


def answerers(strategy: spec.Strategy | None) -> tuple[Answerer, ...]:
    return tuple(partial(_run, settings) for _, settings in spec.nested(strategy))
