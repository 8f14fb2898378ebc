"""The time of a step between its collectives. Serving asks at every step, so most of the answer is cached."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

from fabricsim.compute.block_scales import with_block_scales
from fabricsim.compute.calibration import Calibration
from fabricsim.compute.fused_norm import fused_norm_limit_bytes, without_fused_norms
from fabricsim.compute.fusion import MAX_TOKENS, MEGAKERNEL_KINDS, experts_block, fuse, with_rope
from fabricsim.compute.operators.times import KernelChoice
from fabricsim.compute.ops import KernelSet, Op, Precision, activations
from fabricsim.compute.shard import LayerKind, Shard, ShardedAttention
from fabricsim.compute.sources import op_times
from fabricsim.compute.step import (
    SHARED_EXPERT,
    Batch,
    Block,
    Counts,
    Exchange,
    attention_ops,
    expert_ops,
    mean_expert_load,
    step_blocks,
)
from fabricsim.compute.timing import OpTimes, Routing
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.serving import Engine


class Phase(NamedTuple):
    """Kernels, and then the collective that waits for them."""

    time_ps: int
    kernels: int
    # The shared expert's part of that time. The collective does not need its output.
    shared_ps: int
    exchange: Exchange | None


class Layer(NamedTuple):
    name: str
    repeat: int
    phases: tuple[Phase, ...]
    # None for the embedding and the head.
    kind: LayerKind | None

    @property
    def kernels(self) -> int:
        """In one repeat."""
        return sum(phase.kernels for phase in self.phases)


class StepCosts:
    def __init__(
        self,
        shard: Shard,
        accelerator: Accelerator,
        kernels: KernelSet = "fused",
        calibration: Calibration | str | Path | None = None,
        engine: Engine | None = None,
    ) -> None:
        self.shard, self._block_scales, moe = shard, shard.model.block_scales, shard.model.experts
        engine = engine or Engine()
        # Whether experts get every rank's tokens by an all-gather, and not their own by a dispatch.
        self.gathers = shard.dp > 1 and shard.stage_gpus <= engine.all_gather_gpus
        self._fused_norm_bytes = fused_norm_limit_bytes(engine.fused_norm_bytes, shard.tp)
        choice = KernelChoice(engine.operators and engine.operators.lower(), shard.model.fp4_format)
        self._times = op_times(accelerator, kernels, calibration, choice)
        self._routing = Routing(shard.dp > 1 and not self.gathers, shard.ep / moe.top_k if moe else 0)
        self._fusable = self._times.measured_kinds.intersection(MEGAKERNEL_KINDS if kernels == "megakernel" else ())
        self._lacks_megakernel = kernels == "megakernel" and not self._fusable
        # An engine's fitted attention is not ours to replace.
        is_ours = isinstance(self._times, OpTimes) and kernels != "unfused"
        self._folds_rope = is_ours and "rope_attention" in self._times.measured_kinds
        self.without_attention = lru_cache(maxsize=2**10)(self._cost_blocks)
        # Those that see the context, for decoding and again for prompts.
        self.attention_kernels = cache(lambda attention: len(list(attention_ops(attention, Batch(1, 1)))))

    @property
    def warnings(self) -> list[str]:
        """About the steps asked for so far."""
        model = self.shard.model
        notes = [
            f"calibrations do not time {part}the {kind} attention of {model.name}: it is costed as ops of the same work"
            for kind, part in sorted({(each.kind, each.unmeasured) for each in model.attention if not each.measured})
        ]
        if self._lacks_megakernel:
            notes.append("the calibration has no megakernel times, so layers run op by op; calibrate again")
        return [*notes, *self._times.notes.values()]

    def _with_scales(self, ops: Iterable[tuple[str, Op]]) -> list[Op]:
        return [op for _, op in (with_block_scales(ops) if self._block_scales else ops)]

    def _as_run(self, block: Block, tokens: int) -> Block:
        if self._block_scales:
            block = block._replace(items=tuple(with_block_scales(block.items)))
        if self.fuses(tokens):
            block = fuse(self.shard, block, self._is_faster)
        return without_fused_norms(block, self._fused_norm_bytes) if self._fused_norm_bytes else block

    def _cost_block(self, block: Block) -> Layer:
        phases, time_ps, kernels, shared_ps = [], 0, 0, 0
        for name, item in block.items:
            if isinstance(item, Exchange):
                phases.append(Phase(time_ps, kernels, shared_ps, item))
                time_ps = kernels = shared_ps = 0
                continue
            time_ps, kernels = time_ps + self._times.time_ps(item), kernels + 1
            if name.startswith(SHARED_EXPERT):
                shared_ps += self._times.time_ps(item)
        if kernels or not phases:
            phases.append(Phase(time_ps, kernels, shared_ps, None))
        return Layer(block.name, block.repeat, tuple(phases), block.layer)

    def _cost_blocks(self, counts: Counts, stage: int) -> tuple[Layer, ...]:
        blocks = step_blocks(self.shard, Batch(), stage, counts)
        return tuple(self._cost_block(self._as_run(block, counts.tokens)) for block in blocks)

    def _added_ps(self, op: Op) -> int:
        """Attention that takes in RoPE adds only what it takes beyond that."""
        time_ps = self._times.time_ps(op)
        if self._folds_rope and (folded := with_rope(op)):
            return min(time_ps, max(0, self._times.time_ps(folded[0]) - self._times.time_ps(folded[1])))
        return time_ps

    def attention_ps(self, batch: Batch, attention: ShardedAttention) -> int:
        """In one layer. It belongs to the layer's first phase."""
        return sum(map(self._added_ps, self._with_scales(attention_ops(attention, batch))))

    def experts_ps(self, weights: Precision, experts_read: int, rows: int, permutes: bool = False) -> int:
        """In one layer. With `permutes`, a dispatch brings each token once, and not once for each expert."""
        model, routing = self.shard.model, self._routing
        ops = self._with_scales(expert_ops(self.shard, weights, rows, experts_read))
        tokens = ceil(rows * routing.tokens_per_row)
        if permutes:
            gather = Op("gather", (rows, model.expert_hidden), activations(weights))
            routing, tokens = routing._replace(permutation=self._with_scales([("", gather)])[0]), min(tokens, rows)
        time_ps = self._times.experts_ps(ops, routing)
        if (self.gathers or permutes) and (moe := model.experts):
            # No combine kernel sums the rows.
            copies = ceil(moe.top_k / self.shard.ep)
            time_ps += self._times.time_ps(Op("weighted_sum", (tokens, copies, model.expert_hidden)))
        return time_ps

    def fused_experts_ps(self, tokens: int) -> list[int]:
        """What reading 0, 1, 2... routed experts adds to the megakernel that runs their layer. Empty if none does."""
        if not self.fuses(tokens) or not (bare := experts_block(self.shard, tokens, 0)):
            return []
        blocks = step_blocks(self.shard, Batch(), self.shard.pp - 1, Counts(tokens, tokens, tokens, 0))
        if not any(op == bare for block in blocks for _, op in self._as_run(block, tokens).items):
            return []
        reads = range(min(self.shard.experts, tokens * bare.sizes["top_k"]) + 1)
        times_ps = [self._times.time_ps(bare._replace(shape=(*bare.shape[:-1], read))) for read in reads]
        return [max(0, time_ps - times_ps[0]) for time_ps in times_ps]

    def _is_faster(self, op: Op, parts: Sequence[Op]) -> bool:
        if op.kind not in self._fusable:
            return False
        # An all-reduce that norms its sum does so only for ops that run apart.
        tokens, hidden = parts[0].shape
        apart_ps = sum(map(self._times.time_ps, parts[1:] if 2 * tokens * hidden <= self._fused_norm_bytes else parts))
        if op.kind == "experts_block" and not op.sizes["experts_read"] and (moe := self.shard.model.experts):
            # An engine chooses for a batch size, before the router has drawn.
            rows, read = mean_expert_load(self.shard, moe, tokens)
            op = op._replace(shape=(*op.shape[:-1], read))
            apart_ps += self.experts_ps(self.shard.weights, read, rows)
        return self._times.time_ps(op) < apart_ps

    def fuses(self, tokens: int) -> bool:
        """Whether a megakernel may run parts of so small a batch."""
        return bool(self._fusable) and tokens <= MAX_TOKENS

    def decode_attention(self, batch: Batch, attention: ShardedAttention) -> tuple[int, int]:
        """The time and the kernels that attention adds to a layer of a batch without prompts.

        A megakernel that takes in the projections around it can make either negative.
        """
        if not self.fuses(batch.tokens):
            return self.attention_ps(batch, attention), self.attention_kernels(attention)
        stage = next(
            n for n, kinds in enumerate(self.shard.stages) if any(kind.attention == attention for kind in kinds)
        )
        whole, bare = (
            next(layer for layer in layers if layer.kind and layer.kind.attention == attention).phases[0]
            for layers in (self.step(batch, stage), self.without_attention(Counts.of(self.shard, batch), stage))
        )
        return whole.time_ps - bare.time_ps, whole.kernels - bare.kernels

    def step(self, batch: Batch, stage: int = 0) -> list[Layer]:
        """With experts that are evenly loaded."""
        if self.fuses(batch.tokens):
            return [self._cost_block(self._as_run(b, batch.tokens)) for b in step_blocks(self.shard, batch, stage)]
        layers = []
        for name, repeat, (first, *others), kind in self.without_attention(Counts.of(self.shard, batch), stage):
            if kind and (attention := kind.attention):
                kernels = self.attention_kernels(attention) * (bool(batch.decode_requests) + bool(batch.chunks))
                time_ps = self.attention_ps(batch, attention)
                first = first._replace(time_ps=first.time_ps + time_ps, kernels=first.kernels + kernels)
            layers.append(Layer(name, repeat, (first, *others), kind))
        return layers

    def compute_ps(self, batch: Batch, stage: int = 0) -> int:
        return sum(layer.repeat * phase.time_ps for layer in self.step(batch, stage) for phase in layer.phases)
