"""One model on one replica's GPUs, which turns a batch into the blocks of a Program."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from fabricsim.collectives.choice import Choice
from fabricsim.collectives.operation import Operation
from fabricsim.compute.batch import Draws, Step, StepBlocks
from fabricsim.compute.kernel_times import KernelTimes
from fabricsim.compute.ops import Precision
from fabricsim.compute.routing.router import Router
from fabricsim.compute.stage_program import StageBuilder
from fabricsim.network.interface import Usage
from fabricsim.program.program import Block, Collective, Groups
from fabricsim.spec.serving import Pool, Serving
from fabricsim.topology.plane import Floats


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
        self.slowdowns = [np.where(each, workload.stragglers.slowdown, 1.0) if each.any() else None for each in slow]
        counts = [sum(count for kind, count in kinds.items() if kind.experts) for kinds in self.shard.stages]
        self.first_expert_layers = np.cumsum([0, *counts]).tolist()
        self.draw = lru_cache(4)(router.draw) if router else None
        self.among_tp = lru_cache(2**12)(self._among_tp)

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

    def build(self, step: Step, stage: int, draws: Draws, scale: float = 1.0) -> StepBlocks:
        """`scale` is a factor on every kernel."""
        return StageBuilder(self, step, stage, draws, scale).build()

    def estimate_ps(self, collective: Collective) -> int:
        """By formula, on an idle and fault-free fabric."""
        return max((self.choose(each).estimate_ps for each in collective.operations), default=0)

    def prefill_ps(self, step: Step, stage: int) -> tuple[float, float]:
        """What its prompts add to the kernels on a step's critical path, and by formula to its collectives."""

        def times_ps(step: Step) -> Floats:
            built = self.build(step, stage, Draws(0, 1, False))
            ops = ((block.repeat, op) for block in built.blocks for op in block.ops)
            collectives_ps = sum(repeat * self.estimate_ps(op) for repeat, op in ops if isinstance(op, Collective))
            return np.array([(built.own_ps + built.experts_ps - built.hot_ps)[0], collectives_ps])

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
        built, groups = StepBlocks.empty(1), (tuple(range(len(gpus))),)
        built.blocks.append(
            Block([Collective(name="expert weights", operations=(operation,), groups=groups, usage=Usage())])
        )
        return built
