"""One pipeline stage of one step: every rank's kernels in every layer, and each layer's own expert load.

Most of that follows from how many tokens each rank has, and is kept for the next step with as many. Only attention,
the routed experts and jitter are worked out for each draw. A rank without tokens runs only its routed experts.
"""

from typing import TYPE_CHECKING

import numpy as np

from fabricsim.collectives.exchanges import ONCE_PER_RANK
from fabricsim.compute.batch import Draws, Step, StepBlocks
from fabricsim.compute.kernel_times import Interpolated
from fabricsim.compute.shard import ShardedAttention
from fabricsim.compute.slicing import LAST, Slicing
from fabricsim.compute.stage_form import Piece, Places
from fabricsim.loops import kernels as loop
from fabricsim.loops.knots import interpolate_growing
from fabricsim.network.interface import Usage
from fabricsim.packet.native.loops import compiled
from fabricsim.program.form import FilledForm, Traffic
from fabricsim.topology.plane import Floats, Ints

if TYPE_CHECKING:
    from fabricsim.compute.step_program import StepBuilder


class StageBuilder:
    """For steps that differ from `step` only in their contexts. `scale` is a factor on every kernel."""

    def __init__(self, builder: "StepBuilder", step: Step, stage: int, eager: bool, scale: float) -> None:
        self._builder, self._times, self._step, self._stage, self._scale = builder, builder.times, step, stage, scale
        self._slicing = slicing = Slicing(builder, step, stage, eager)
        self._slices, cuts = [slicing.whole, *slicing.parts], tuple([part.cut for part in slicing.parts])
        usage, self._traffic, gpu_shares = Usage(False, slicing.silence_ps), list[Traffic](), list[float]()
        for piece in builder.pieces(stage, cuts):
            if piece.communicates:
                part = self._slices[piece.part]
                self._traffic.append(slicing.traffic(piece.phase, part, LAST if piece.is_last else usage))
            is_hidden = piece.communicates and (piece.part or piece.splits_shared)
            gpu_shares.append(builder.gpu_share(self._traffic[-1]) if is_hidden else 0.0)
        if stage + 1 < len(builder.stages):
            sizes_bytes = tuple((slicing.whole.tokens * builder.shard.handover_bytes(1, stage)).tolist())
            self._traffic.append(Traffic(*builder.among_tp(stage, "send_recv", sizes_bytes), LAST))
        self._form = form = builder.forms(stage, cuts, eager, tuple(gpu_shares))
        self._exchanges = [
            (piece, places.traffic)
            for piece, places in zip(form.pieces, form.places, strict=True)
            if piece.communicates and self._traffic[places.traffic].tokens is not None
        ]

        # A rank with prompts runs the framework's prefill kernels, and so do the experts that all ranks share.
        self._prefill_factor = scale * (builder.engine.prefill_factor if step.chunks else 1)
        self._new = -(-step.decode_tokens // np.maximum(1, step.sequences))
        self._attentions = [self._attention(kind) for kind in form.attentions]
        self._set_steady_times(eager)

    def _attention(self, kind: ShardedAttention) -> tuple[list[tuple[Interpolated, Ints]], Floats]:
        """The tables of its decoding, and each rank's time for its prompts."""
        prompts_ps = np.zeros(len(self._new))
        for rank, chunks in self._step.chunks.items():
            prompts_ps[rank] = self._times.prefill_attention_ps(tuple(chunks), kind) * self._prefill_factor
        return self._times.decode_tables(kind, self._new, self._slicing.prompts), prompts_ps

    def _attention_kernels(self) -> Ints:
        """[kinds of attention, data-parallel ranks]"""
        costs, sequences, prompts = self._times.costs, self._step.sequences, self._slicing.prompts
        each = np.array([costs.attention_kernels(kind) for kind in self._form.attentions], np.int64)
        counts: Ints = each[:, None] * (np.sign(sequences) + np.sign(prompts))
        for rank in np.flatnonzero(prompts == 0).tolist() if costs.fuses(1) else ():
            sizes = sequences.item(rank), self._new.item(rank)
            counts[:, rank] = [self._times.decode_kernels(kind, *sizes) for kind in self._form.attentions]
        return counts

    def _set_steady_times(self, eager: bool) -> None:
        builder, form, slicing, engine = self._builder, self._form, self._slicing, self._builder.engine
        shard, ranks, fullest = builder.shard, len(self._new), slicing.fullest
        experts = np.zeros((len(form.pieces), 2), np.int64)
        for number, piece, _ in form.routing:
            if not len(self._times.fused_experts_ps(self._slices[piece.part].tokens.item(fullest))):
                experts[number, loop.EXPERT_KERNELS] = builder.expert_kernels
            small = slicing.whole.tokens.item(fullest) <= engine.side_stream_tokens
            if small and not eager and shard.dp == 1 and shard.shared_width:
                # On a side stream. Both wait on latency at such sizes, so the shorter is hidden.
                experts[number, loop.HIDDEN_PS] = slicing.even_experts_ps(piece.layer)
        times_ps = np.empty((form.times, 1, 1, builder.pool.stage_gpus if ranks > 1 else 1), np.int64)
        self._own_ps, factors = np.zeros(ranks), np.where(slicing.prompts, self._prefill_factor, self._scale)
        inputs = form.table, [part.phases for part in self._slices], experts, self._attention_kernels(), factors
        host_ps = engine.kernel_gap_ps, engine.launch_time_ps
        self._kernels = compiled(loop.steady_times)(*inputs, *host_ps, fullest, times_ps, self._own_ps)
        self._times_ps = list(times_ps)
        longest_ps = times_ps.max(axis=3).ravel().tolist() if form.launching else []
        self._launches_ps = sum(repeat * longest_ps[place] for repeat, place in form.launching)

    def build(self, context: Ints, draws: Draws) -> StepBlocks:
        """`context` is each rank's in the first draw."""
        builder, form = self._builder, self._form
        filled = FilledForm(form.form, self._times_ps.copy(), self._traffic.copy())
        parts_ps = np.zeros((loop.STRAGGLERS + 1, draws.steps))
        built = StepBlocks(filled, self._kernels, parts_ps, [], self._launches_ps, self._slicing.vetoed)
        self._add_attention(built, context, draws.steps)
        for _, piece, places in form.routing:
            self._add_experts(built, piece, places, draws)
        for piece, place in self._exchanges:
            rows = self._load(piece, draws)[0]
            filled.traffic[place] = self._traffic[place]._replace(rows=rows[:, :, None])
        if builder.straggles:
            self._add_stragglers(built, draws)
        return built

    def _add_attention(self, built: StepBlocks, context: Ints, steps: int) -> None:
        shape, times_ps, decodes_ps = (steps, len(context)), built.filled.times_ps, []
        for tables, _ in self._attentions:
            decodes_ps.append(np.zeros(shape))
            for table, ranks in tables:
                table.look_up(interpolate_growing, ranks, self._step.sequences, context, decodes_ps[-1])
        own_ps = np.zeros(shape)
        for kind, piece, places in self._form.attending:
            steady_ps = times_ps[places.time]
            times_ps[places.time] = total_ps = np.empty((steps, 1, steady_ps.shape[2]), np.int64)
            attention = decodes_ps[kind], self._scale, self._attentions[kind][1], piece.cut.attention_share
            compiled(loop.add_attention)(steady_ps, *attention, piece.layer.repeat, total_ps, own_ps)
        compiled(loop.slowest_rank)(self._own_ps, own_ps, built.parts_ps)

    def _load(self, piece: Piece, draws: Draws) -> tuple[Ints, Ints]:
        """The rows and the experts read, as [draws, its layers, expert ranks]."""
        assert self._builder.draw
        rows, read = load = self._builder.draw(draws.first, draws.steps, *self._slices[piece.part].routed)
        if piece.layer.repeat == rows.shape[1]:
            return load
        return np.ascontiguousarray(rows[:, piece.layers]), np.ascontiguousarray(read[:, piece.layers])

    def _permutes(self, places: Places) -> bool:
        """Whether the GPU must copy tokens to its experts' rows, and sum those again. One kernel for all does not."""
        if places.traffic == loop.NONE or self._builder.workload.overlap == "tile":
            return False
        traffic = self._traffic[places.traffic]
        return traffic.tokens is not None and self._builder.choose(traffic.operations[0]).algorithm in ONCE_PER_RANK

    def _add_experts(self, built: StepBlocks, piece: Piece, places: Places, draws: Draws) -> None:
        weights = piece.layer.kind and piece.layer.kind.experts
        assert weights
        (rows, read), own_ps = self._load(piece, draws), built.filled.times_ps[places.time]
        tokens = self._slices[piece.part].tokens.item(self._slicing.fullest)
        routed_ps = self._times.routed_ps(weights, tokens, read, rows, self._permutes(places))
        factor = self._builder.expert_factors[weights] * self._prefill_factor * piece.cut.experts_share
        steps, layers, ranks = rows.shape
        columns = self._builder.pool.stage_gpus if ranks > 1 else own_ps.shape[2]
        built.filled.times_ps[places.time] = times_ps = np.empty((steps, layers, columns), np.int64)
        ratios = np.empty((steps, layers))
        compiled(loop.add_experts)(own_ps, routed_ps, factor, rows, times_ps, built.parts_ps, ratios)
        if piece.cut.launches and self._slices[piece.part].routed[0]:
            built.imbalance.append(ratios)

    def _add_stragglers(self, built: StepBlocks, draws: Draws) -> None:
        builder, times_ps = self._builder, built.filled.times_ps
        slowdowns, jitter = builder.slowdowns[self._stage], builder.workload.stragglers.jitter
        steps = range(draws.first, draws.first + draws.steps) if jitter else ()
        randoms = [np.random.default_rng([*builder.seed, number, self._stage]) for number in steps]
        for piece, places in zip(self._form.pieces, self._form.places, strict=True):
            for place in (each for each in (places.shared, places.time) if each != loop.NONE):
                time_ps, repeat = times_ps[place] * slowdowns, piece.layer.repeat
                if randoms:
                    noise = np.array([random.standard_normal((repeat, len(slowdowns))) for random in randoms])
                    time_ps = time_ps * np.maximum(0, 1 + jitter * noise)
                more_ps = time_ps.max(axis=2) - times_ps[place].max(axis=2)
                built.parts_ps[loop.STRAGGLERS] += repeat * more_ps.mean(axis=1)
                times_ps[place] = time_ps.astype(np.int64)
