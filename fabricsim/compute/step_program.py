"""One model on one replica's GPUs, which turns a batch into the blocks of a Program."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache, partial

import numpy as np

from fabricsim.collectives.choice import Choice
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.compute.batch import Draws, Step, StepBlocks
from fabricsim.compute.kernel_times import KernelTimes
from fabricsim.compute.ops import Precision
from fabricsim.compute.routing.router import Router
from fabricsim.compute.stage_form import StageForm, pieces_of
from fabricsim.compute.stage_program import StageBuilder
from fabricsim.compute.step import expert_ops
from fabricsim.loops.kernels import EXPERTS, HOT, OWN
from fabricsim.network.interface import Usage
from fabricsim.program.form import FilledForm, Traffic
from fabricsim.program.program import Block, Collective, Groups
from fabricsim.spec.serving import Pool, Serving
from fabricsim.topology.plane import Floats

# A builder keeps what it has worked out for batches of so many data-parallel ranks in all.
_REMEMBERED_RANKS = 2**10


class StepBuilder:
    """One model on one replica. `stages` are its GPUs; each `pool.tp` in a row are a data-parallel rank."""

    def __init__(
        self,
        times: KernelTimes,
        workload: Serving,
        pool: Pool,
        stages: Sequence[tuple[int, ...]],
        router: Router | None,
        choose: Callable[[Operation], Choice],
        expert_factors: Mapping[Precision, float],
        seed: Sequence[int],
    ) -> None:
        self.times, self.shard, self.workload, self.engine = times, times.shard, workload, workload.engine
        self.pool, self.stages, self.router, self.choose = pool, stages, router, choose
        self.expert_factors, self.seed = expert_factors, seed
        slow = np.isin(stages, workload.stragglers.gpus)
        self.slowdowns = np.where(slow, workload.stragglers.slowdown, 1.0)
        self.straggles = bool(slow.any() or workload.stragglers.jitter)
        self.expert_kernels = len(list(expert_ops(self.shard, "bf16", 1, 1))) if self.shard.model.experts else 0
        counts = [sum(count for kind, count in kinds.items() if kind.experts) for kinds in self.shard.stages]
        self.first_expert_layers = np.cumsum([0, *counts]).tolist()
        self.draw = lru_cache(4)(router.draw) if router else None
        self.among_tp, self.among_experts = (lru_cache(2**12)(each) for each in (self._among_tp, self._among_experts))
        self.pieces, self.forms = cache(partial(pieces_of, self)), cache(partial(StageForm, self))
        self._stage_builders: dict[Hashable, StageBuilder] = {}

    def _among_tp(self, stage: int, name: str, sizes_bytes: tuple[int, ...]) -> tuple[tuple[Operation, ...], Groups]:
        """The operations and groups of the data-parallel ranks that have anything to send."""
        width, operations, groups = self.shard.tp, [], []
        for first in range(0, self.pool.stage_gpus, width):
            if size_bytes := sizes_bytes[first // self.pool.tp]:
                ranks, gpus = tuple(range(first, first + width)), self.stages[stage][first : first + width]
                if name == "send_recv":
                    # A rank of the Program goes on as the GPU that it has sent to.
                    ranks, gpus = ranks * 2, gpus + self.stages[stage + 1][first : first + width]
                operations.append(
                    Operation(name, gpus, size_bytes, "auto" if name == "send_recv" else self.workload.algorithm)
                )
                groups.append(ranks)
        return tuple(operations), tuple(groups)

    def _among_experts(
        self, stage: int, name: str, size_bytes: int, most_tokens: int | None
    ) -> tuple[tuple[Operation, ...], Groups]:
        """On all the stage's GPUs. A dispatch or a combine has the tokens of the fullest."""
        gpus, routing = self.stages[stage], None
        if most_tokens is not None and (moe := self.shard.model.experts):
            routing = ExpertRouting(most_tokens, moe.top_k, moe.count, groups=moe.groups, top_groups=moe.top_groups)
        operation = Operation(name, gpus, size_bytes, self.workload.algorithm, routing=routing)
        return (operation,), (tuple(range(len(gpus))),)

    def build(self, step: Step, stage: int, draws: Draws, scale: float = 1.0) -> StepBlocks:
        """`scale` is a factor on every kernel."""
        chunks = tuple([(rank, *each) for rank, each in step.chunks.items()])
        key = stage, draws.eager, scale, step.sequences.tobytes(), step.decode_tokens.tobytes(), chunks
        # Taken out and put back, so that the one used longest ago comes first.
        builders = self._stage_builders
        builders[key] = builder = builders.pop(key, None) or StageBuilder(self, step, stage, draws.eager, float(scale))
        if len(builders) > len(self.stages) + _REMEMBERED_RANKS // len(step.sequences):
            del builders[next(iter(builders))]
        return builder.build(step.context, draws)

    def estimate_ps(self, traffic: Traffic) -> int:
        """By formula, on an idle and fault-free fabric."""
        return max((self.choose(each).estimate_ps for each in traffic.operations), default=0)

    def gpu_share(self, traffic: Traffic) -> float:
        """What it takes from the kernels beside it. Low-latency expert kernels post their messages and leave."""
        if not self.engine.collective_share:
            return 0.0
        choice = self.choose(traffic.operations[0])
        if choice.protocol.gpu_share is not None:
            return choice.protocol.gpu_share
        return 0.0 if choice.algorithm == "low-latency" else self.engine.collective_share

    def prefill_ps(self, step: Step, stage: int) -> tuple[float, float]:
        """What its prompts add to the kernels on a step's critical path, and by formula to its collectives."""

        def times_ps(step: Step) -> Floats:
            built = self.build(step, stage, Draws(0, 1, False))
            collectives = zip(built.filled.form.repeats, built.filled.traffic, strict=True)
            collectives_ps, parts_ps = (
                sum(repeat * self.estimate_ps(each) for repeat, each in collectives),
                built.parts_ps,
            )
            return np.array([parts_ps[OWN, 0] + parts_ps[EXPERTS, 0] - parts_ps[HOT, 0], collectives_ps])

        kernels_ps, collectives_ps = times_ps(step) - (
            times_ps(step._replace(chunks={})) if step.sequences.any() else 0
        )
        return kernels_ps, collectives_ps

    def rebalancing(self, stage: int, step: int) -> StepBlocks | None:
        """The weights that move to other GPUs just before this step, if any do."""
        layers = slice(*self.first_expert_layers[stage : stage + 2])
        if not self.router or (moves := self.router.moves(step, layers)) is None or not moves.any():
            return None
        gpus = self.stages[stage]
        sizes_bytes = np.kron(moves, np.eye(len(gpus) // len(moves), dtype=np.int64)) * self.shard.expert_bytes
        operation = Operation(
            "all_to_all", gpus, bytes_between=tuple(map(tuple, sizes_bytes.tolist())), traffic_class="weights"
        )
        groups = (tuple(range(len(gpus))),)
        collective = Collective(name="expert weights", operations=(operation,), groups=groups, usage=Usage())
        return StepBlocks.without_kernels(FilledForm.of(len(gpus), [Block([collective])]))
