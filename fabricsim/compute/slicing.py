"""Dividing one stage's batch into micro-batches or tiles, and what each slice sends."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fabricsim.compute.batch import Step
from fabricsim.compute.graphs import padded
from fabricsim.compute.kernel_times import LayerShape, PhaseShape
from fabricsim.compute.stage_form import Cut
from fabricsim.loops.kernels import BYTES, TIME_PS
from fabricsim.network.interface import Usage
from fabricsim.program.form import Traffic
from fabricsim.topology.plane import Ints

if TYPE_CHECKING:
    from fabricsim.compute.step_program import StepBuilder

_TILES = (1, 2, 4, 8)
_WHOLE, _HALF = Cut(), Cut(attention_share=0.5)
# Of a collective that nothing follows until the step is over.
LAST = Usage(exact=False)


class Slice(NamedTuple):
    """A whole batch, a micro-batch or a tile."""

    tokens: Ints
    # [data-parallel ranks, phases, the columns of `loops/kernels.py`]
    phases: Ints
    # What the router draws for it: all ranks' tokens, and the micro-batch. Tiles have those of the whole batch.
    routed: tuple[int, int]
    cut: Cut


class Slicing:
    """`parts` are empty unless the batch is divided."""

    def __init__(self, builder: "StepBuilder", step: Step, stage: int, eager: bool) -> None:
        self._builder, self._step, self._stage, self._eager = builder, step, stage, eager
        self._times, self._shard, self._engine = builder.times, builder.shard, builder.engine
        self._layer, tokens = builder.times.main_layer(stage), step.tokens
        self.prompts, self.fullest = np.zeros(len(tokens), np.int64), int(tokens.argmax())
        for rank, chunks in step.chunks.items():
            self.prompts[rank] = len(chunks)
        self.whole = self._slice(tokens, step.decode_tokens, step.decode_tokens + self.prompts, 0, _WHOLE)
        # Whether a rank with too few tokens kept the others from splitting the step into micro-batches.
        self.vetoed = False
        self.parts = self._best_tiles() if builder.workload.overlap == "tile" else self._halves()

    def _phases(self, tokens: Ints, decode_tokens: Ints, sampled: Ints) -> Ints:
        places: dict[tuple[int, int, int], int] = {}
        counts = zip(tokens.tolist(), decode_tokens.tolist(), sampled.tolist(), strict=True)
        of_rank = [places.setdefault(each, len(places)) for each in counts]
        phases = np.array([self._times.phases(self._stage, *each) for each in places])
        return phases if len(phases) == len(tokens) else phases.take(of_rank, axis=0)

    def _slice(self, tokens: Ints, decode_tokens: Ints, sampled: Ints, micro_batch: int, cut: Cut) -> Slice:
        if (run := self._padded(tokens)) is not tokens:
            decode_tokens = np.where(self.prompts, decode_tokens, run) if self._step.chunks else run
        return Slice(tokens, self._phases(run, decode_tokens, sampled), (sum(tokens.tolist()), micro_batch), cut)

    def _padded(self, tokens: Ints) -> Ints:
        return tokens if self._eager else padded(self._engine, tokens)

    def _halves(self) -> list[Slice]:
        engine, tokens = self._engine, self.whole.tokens
        if self._builder.pool.micro_batches == 1 or tokens[self.fullest] < 2:
            return []
        least = np.where(self.prompts, engine.micro_batch_prefill_tokens, engine.micro_batch_decode_tokens)
        if (tokens < least).any():
            self.vetoed = bool((tokens >= np.maximum(2, least)).any())
            return []
        halves = []
        for half in (0, 1):
            own, decoded = (tokens + 1 - half) // 2, (self._step.decode_tokens + 1 - half) // 2
            halves.append(self._slice(own, decoded, np.sign(own), half, _HALF))
        return halves

    def _tiles(self, count: int) -> list[Slice]:
        """Around an all-reduce, kernels are cut by rows, and each chunk reads the weights.

        Between a dispatch and a combine only the routed experts are cut, by expert, so their weights are read once.
        """
        tiles, whole = [], self.whole
        for place in range(count):
            tokens, decoded = ((each + count - 1 - place) // count for each in (whole.tokens, self._step.decode_tokens))
            tile, first = whole._replace(tokens=tokens), not place
            if self._shard.dp > 1:
                tiles.append(tile._replace(cut=Cut(float(first), 1 / count, first, first, first)))
            else:
                phases = self._phases(tokens, decoded, np.sign(tokens))
                tiles.append(tile._replace(phases=phases, cut=Cut(1 / count, 1 / count, launches=first)))
        return tiles

    def _best_tiles(self) -> list[Slice]:
        """As an engine's tuner would choose: more chunks hide more, but each pays a collective's fixed costs."""
        builder, layer, of_experts = self._builder, self._layer, self._shard.dp > 1
        phases = [each for each in layer.phases if each.exchange and (each.exchange.group == "ep") == of_experts]

        def layer_ps(tiles: list[Slice]) -> float:
            cut = [self.traffic(phase, tiles[0], LAST) for phase in phases]
            times_ps = [len(tiles) * builder.estimate_ps(each) for each in cut]
            kernels_ps = self.even_experts_ps(layer) if of_experts else self._steady_ps(tiles)
            slowed_ps = kernels_ps + sum(builder.gpu_share(op) * each for op, each in zip(cut, times_ps, strict=True))
            # Nothing runs beside the first chunk's dispatch or the last one's combine.
            alone_ps = kernels_ps if of_experts else kernels_ps / len(tiles)
            return max(slowed_ps, sum(times_ps), alone_ps + sum(times_ps) / len(tiles))

        counts = [count for count in _TILES[1:] if count <= self.whole.tokens[self.fullest]]
        best = min(([self.whole], *map(self._tiles, counts)), key=layer_ps)
        return best if len(best) > 1 else []

    def even_experts_ps(self, layer: LayerShape) -> int:
        return self._times.even_experts_ps(layer.kind and layer.kind.experts, self.whole.routed[0])

    def _steady_ps(self, slices: list[Slice]) -> int:
        """Roughly the main layer's kernels, from what stays the same from step to step."""
        layer, time_ps = self._layer, self.even_experts_ps(self._layer)
        for part in slices:
            time_ps += sum(part.phases.item(self.fullest, phase.row, TIME_PS) for phase in layer.phases)
        if layer.kind and layer.kind.attention and (chunks := self._step.chunks.get(self.fullest)):
            time_ps += self._times.prefill_attention_ps(tuple(chunks), layer.kind.attention)
        return time_ps

    @property
    def silence_ps(self) -> int:
        """Roughly, between two collectives."""
        return int(self._steady_ps([self.whole]) / len(self._layer.phases) / max(1, len(self.parts)))

    def traffic(self, phase: PhaseShape, part: Slice, usage: Usage) -> Traffic:
        """Without the router's rows."""
        builder, exchange = self._builder, phase.exchange
        assert exchange
        if exchange.group == "tp":
            sizes_bytes = tuple(part.phases[:, phase.row, BYTES].tolist())
            return Traffic(*builder.among_tp(self._stage, exchange.op, sizes_bytes), usage)
        if self._times.costs.gathers:
            name = "all_gather" if exchange.op == "dispatch" else "reduce_scatter"
            size_bytes = sum(self._padded(part.tokens).tolist()) * exchange.size_bytes
            return Traffic(*builder.among_experts(self._stage, name, size_bytes, None), usage)
        tokens, tp = part.tokens, builder.pool.tp
        if tp > 1:
            tokens = ((tokens[:, None] + np.arange(tp - 1, -1, -1)) // tp).ravel()
        most = max(tokens.tolist())
        return Traffic(*builder.among_experts(self._stage, exchange.op, exchange.size_bytes, most), usage, tokens)
