"""One pipeline stage of one step: every rank's kernels in every layer, and each layer's own expert load.

Layers of one kind run in a row, whatever their real order. A rank without tokens runs only its routed experts.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fabricsim.collectives.exchanges import ONCE_PER_RANK
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.compute.batch import Draws, Step, StepBlocks
from fabricsim.compute.graphs import padded
from fabricsim.compute.kernel_times import LayerShape, PhaseShape
from fabricsim.compute.ops import Precision
from fabricsim.compute.overlap import PhaseOps, Streams
from fabricsim.compute.routing.router import ExpertLoad
from fabricsim.compute.shard import ShardedAttention
from fabricsim.compute.step import expert_ops
from fabricsim.network.interface import Usage
from fabricsim.program.program import HOST, Block, Collective, Kernel, Times
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Floats, Ints

if TYPE_CHECKING:
    from fabricsim.compute.step_program import StepBuilder

_TILES = (1, 2, 4, 8)
_TIME, _KERNELS, _SHARED, _BYTES = range(4)
# Of a collective that nothing follows until the step is over.
_LAST = Usage(exact=False)
_NO_ATTENTION = np.zeros(1)


class _Slice(NamedTuple):
    """A whole batch, a micro-batch or a tile."""

    tokens: Ints
    # [data-parallel ranks, phases, 4]
    phases: Ints
    load: ExpertLoad | None
    # Its parts of attention, of the routed experts in `load`, and of the other kernels and bytes in `phases`.
    attention_share: float = 1.0
    experts_share: float = 1.0
    share: float = 1.0
    # A tile after the first belongs to a kernel that is already running.
    launches: bool = True
    # Whether its kernels, but for the routed experts, need the results of every slice.
    joins: bool = False


class StageBuilder:
    def __init__(self, builder: "StepBuilder", step: Step, stage: int, draws: Draws, scale: float) -> None:
        self._builder, self._step, self._stage, self._draws = builder, step, stage, draws
        self._times, self._shard, self._engine, self._tp = builder.times, builder.shard, builder.engine, builder.pool.tp
        self._layers, self._tokens = builder.times.layers(stage), step.tokens
        self._main_layer = max(self._layers, key=lambda each: (bool(each.kind), each.repeat))
        self._new = ceil_div(step.decode_tokens, np.maximum(1, step.sequences))
        self._prompts = np.zeros(len(self._tokens), np.int64)
        self._prompts[list(step.chunks)] = [len(chunks) for chunks in step.chunks.values()]
        # A rank with prompts runs the framework's prefill kernels, and so do the experts that all ranks share.
        self._scale, self._factors = scale, np.where(self._prompts, self._engine.prefill_factor * scale, scale)
        self._expert_factor = scale * (self._engine.prefill_factor if step.chunks else 1)
        self._randoms = []
        if builder.workload.stragglers.jitter:
            steps = range(draws.first, draws.first + draws.steps)
            self._randoms = [np.random.default_rng([*builder.seed, number, stage]) for number in steps]
        self._own_ps, self._fullest = np.zeros((draws.steps, len(self._tokens))), int(self._tokens.argmax())
        self._built = StepBlocks.empty(draws.steps)
        small = self._tokens[self._fullest] <= self._engine.side_stream_tokens
        self._has_side_stream = small and self._shard.dp == 1 and self._shard.shared_width and not draws.eager

    def _phases(self, tokens: Ints, decode_tokens: Ints, sampled: Ints) -> Ints:
        places: dict[tuple[int, int, int], int] = {}
        counts = zip(tokens.tolist(), decode_tokens.tolist(), sampled.tolist(), strict=True)
        of_rank = [places.setdefault(each, len(places)) for each in counts]
        return np.array([self._times.phases(self._stage, *each) for each in places]).take(of_rank, axis=0)

    def _slice(self, tokens: Ints, decode_tokens: Ints, sampled: Ints, micro_batch: int) -> _Slice:
        draw = self._builder.draw
        load = draw(*self._draws[:2], int(tokens.sum()), micro_batch) if draw else None
        run = self._padded(tokens)
        if run is not tokens:
            decode_tokens = np.where(self._prompts, decode_tokens, run)
        return _Slice(tokens, self._phases(run, decode_tokens, sampled), load)

    def _padded(self, tokens: Ints) -> Ints:
        return tokens if self._draws.eager else padded(self._engine, tokens)

    def _even_experts_ps(self, layer: LayerShape) -> float:
        if not (layer.kind and layer.kind.experts and (moe := self._shard.model.experts)):
            return 0.0
        rows = ceil_div(int(self._tokens.sum()) * moe.top_k, self._shard.ep)
        return self._times.costs.experts_ps(layer.kind.experts, min(rows, self._shard.experts), rows)

    def _steady_ps(self, layer: LayerShape, slices: list[_Slice]) -> float:
        """Roughly a layer's kernels, from what stays the same from step to step."""
        rows = [phase.row for phase in layer.phases]
        time_ps = float(sum(part.phases[self._fullest, rows, _TIME].sum() * part.share for part in slices))
        if layer.kind and layer.kind.attention and (chunks := self._step.chunks.get(self._fullest)):
            time_ps += self._times.prefill_attention_ps(tuple(chunks), layer.kind.attention)
        return time_ps + self._even_experts_ps(layer)

    def _tiles(self, whole: _Slice, count: int) -> list[_Slice]:
        """Around an all-reduce, kernels are cut by rows, and each chunk reads the weights.

        Between a dispatch and a combine only the routed experts are cut, by expert, so their weights are read once.
        """
        if count == 1:
            return [whole]
        tiles = []
        for place in range(count):
            tokens, decoded = ((each + count - 1 - place) // count for each in (whole.tokens, self._step.decode_tokens))
            tile, first = whole._replace(tokens=tokens, experts_share=1 / count, launches=not place), float(not place)
            if self._shard.dp > 1:
                tiles.append(tile._replace(attention_share=first, share=first, joins=not place))
            else:
                phases = self._phases(tokens, decoded, np.sign(tokens))
                tiles.append(tile._replace(phases=phases, attention_share=1 / count))
        return tiles

    def _best_tiles(self, whole: _Slice) -> list[_Slice]:
        """As an engine's tuner would choose: more chunks hide more, but each pays a collective's fixed costs."""
        layer, of_experts = self._main_layer, self._shard.dp > 1

        def layer_ps(tiles: list[_Slice]) -> float:
            ops = [op for phase in layer.phases if (op := self._collective(phase, tiles[0], slice(0), _LAST))]
            cut = [op for op in ops if (op.channel == "ep") == of_experts]
            times_ps = [len(tiles) * self._builder.estimate_ps(op) for op in cut]
            kernels_ps = self._even_experts_ps(layer) if of_experts else self._steady_ps(layer, tiles)
            slowed_ps = kernels_ps + sum(self._gpu_share(op) * each for op, each in zip(cut, times_ps, strict=True))
            # Nothing runs beside the first chunk's dispatch or the last one's combine.
            alone_ps = kernels_ps if of_experts else kernels_ps / len(tiles)
            return max(slowed_ps, sum(times_ps), alone_ps + sum(times_ps) / len(tiles))

        counts = [count for count in _TILES if count <= max(1, self._tokens.max())]
        return min((self._tiles(whole, count) for count in counts), key=layer_ps)

    def _slices(self, whole: _Slice) -> list[_Slice]:
        engine, tokens = self._engine, self._tokens
        if self._builder.workload.overlap == "tile":
            return self._best_tiles(whole)
        if self._builder.pool.micro_batches == 1 or tokens.max() < 2:
            return [whole]
        least = np.where(self._prompts, engine.micro_batch_prefill_tokens, engine.micro_batch_decode_tokens)
        if (tokens < least).any():
            self._built.vetoed = bool((tokens >= np.maximum(2, least)).any())
            return [whole]
        halves = []
        for half in (0, 1):
            own, decoded = (tokens + 1 - half) // 2, (self._step.decode_tokens + 1 - half) // 2
            halves.append(self._slice(own, decoded, np.sign(own), half)._replace(attention_share=0.5))
        return halves

    def build(self) -> StepBlocks:
        step, built, builder = self._step, self._built, self._builder
        whole = self._slice(self._tokens, step.decode_tokens, step.decode_tokens + self._prompts, 0)
        slices, first = self._slices(whole), builder.first_expert_layers[self._stage]
        silence_ps = self._steady_ps(self._main_layer, [whole]) / len(self._main_layer.phases) / len(slices)
        streams, attentions_ps = Streams(self._gpu_share), dict[ShardedAttention, Floats]()
        for layer in self._layers:
            experts = slice(first, first + (layer.repeat if layer.kind and layer.kind.experts else 0))
            usage = _LAST if layer is self._layers[-1] and not layer.kind else Usage(False, int(silence_ps))
            attention_ps = _NO_ATTENTION
            if layer.kind and (attention := layer.kind.attention):
                if attention not in attentions_ps:
                    attentions_ps[attention] = self._attention_ps(attention)
                attention_ps = attentions_ps[attention]
            own = slices if layer.kind else [whole]
            phases = [
                [self._phase(layer, phase, each, attention_ps, experts, usage) for each in own]
                for phase in layer.phases
            ]
            built.blocks.append(streams.block(phases, layer.repeat))
            first = experts.stop
        if self._stage + 1 < len(builder.stages):
            sizes_bytes = tuple((self._tokens * self._shard.handover_bytes(1, self._stage)).tolist())
            operations, groups = builder.among_tp(self._stage, "send_recv", sizes_bytes)
            send = Collective(operations=operations, groups=groups, usage=_LAST, after=streams.unawaited, channel="pp")
            built.blocks.append(Block([send]))
        built.own_ps = self._own_ps.max(axis=1)
        return built

    def _phase(
        self, layer: LayerShape, phase: PhaseShape, part: _Slice, attention_ps: Floats, experts: slice, usage: Usage
    ) -> PhaseOps:
        columns, engine, beside = part.phases[None, :, phase.row], self._engine, None
        time_ps: np.ndarray = _part_of(columns[..., _TIME] * self._factors, part.share)
        if phase.attention:
            time_ps = time_ps + _part_of(attention_ps, part.attention_share)
        if phase.experts and self._has_side_stream:
            # Both wait on latency at such sizes, so the shorter is hidden.
            hidden_ps = np.minimum(columns[..., _SHARED], self._even_experts_ps(layer))
            time_ps = time_ps - hidden_ps * self._factors * part.share
        self._own_ps += layer.repeat * time_ps
        dispatches = phase.exchange is not None and phase.exchange.op == "dispatch"
        if dispatches and part.share and self._shard.shared_width and engine.overlap_shared_experts:
            shared_ps: np.ndarray = columns[..., _SHARED] * self._factors * part.share
            time_ps, beside = time_ps - shared_ps, self._kernel("shared expert", layer, shared_ps, None)
        routed = layer.kind.experts if phase.experts and layer.kind else None
        collective = self._collective(phase, part, experts, usage)
        experts_ps = self._experts_ps(routed, part, experts, self._permutes(collective)) if routed else None
        kernel = self._kernel(phase.name, layer, time_ps, experts_ps)
        launch = None
        if part.launches:
            counts = self._count_kernels(layer, phase, part)
            kernel.gap_ps = self._on_gpus_ps(counts, engine.kernel_gap_ps)
            if layer.kind and phase.exchange and phase.exchange.op != "all_gather":
                kernel.gap_ps = kernel.gap_ps + engine.collective_gap_ps
            if self._draws.eager:
                launch_ps = self._on_gpus_ps(counts, engine.launch_time_ps)
                launch = Kernel(name="launch", stream=HOST, id=HOST, time_ps=launch_ps)
        return PhaseOps(kernel, launch, collective, beside, part.joins and not phase.experts)

    def _permutes(self, collective: Collective | None) -> bool:
        """Whether the GPU must copy tokens to its experts' rows, and sum those again. One kernel for all does not."""
        if not collective or collective.rows is None or self._builder.workload.overlap == "tile":
            return False
        return self._builder.choose(collective.operations[0]).algorithm in ONCE_PER_RANK

    def _gpu_share(self, collective: Collective) -> float:
        """Low-latency expert kernels post their messages and leave."""
        if not self._engine.collective_share:
            return 0.0
        choice = self._builder.choose(collective.operations[0])
        if choice.protocol.gpu_share is not None:
            return choice.protocol.gpu_share
        return 0.0 if choice.algorithm == "low-latency" else self._engine.collective_share

    def _attention_ps(self, attention: ShardedAttention) -> Floats:
        """[draws, data-parallel ranks]"""
        step, sequences = self._step, np.maximum(1, self._step.sequences)
        contexts = (step.context + np.arange(self._draws.steps)[:, None] * sequences) / sequences
        mixed = np.sign(self._prompts)
        times_ps = self._times.decode_attention_ps(attention, step.sequences, self._new, mixed, contexts) * self._scale
        if step.chunks:
            prompts_ps = np.zeros(len(sequences))
            for rank, chunks in step.chunks.items():
                prompts_ps[rank] = self._times.prefill_attention_ps(tuple(chunks), attention)
            times_ps += prompts_ps * self._factors
        return times_ps

    def _experts_ps(self, weights: Precision, part: _Slice, layers: slice, permutes: bool) -> Floats:
        """[draws, layers, GPUs]"""
        assert part.load
        rows, built = part.load.rows[:, layers], self._built
        times_ps = self._times.routed_ps(
            weights, int(part.tokens[self._fullest]), part.load.experts_read[:, layers], rows, permutes
        ) * (self._builder.expert_factors[weights] * self._expert_factor * part.experts_share)
        busiest_ps = times_ps.max(axis=2).sum(axis=1)
        built.experts_ps += busiest_ps
        built.hot_ps += busiest_ps - times_ps.sum(axis=(1, 2)) / rows.shape[2]
        if part.launches and (total := int(rows[0, 0].sum())):
            built.imbalance.append(rows.max(axis=2) * (rows.shape[2] / total))
        return _spread(times_ps, self._builder.pool.stage_gpus)

    def _kernel(self, name: str, layer: LayerShape, own_ps: Floats, experts_ps: Floats | None) -> Kernel:
        """`own_ps` is [draws or 1, data-parallel ranks]."""
        gpus = self._builder.pool.stage_gpus
        nominal_ps = _spread(own_ps, gpus)[:, None]
        time_ps = nominal_ps = nominal_ps if experts_ps is None else nominal_ps + experts_ps
        if (slowdowns := self._builder.slowdowns[self._stage]) is not None:
            time_ps = time_ps * slowdowns
        if self._randoms:
            noise = np.array([random.standard_normal((layer.repeat, gpus)) for random in self._randoms])
            time_ps = time_ps * np.maximum(0, 1 + self._builder.workload.stragglers.jitter * noise)
        if time_ps is not nominal_ps:
            self._built.straggler_ps += layer.repeat * (time_ps.max(axis=2) - nominal_ps.max(axis=2)).mean(axis=1)
        return Kernel(name=name, time_ps=time_ps.astype(np.int64))

    def _count_kernels(self, layer: LayerShape, phase: PhaseShape, part: _Slice) -> Ints:
        """On each data-parallel rank, in one repeat."""
        counts: Ints = part.phases[:, phase.row, _KERNELS]
        if phase.attention and layer.kind and (attention := layer.kind.attention):
            kernels = self._times.costs.attention_kernels(attention)
            decoding = kernels * np.sign(self._step.sequences)
            for rank in np.flatnonzero(self._prompts == 0).tolist() if self._times.costs.fuses(1) else ():
                sizes = int(self._step.sequences[rank]), int(self._new[rank])
                decoding[rank] = self._times.decode_kernels(attention, *sizes)
            counts = counts + decoding + kernels * np.sign(self._prompts)
        if phase.experts and not len(self._times.fused_experts_ps(int(part.tokens[self._fullest]))):
            counts = counts + len(list(expert_ops(self._shard, "bf16", 1, 1)))
        self._built.kernels += layer.repeat * int(counts[self._fullest])
        return counts

    def _on_gpus_ps(self, counts: Ints, each_ps: int) -> Times:
        if len(counts) == 1 or not each_ps:
            return int(counts[0]) * each_ps
        return _spread(counts * each_ps, self._builder.pool.stage_gpus)[None, None]

    def _collective(self, phase: PhaseShape, part: _Slice, layers: slice, usage: Usage) -> Collective | None:
        if not (exchange := phase.exchange):
            return None
        if exchange.group == "tp":
            if not part.share:
                return None
            sizes_bytes = np.ceil(part.phases[:, phase.row, _BYTES] * part.share).astype(np.int64)
            operations, groups = self._builder.among_tp(self._stage, exchange.op, tuple(sizes_bytes.tolist()))
            return Collective(operations=operations, groups=groups, usage=usage, channel="tp")
        moe, gpus = self._shard.model.experts, self._builder.stages[self._stage]
        assert moe and part.load
        groups = (tuple(range(len(gpus))),)
        if self._times.costs.gathers:
            name = "all_gather" if exchange.op == "dispatch" else "reduce_scatter"
            size_bytes = int(self._padded(part.tokens).sum()) * exchange.size_bytes
            operation = Operation(name, gpus, size_bytes, self._builder.workload.algorithm)
            return Collective(operations=(operation,), groups=groups, usage=usage, channel="ep")
        tokens = ((part.tokens[:, None] + np.arange(self._tp)[::-1]) // self._tp).ravel()
        routing = ExpertRouting(int(tokens.max()), moe.top_k, moe.count, groups=moe.groups, top_groups=moe.top_groups)
        operation = Operation(exchange.op, gpus, exchange.size_bytes, self._builder.workload.algorithm, routing=routing)
        rows = part.load.rows[:, layers, None]
        return Collective(operations=(operation,), groups=groups, usage=usage, channel="ep", tokens=tokens, rows=rows)


def _part_of(values: np.ndarray, share: float) -> np.ndarray:
    """Most batches are whole, and every phase of every step comes here."""
    return values if share == 1 else values * share


def _spread(values: np.ndarray, gpus: int) -> np.ndarray:
    """Along the last axis, from data-parallel or expert-parallel ranks to their GPUs. One stands for all."""
    return values if values.shape[-1] in (1, gpus) else np.repeat(values, gpus // values.shape[-1], axis=-1)
