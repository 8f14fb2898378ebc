"""Test-time training: gradient steps on the context, and then an answer from the trained weights."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.compute.batch import Step
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.memory import TRAINING_BYTES_PER_PARAMETER, Trained, trained
from fabricsim.runtime.serving.replica import Replica
from fabricsim.runtime.serving.task import Process, Task
from fabricsim.spec.algorithm import RequestedAlgorithm
from fabricsim.spec.strategy import Training


def _gradient_sums(team: Sequence[Replica], parameters: Trained, algorithm: RequestedAlgorithm) -> Iterator[Operation]:
    """BF16 gradients, summed among the GPUs that hold the same parameters."""
    pool = team[0].pool
    for stage in range(pool.pp):
        gpus = np.array([replica.stages[stage] for replica in team])
        for count, places in (
            (parameters.common, 1),
            (parameters.sharded, pool.tp),
            (parameters.experts, gpus.shape[1]),
        ):
            for group in gpus.reshape(-1, places).T.tolist():
                if count and len(group) > 1:
                    yield Operation("all_reduce", tuple(group), 2 * count, algorithm, traffic_class="gradient")


def _train(replica: Replica, settings: Training, tokens: int) -> simpy.Event:
    """Forward, forward again, and back through the activations; training all weights adds their gradients."""
    pipeline, none = replica.pipeline, np.zeros(replica.pool.dp, np.int64)
    step = Step(none, none, none, {rank: [(0, tokens)] for rank in range(replica.pool.dp)})
    draws, built = pipeline.one_off(step), {}
    for stage in range(replica.pool.pp):
        first, *others = (
            pipeline.target.build(step, stage, draws, scale) for scale in (1, 1, 2 if settings.weights == "all" else 1)
        )
        built[stage] = first.followed_by(others)
        # Adam reads and writes all its state; `trained_ps` is for 2 bytes a parameter.
        first.add_kernel("update", pipeline.trained_ps * TRAINING_BYTES_PER_PARAMETER)
    return replica.run_interlude("train", step, built)


def test_time_training(settings: Training, task: Task, context: Context, tokens: int) -> Process:
    service, pool, size = task.service, task.service.decode, settings.replicas
    queued_ps = int(service.env.now)
    while not task.request.failed:
        teams = {n: tuple(pool.replicas[n * size : (n + 1) * size]) for n in range(len(service.slots))}
        if not (whole := [n for n, team in teams.items() if not any(each.stopped for each in team)]):
            yield pool.restarted
            continue
        number = min(whole, key=lambda n: service.slots[n].count + len(service.slots[n].queue))
        with service.slots[number].request() as slot:
            yield slot
            if any(each.stopped for each in teams[number]):
                continue
            if task.request.queue_ps is None:
                task.request.queue_ps = int(service.env.now) - queued_ps
            return (yield from _train_and_answer(settings, task.branch(team=teams[number]), context, tokens))
    return context


def _train_and_answer(settings: Training, task: Task, context: Context, tokens: int) -> Process:
    service, pool, team = task.service, task.service.decode, task.team
    rank_tokens = ceil((settings.tokens or context.tokens) / len(team) / pool.pool.dp)
    parameters = trained(pool.footprint.shard, settings)
    for _ in range(settings.steps if pool.footprint.holds(context.tokens + 1) else 0):
        yield task.together(_train(each, settings, rank_tokens) for each in team)
        sums = _gradient_sums(team, parameters, pool.workload.algorithm)
        yield task.together(team[0].ledger.start(operation) for operation in sums)
        task.check_team()
        if task.request.failed:
            return context
    # What was cached under other weights is of no use, before or after.
    service.trainings += 1
    task.weights = service.trainings
    answer = yield task.answer(Context(context.tokens), tokens)
    return context.extend(max(0, answer.tokens - context.tokens))
