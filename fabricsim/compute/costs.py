"""The time of a step between its collectives. Serving asks at every step, so most of the answer is cached."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fabricsim.compute.calibration import Calibration, load_calibration, nearest_calibration
from fabricsim.compute.fusion import FUSED_KINDS, MAX_TOKENS, fuse
from fabricsim.compute.ops import KernelSet, Op
from fabricsim.compute.shard import LayerKind, Shard
from fabricsim.compute.step import SHARED_EXPERT, Batch, Block, Counts, Exchange, attention_ops, expert_ops, step_blocks
from fabricsim.compute.timing import OpTimes
from fabricsim.spec.accelerator import Accelerator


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
    ) -> None:
        if not isinstance(calibration, Calibration):
            calibration = load_calibration(calibration) if calibration else nearest_calibration(accelerator)
        self.shard = shard
        self._times = OpTimes(calibration, accelerator, kernels)
        measured = {row.op for row in calibration.measurements if row.time_ns}
        self._fusable = measured.intersection(FUSED_KINDS if kernels == "megakernel" else ())
        self.without_attention = lru_cache(maxsize=2**14)(self._cost_blocks)

    @property
    def warnings(self) -> list[str]:
        """About the steps asked for so far."""
        return self._times.warnings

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
        return tuple(self._cost_block(fuse(b, self._is_faster) if self.fuses(counts.tokens) else b) for b in blocks)

    def attention_ps(self, batch: Batch, window: int | None = None) -> int:
        """In one layer. It belongs to the layer's first phase."""
        return sum(self._times.time_ps(op) for _, op in attention_ops(self.shard, batch, window))

    def experts_ps(self, experts_read: int, rows: int) -> int:
        """In one layer."""
        return sum(self._times.time_ps(op) for _, op in expert_ops(self.shard, rows, experts_read))

    def _is_faster(self, op: Op, parts: Sequence[Op]) -> bool:
        return op.kind in self._fusable and self._times.time_ps(op) < sum(map(self._times.time_ps, parts))

    def fuses(self, tokens: int) -> bool:
        """Whether a megakernel may run parts of so small a batch."""
        return bool(self._fusable) and tokens <= MAX_TOKENS

    def decode_attention(self, batch: Batch, window: int | None) -> tuple[int, int]:
        """The time and the kernels that attention adds to a layer of a batch without prompts.

        A megakernel that takes in the projections around it can make either negative.
        """
        if not self.fuses(batch.tokens):
            return self.attention_ps(batch, window), 1
        stage = next(n for n, kinds in enumerate(self.shard.stages) if any(kind.window == window for kind in kinds))
        whole, bare = (
            next(layer for layer in layers if layer.kind and layer.kind.window == window).phases[0]
            for layers in (self.step(batch, stage), self.without_attention(Counts.of(self.shard, batch), stage))
        )
        return whole.time_ps - bare.time_ps, whole.kernels - bare.kernels

    def step(self, batch: Batch, stage: int = 0) -> list[Layer]:
        """With experts that are evenly loaded."""
        if self.fuses(batch.tokens):
            return [self._cost_block(fuse(block, self._is_faster)) for block in step_blocks(self.shard, batch, stage)]
        layers = []
        for name, repeat, (first, *others), kind in self.without_attention(Counts.of(self.shard, batch), stage):
            if kind:
                kernels = first.kernels + bool(batch.decode_requests) + bool(batch.chunks)
                first = first._replace(time_ps=first.time_ps + self.attention_ps(batch, kind.window), kernels=kernels)
            layers.append(Layer(name, repeat, (first, *others), kind))
        return layers

    def compute_ps(self, batch: Batch, stage: int = 0) -> int:
        return sum(layer.repeat * phase.time_ps for layer in self.step(batch, stage) for phase in layer.phases)
