"""Test-time training: gradient steps on the context, and then an answer from the trained weights."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from fabricsim.collectives.operation import Operation
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.executor import repeated
from fabricsim.runtime.serving.memory import TRAINING_BYTES_PER_PARAMETER, Trained, trained
from fabricsim.runtime.serving.replica import Replica
from fabricsim.runtime.serving.steps import Cost, Step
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


def _step_costs(replica: Replica, settings: Training, tokens: int) -> dict[int, Cost]:
    """Forward, forward again, and back through the activations; training all weights adds their gradients."""
    executor, none = replica.executor, np.zeros(replica.pool.dp, np.int64)
    step = Step(none, none, none, {lane: [(0, tokens)] for lane in range(replica.pool.dp)})
    # Adam reads and writes all its state; `trained_ps` is for 2 bytes a parameter.
    update_ps = executor.trained_ps * TRAINING_BYTES_PER_PARAMETER
    costs = {}
    for stage in range(replica.pool.pp):
        cost = repeated(executor.target.cost(step, stage), 4 if settings.weights == "all" else 3, 3)
        costs[stage] = cost._replace(slowest_ps=cost.slowest_ps + update_ps)
    return costs


def test_time_training(settings: Training, task: Task, context: Context, tokens: int) -> Process:
    service, fleet = task.service, task.service.decode
    number = min(range(len(service.slots)), key=lambda n: service.slots[n].count + len(service.slots[n].queue))
    numbers = range(number * settings.replicas, (number + 1) * settings.replicas)
    team = [fleet.replicas[each] for each in numbers]
    rank_tokens = ceil((settings.tokens or context.tokens) / len(team) / fleet.pool.dp)
    parameters = trained(fleet.footprint.shard, settings)
    queued_ps = int(service.env.now)
    with service.slots[number].request() as slot:
        yield slot
        if task.request.queue_ps is None:
            task.request.queue_ps = int(service.env.now) - queued_ps
        for _ in range(settings.steps if fleet.footprint.holds(context.tokens + 1) else 0):
            yield task.together(each.run_job("train", _step_costs(each, settings, rank_tokens)) for each in team)
            sums = _gradient_sums(team, parameters, fleet.workload.algorithm)
            yield task.together(team[0].ledger.start(operation) for operation in sums)
        # What was cached under other weights is of no use, before or after.
        service.trainings += 1
        answer = yield task.branch(weights=service.trainings, team=numbers).answer(Context(context.tokens), tokens)
    return context.extend(max(0, answer.tokens - context.tokens))
