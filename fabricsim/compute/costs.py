"""The time of a step between its collectives. Serving asks at every step, so most of the answer is cached."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fabricsim.compute.calibration import Calibration, load_calibration, nearest_calibration
from fabricsim.compute.fusion import FUSED_KINDS, MAX_TOKENS, fuse
from fabricsim.compute.ops import KernelSet, Op
from fabricsim.compute.shard import LayerKind, Shard
from fabricsim.compute.step import Batch, Block, Counts, Exchange, attention_ops, step_blocks
from fabricsim.compute.timing import OpTimes
from fabricsim.spec.topology import Accelerator


class Phase(NamedTuple):
    """Kernels, and then the collective that waits for them."""

    time_ps: int
    exchange: Exchange | None


class Layer(NamedTuple):
    name: str
    repeat: int
    phases: tuple[Phase, ...]
    # Ops in one repeat.
    kernels: int
    # None for the embedding and the head.
    kind: LayerKind | None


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
        self._fusable = {row.op for row in calibration.measurements if row.time_ns and kernels == "megakernel"}
        self.without_attention = lru_cache(maxsize=2**14)(self._cost_blocks)

    @property
    def warnings(self) -> list[str]:
        """About the steps asked for so far."""
        return self._times.warnings

    def _cost_block(self, block: Block) -> Layer:
        phases, time_ps = [], 0
        for _, item in block.items:
            if isinstance(item, Exchange):
                phases.append(Phase(time_ps, item))
                time_ps = 0
            else:
                time_ps += self._times.time_ps(item)
        kernels = len(block.items) - len(phases)
        if time_ps or not phases:
            phases.append(Phase(time_ps, None))
        return Layer(block.name, block.repeat, tuple(phases), kernels, block.layer)

    def _cost_blocks(self, counts: Counts, stage: int) -> tuple[Layer, ...]:
        return tuple(map(self._cost_block, step_blocks(self.shard, Batch(), stage, counts)))

    def attention_ps(self, batch: Batch, window: int | None = None) -> int:
        """In one layer. It belongs to the layer's first phase."""
        return sum(self._times.time_ps(op) for _, op in attention_ops(self.shard, batch, window))

    def _is_faster(self, op: Op, parts: Sequence[Op]) -> bool:
        return op.kind in self._fusable and self._times.time_ps(op) < sum(map(self._times.time_ps, parts))

    def step(self, batch: Batch, stage: int = 0) -> list[Layer]:
        if self._fusable.intersection(FUSED_KINDS) and batch.tokens <= MAX_TOKENS:
            return [self._cost_block(fuse(block, self._is_faster)) for block in step_blocks(self.shard, batch, stage)]
        layers = []
        for layer in self.without_attention(Counts.of(self.shard, batch), stage):
            name, repeat, (first, *others), kernels, kind = layer
            if kind:
                first = Phase(first.time_ps + self.attention_ps(batch, kind.window), first.exchange)
                kernels += bool(batch.decode_requests) + bool(batch.chunks)
            layers.append(Layer(name, repeat, (first, *others), kernels, kind))
        return layers

    def compute_ps(self, batch: Batch, stage: int = 0) -> int:
        return sum(layer.repeat * phase.time_ps for layer in self.step(batch, stage) for phase in layer.phases)
