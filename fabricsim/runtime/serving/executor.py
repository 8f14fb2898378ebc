"""Running a step on a replica's GPUs: through its pipeline stages, with the host's time and the network's."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import simpy

from fabricsim.network.interface import Steps
from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.ledger import Ledger, Span
from fabricsim.runtime.serving.steps import Cost, Step, Stepper
from fabricsim.spec.strategy import Speculative


def joined(costs: Sequence[Cost]) -> Cost:
    """One after another."""
    if len(costs) == 1:
        return costs[0]
    slowest_ps = np.sum([cost.slowest_ps for cost in costs], axis=0)
    busy = sum(cost.busy * int(cost.slowest_ps[0]) for cost in costs) / max(1, int(slowest_ps[0]))
    work = tuple(item for cost in costs for item in cost.work)
    kernels, experts_ps = sum(cost.kernels for cost in costs), sum(cost.experts_ps for cost in costs)
    return costs[0]._replace(slowest_ps=slowest_ps, busy=busy, kernels=kernels, work=work, experts_ps=experts_ps)


def repeated(cost: Cost, passes: int, exchanges: int) -> Cost:
    work = tuple((operation, count * exchanges) for operation, count in cost.work)
    slowest_ps, kernels, experts_ps = cost.slowest_ps * passes, cost.kernels * passes, cost.experts_ps * passes
    return cost._replace(slowest_ps=slowest_ps, kernels=kernels, work=work, experts_ps=experts_ps)


class Executor:
    def __init__(
        self,
        name: str,
        ledger: Ledger,
        target: Stepper,
        draft: Stepper | None,
        speculation: Speculative | None,
        trained_ps: int,
    ) -> None:
        """`trained_ps` is the time to read one request's trained weights."""
        self.name, self.ledger, self.target, self.draft, self.trained_ps = name, ledger, target, draft, trained_ps
        self.draft_tokens = speculation.draft_tokens if speculation else 0
        self.acceptance = speculation.acceptance if speculation else 0.0
        self.env, self.engine, self.pool = ledger.env, target.workload.engine, target.pool
        self._stages = [simpy.Resource(self.env) for _ in range(self.pool.pp)]
        self._jumping: Steps | None = None
        self.in_flight = 0

    def stop(self) -> None:
        """End a jump with the step that is under way."""
        if self._jumping:
            self._jumping.stop()
            self._jumping = None

    def _drafts(self, draft: Stepper, step: Step, drafting: Ints) -> Cost:
        """The first pass also reads the step's prompts."""
        plain = Step(drafting, drafting, step.context * drafting // np.maximum(step.sequences, 1), {})
        passes = self.draft_tokens - bool(step.chunks) if drafting.any() else 0
        first = [draft.cost(plain._replace(chunks=step.chunks))] if step.chunks else []
        return joined([*first, repeated(draft.cost(plain), passes, passes)] if passes else first)

    def _overlap_ps(self, cost: Cost, stage: int) -> tuple[int, int]:
        """How much network time the other micro-batch's kernels can hide, and how much longer they take for it."""
        if cost.micro_batches == 1:
            return 0, 0
        # Nothing hides the first layer's wait, nor the last one's.
        layers, share = self.target.layers[stage], self.engine.collective_share
        hidden_ps = int(cost.slowest_ps[0]) * (layers - 1) // layers
        costs = ((count, self.ledger.network.cost(operation)) for operation, count in cost.work)
        # Low-latency expert kernels post their messages and leave.
        held_ps = sum(count * each.time_ps for count, each in costs if each.algorithm != "low-latency")
        slowed_ps = int(share * min(held_ps, hidden_ps / (1 - share)))
        return hidden_ps + slowed_ps, slowed_ps

    def _host_ps(self, cost: Cost, stage: int, eager: bool) -> int:
        gaps_ps = cost.kernels * self.engine.kernel_gap_ps
        # The host launches ahead while the GPU computes and communicates.
        behind_ps = cost.kernels * self.engine.launch_time_ps - int(cost.slowest_ps[0])
        if not eager or behind_ps <= gaps_ps:
            return gaps_ps
        network_ps = sum(count * self.ledger.network.cost(operation).time_ps for operation, count in cost.work)
        hidden_ps, slowed_ps = self._overlap_ps(cost, stage)
        behind_ps -= slowed_ps + max(0, network_ps - hidden_ps)
        self.ledger.launch_bound_steps += behind_ps > gaps_ps and cost.prefill_tokens > 0
        return max(gaps_ps, behind_ps)

    def run_step(self, step: Step, steps: int, drafting: Ints, weights: int) -> Generator[simpy.Event, Any, int]:
        """Up to `steps` decode steps, or one with prefill. Returns how many ran."""
        engine = self.engine
        costs = [self.target.cost(step, stage, steps) for stage in range(self.pool.pp)]
        if self.draft and (step.chunks or drafting.any()):
            costs[-1] = joined([costs[-1], self._drafts(self.draft, step, drafting)])
        if weights:
            costs = [cost._replace(slowest_ps=cost.slowest_ps + weights * self.trained_ps) for cost in costs]
        sizes = (step.decode_tokens[lane] + sum(new for _, new in chunks) for lane, chunks in step.chunks.items())
        eager = not engine.graphs or any(tokens > engine.graph_tokens for tokens in sizes)
        hosts_ps = {stage: self._host_ps(cost, stage, eager) for stage, cost in enumerate(costs)}
        sequences = int(step.sequences.max())
        hosts_ps[0] += engine.step_time_ps + sequences * engine.sequence_time_ps
        kind = "decode" if not step.chunks else "mixed" if sequences else "prefill"
        ran = yield from self._run(kind, dict(enumerate(costs)), hosts_ps, sequences)
        self.ledger.steps += ran
        return ran

    def run_job(self, name: str, costs: Mapping[int, Cost]) -> Generator[simpy.Event, Any, int]:
        eager = not self.engine.graphs or any(cost.prefill_tokens > self.engine.graph_tokens for cost in costs.values())
        return self._run(name, costs, {stage: self._host_ps(cost, stage, eager) for stage, cost in costs.items()})

    def _run(
        self, kind: str, costs: Mapping[int, Cost], hosts_ps: dict[int, int], sequences: int = 0
    ) -> Generator[simpy.Event, Any, int]:
        ledger, gpus = self.ledger, self.pool.replica_gpus
        if not self.in_flight:
            ledger.occupied_ps -= gpus * int(self.env.now)
        self.in_flight += 1
        # A batch that has the pipeline to itself waits for no stage.
        if self.pool.pp == 1 or (0 in costs and len(costs[0].slowest_ps) > 1):
            ran = yield from self._occupy(kind, 0, joined(list(costs.values())), sum(hosts_ps.values()), sequences)
        else:
            for stage, cost in costs.items():
                with self._stages[stage].request() as turn:
                    yield turn
                    ran = yield from self._occupy(kind, stage, cost, hosts_ps[stage], sequences)
        self.in_flight -= 1
        if not self.in_flight:
            ledger.occupied_ps += gpus * int(self.env.now)
        return ran

    def _occupy(
        self, kind: str, stage: int, cost: Cost, host_ps: int, sequences: int
    ) -> Generator[simpy.Event, Any, int]:
        start_ps, (hidden_ps, slowed_ps) = int(self.env.now), self._overlap_ps(cost, stage)
        steps = self.ledger.network.repeat(cost.work, cost.slowest_ps + (host_ps + slowed_ps), hidden_ps)
        if len(cost.slowest_ps) > 1:
            self._jumping = steps
        yield steps.done
        if self._jumping is steps:
            self._jumping = None
        compute_ps = self.ledger.record(self.pool, cost, host_ps, slowed_ps, steps)
        track, ran = f"{self.name}, stage {stage}" if self.pool.pp > 1 else self.name, len(steps.ends_ps)
        times_ps = compute_ps // ran, cost.experts_ps, host_ps, start_ps, int(self.env.now)
        self.ledger.mark(Span(track, kind, ran, sequences, cost.prefill_tokens, cost.kernels, *times_ps))
        return ran
