"""What a step costs on one replica: kernel time for each pipeline stage, and the collectives between.

Data-parallel ranks meet at every layer, so a step lasts as long as the slowest rank's. Stragglers and skewed experts
cost their expected delay, since a step averages over many layers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fabricsim.collectives.experts import token_bytes
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.compute.costs import StepCosts
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, Counts, Exchange
from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.placement import Stages
from fabricsim.spec.serving import Pool, Serving
from fabricsim.spec.topology import Accelerator

Work = tuple[tuple[Operation, int], ...]
# For each prompt, the tokens already cached and those to add.
Chunks = Sequence[tuple[int, int]]


class Step(NamedTuple):
    """An entry for each data-parallel rank."""

    sequences: Ints
    # More than `sequences` when drafts are verified.
    decode_tokens: Ints
    # Summed over the sequences.
    context: Ints
    chunks: Mapping[int, Chunks]


class Cost(NamedTuple):
    # Kernels of the slowest GPU, an entry for each step.
    slowest_ps: Ints
    # The mean GPU's share of that.
    busy: float
    kernels: int
    work: Work
    # The traffic of all tensor-parallel groups, in multiples of that of the one in `work`.
    groups: float = 1.0
    micro_batches: int = 1
    # Of the slowest GPU: its routed experts' part of a step, and the prompt tokens in it.
    experts_ps: int = 0
    prefill_tokens: int = 0


class _ByTokens(NamedTuple):
    time_ps: int
    kernels: int
    exchanges: tuple[tuple[Exchange, int], ...]


def _round(count: int, bits: int) -> int:
    spare = count.bit_length() - bits
    return count if spare <= 0 else (count + (1 << spare - 1)) >> spare << spare


class Kernels:
    """One sharded model's times, shared by the replicas of a pool."""

    def __init__(self, shard: Shard, accelerator: Accelerator, workload: Serving) -> None:
        self.costs, self.shard = StepCosts(shard, accelerator, workload.kernels, workload.calibration), shard
        self.expert_factor = 1.0 if accelerator.flops(shard.weights) else workload.engine.unpack_factor
        self.by_tokens = lru_cache(2**15)(self._by_tokens)
        self._knot_ps = lru_cache(2**16)(self._attention_ps)

    def _by_tokens(self, counts: Counts, stage: int) -> _ByTokens:
        time_ps, kernels, exchanges = 0, 0, Counter[Exchange]()
        for layer in self.costs.without_attention(counts, stage):
            kernels += layer.repeat * layer.kernels
            for phase in layer.phases:
                time_ps += layer.repeat * phase.time_ps
                if phase.exchange:
                    exchanges[phase.exchange] += layer.repeat
        return _ByTokens(time_ps, kernels, tuple(exchanges.items()))

    def _attention_ps(self, stage: int, sequences: int, new: int, context: int, chunks: Chunks = ()) -> int:
        batch, kinds = Batch(sequences, sequences * context, new, tuple(chunks)), self.shard.stages[stage]
        return sum(layers * self.costs.attention_ps(batch, kind.window) for kind, layers in kinds.items())

    def prefill_attention_ps(self, stage: int, chunks: Chunks) -> int:
        return self._knot_ps(stage, 0, 1, 0, tuple(chunks)) if chunks else 0

    def decode_attention_ps(self, stage: int, sequences: int, new: int, context: float, steps: int) -> Ints:
        """As the mean context grows by one a step. Linear between fixed knots, so jumps change nothing."""
        if not sequences:
            return np.zeros(steps, np.int64)
        spare = max(0, int(context).bit_length() - 5)
        knots = [int(context) >> spare << spare]
        while knots[-1] < context + steps - 1:
            knots.append(knots[-1] + (1 << max(0, knots[-1].bit_length() - 5)))
        times_ps = [self._knot_ps(stage, sequences, new, knot) for knot in knots]
        return np.asarray(np.interp(np.arange(steps) + context, knots, times_ps), np.int64)


class Stepper:
    """One model on one replica's GPUs."""

    def __init__(self, kernels: Kernels, workload: Serving, pool: Pool, stages: Stages) -> None:
        self.kernels, self.shard, self.workload, self.pool, self.stages = kernels, kernels.shard, workload, pool, stages
        self.layers = [sum(kinds.values()) for kinds in self.shard.stages]
        stragglers, gpus = workload.stragglers, pool.stage_gpus
        # Blom's estimate of the largest of n normal draws.
        self._jitter = 1 + stragglers.jitter * NormalDist().inv_cdf((gpus - 0.375) / (gpus + 0.25))
        slow = np.isin(stages, stragglers.gpus).reshape(len(stages), pool.dp, pool.tp).any(axis=2)
        self._slowdown = np.where(slow, stragglers.slowdown, 1.0)
        self._worst_slowdown = self._slowdown.max(axis=1).tolist()
        self._work = lru_cache(2**12)(self._operations)

    def _operations(self, stage: int, counts: Counts, mean_tokens: int, parts: int) -> Work:
        """The first tensor-parallel group stands for the slowest."""
        shard, gpus, algorithm = self.shard, self.stages[stage], self.workload.algorithm
        work = []
        for exchange, count in self.kernels.by_tokens(counts, stage).exchanges:
            size_bytes, routing = exchange.size_bytes, None
            if exchange.op in ("dispatch", "combine") and (moe := shard.model.experts):
                size_bytes = token_bytes(shard.model.hidden, shard.traffic if exchange.op == "dispatch" else "bf16")
                mean = min(exchange.tokens, -(-mean_tokens // shard.tp))
                peak = exchange.tokens if exchange.tokens > mean else 0
                routing = ExpertRouting(
                    mean,
                    moe.top_k,
                    moe.count,
                    self.workload.skew,
                    peak_tokens=peak,
                    groups=moe.groups,
                    top_groups=moe.top_groups,
                )
            group = gpus[: shard.tp] if exchange.group == "tp" else gpus
            work.append((Operation(exchange.op, group, size_bytes, algorithm, routing=routing), count * parts))
        if stage + 1 < len(self.stages):
            size_bytes = shard.handover_bytes(counts.tokens)
            work.append((Operation("send_recv", gpus + self.stages[stage + 1], size_bytes), parts))
        return tuple(work)

    def _counts(self, decode_tokens: int, chunk_tokens: int, chunks: int, parts: int) -> Counts:
        """Among many ranks the counts hardly ever repeat, so there they are rounded to about 2%."""
        sizes = [-(-size // parts) for size in (decode_tokens + chunk_tokens, decode_tokens, decode_tokens + chunks)]
        if self.pool.dp > 1:
            sizes = [_round(sizes[0], 6), _round(sizes[1], 4), _round(sizes[2], 4)]
        return Counts(sizes[0], sizes[1], sizes[2], 0, 1.0)

    def _rank_ps(self, step: Step, lane: int, stage: int, parts: int, steps: int) -> tuple[Ints, Counts]:
        """All but the routed experts."""
        kernels, chunks = self.kernels, step.chunks.get(lane, ())
        sequences, decode_tokens = int(step.sequences[lane]), int(step.decode_tokens[lane])
        counts = self._counts(decode_tokens, sum(new for _, new in chunks), len(chunks), parts)
        fixed_ps = parts * kernels.by_tokens(counts, stage).time_ps + kernels.prefill_attention_ps(stage, chunks)
        new, context = -(-decode_tokens // max(1, sequences)), int(step.context[lane]) / max(1, sequences)
        return kernels.decode_attention_ps(stage, sequences, new, context, steps) + fixed_ps, counts

    def _mean_rank_ps(self, step: Step, tokens: int, stage: int, parts: int) -> float:
        """Busy ranks are taken to be alike, and each prompt to be like the first."""
        kernels, dp = self.kernels, self.pool.dp
        ranks = max(1, int(np.count_nonzero(step.sequences)), len(step.chunks))
        sequences, decode_tokens = int(step.sequences.sum()), int(step.decode_tokens.sum())
        counts = self._counts(-(-decode_tokens // ranks), (tokens - decode_tokens) // ranks, bool(step.chunks), parts)
        time_ps = ranks * parts * kernels.by_tokens(counts, stage).time_ps
        if sequences:
            each, context = -(-sequences // ranks), _round(int(step.context.sum()) // sequences, 5)
            attention_ps = kernels.decode_attention_ps(stage, each, -(-decode_tokens // sequences), context, 1)
            time_ps += int(attention_ps[0]) * sequences // each
        if chunks := next(iter(step.chunks.values()), None):
            share = (tokens - decode_tokens) / sum(new for _, new in chunks)
            time_ps += int(share * kernels.prefill_attention_ps(stage, chunks))
        return time_ps / dp

    def _experts(self, tokens: int, stage: int, parts: int) -> list[_ByTokens]:
        """On the busiest GPU and on the mean one."""
        if self.shard.model.experts is None:
            return [_ByTokens(0, 0, ())] * 2
        tokens = -(-tokens // parts)
        tokens = _round(tokens, 6) if self.pool.dp > 1 else tokens
        ratios = self.shard.imbalance(tokens, self.workload.skew), 1.0
        return [self.kernels.by_tokens(Counts(0, 0, 0, tokens, ratio), stage) for ratio in ratios]

    def cost(self, step: Step, stage: int = 0, steps: int = 1) -> Cost:
        """Of `steps` steps in a row, in each of which every sequence grows by a token."""
        dp, slowdown = self.pool.dp, self._slowdown[stage]
        tokens = step.decode_tokens.copy() if step.chunks else step.decode_tokens
        for lane, chunks in step.chunks.items():
            tokens[lane] += sum(new for _, new in chunks)
        lanes, total = [0], int(tokens[0])
        if dp > 1:
            lanes = sorted({int((tokens * slowdown).argmax()), int((step.context * slowdown).argmax())})
            total = int(tokens.sum())
        parts = min(self.pool.micro_batches, max(int(tokens[lane]) for lane in lanes))
        ranks = [self._rank_ps(step, lane, stage, parts, steps) for lane in lanes]
        rank_ps, counts = ranks[0][0], max(counts for _, counts in ranks)
        mean_ps = self._mean_rank_ps(step, total, stage, parts) if dp > 1 else int(rank_ps[0])
        experts, mean_experts = self._experts(total, stage, parts)
        scale = parts * self.kernels.expert_factor
        experts_ps, mean_experts_ps = int(scale * experts.time_ps), scale * mean_experts.time_ps
        if dp > 1 or self._jitter * self._worst_slowdown[stage] > 1:
            rank_ps = np.max([each * slowdown[lane] for lane, (each, _) in zip(lanes, ranks, strict=True)], axis=0)
            slowest_ps = ((rank_ps + experts_ps * self._worst_slowdown[stage]) * self._jitter).astype(np.int64)
        else:
            slowest_ps = rank_ps + experts_ps
        work = self._work(stage, counts, _round(-(-total // dp // parts), 6), parts)
        busy = min(1.0, (mean_ps + mean_experts_ps) / int(slowest_ps[0]))
        kernels = parts * (self.kernels.by_tokens(counts, stage).kernels + experts.kernels + self.layers[stage])
        groups, prefill_tokens = max(1.0, total / parts / counts.tokens) if dp > 1 else 1.0, 0
        if step.chunks:
            fullest = max(lanes, key=lambda lane: int(tokens[lane]))
            prefill_tokens = int(tokens[fullest] - step.decode_tokens[fullest])
            factor = 1 + (self.workload.engine.prefill_factor - 1) * prefill_tokens / int(tokens[fullest])
            slowest_ps, experts_ps = (slowest_ps * factor).astype(np.int64), int(experts_ps * factor)
        return Cost(slowest_ps, busy, kernels, work, groups, parts, experts_ps, prefill_tokens)
