"""A sharded model's kernel times for many ranks and steps at once. The replicas of a pool share them."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from fabricsim.compute.costs import Phase, StepCosts
from fabricsim.compute.ops import Precision
from fabricsim.compute.shard import LayerKind, Shard, ShardedAttention
from fabricsim.compute.step import Batch, Counts, Exchange
from fabricsim.loops import knots
from fabricsim.neighbours import from_neighbour
from fabricsim.packet.native.loops import compiled
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.serving import Serving
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Floats, Ints

# Whether a megakernel takes in attention hardly depends on the context, so its launches are counted at this one.
_USUAL_CONTEXT = 1024
_MOST_MISSING = 256


class Interpolated:
    """A time that depends on a count and a size: exact in the count, and linear in the size between fixed knots."""

    def __init__(self, time_ps: Callable[[int, int], int]) -> None:
        self._time_ps, self._known_ps = time_ps, np.zeros(knots.KNOTS)
        self._missing = np.empty(_MOST_MISSING, np.int64)

    def look_up(self, loop: Callable[..., int], *arguments: np.ndarray) -> None:
        """By a loop of `loops/knots.py`, which runs again until it has found every knot that it needs."""
        while lacking := compiled(loop)(self._known_ps, self._missing, *arguments):
            places = self._missing[:lacking].tolist()
            if (more := max(places) + 2 - len(self._known_ps)) > 0:
                self._known_ps = np.append(self._known_ps, np.full(max(more, len(self._known_ps)), np.nan))
            for place in (each + after for each in places for after in (0, 1)):
                if math.isnan(self._known_ps[place]):
                    count, knot = divmod(place, knots.KNOTS)
                    self._known_ps[place] = self._time_ps(count, round(knots.size_of(knot)))


class PhaseShape(NamedTuple):
    """What a phase is made of, whatever the batch."""

    name: str
    # Its row in `KernelTimes.phases`.
    row: int
    exchange: Exchange | None
    attention: bool
    experts: bool


class LayerShape(NamedTuple):
    repeat: int
    kind: LayerKind | None
    phases: list[PhaseShape]


class KernelTimes:
    def __init__(self, costs: StepCosts) -> None:
        self.costs, self.shard = costs, costs.shard
        # Those that no op has caused.
        self.first_warnings = costs.warnings
        self.phases, self.layers = lru_cache(2**15)(self._phases), cache(self._layers)
        self.main_layer = cache(lambda stage: max(self.layers(stage), key=lambda each: (bool(each.kind), each.repeat)))
        self.experts_ps = cache(
            lambda weights, permutes: Interpolated(partial(costs.experts_ps, weights, permutes=permutes))
        )
        self.fused_experts_ps = lru_cache(2**10)(lambda tokens: np.array(costs.fused_experts_ps(tokens), float))
        self.prefill_attention_ps = lru_cache(2**14)(
            lambda chunks, attention: costs.attention_ps(Batch(chunks=chunks), attention)
        )
        self._decode_ps = cache(lambda *kind: Interpolated(partial(self._decode_attention_ps, *kind)))
        self.even_experts_ps = lru_cache(2**14)(self._even_experts_ps)
        self.decode_kernels = cache(self._decode_kernels)

    def _cut(self, counts: Counts, stage: int) -> list[list[Phase]]:
        """The kernels after a layer's last collective run with the next layer's first, so they join the first phase."""
        found = []
        for layer in self.costs.without_attention(counts, stage):
            *phases, last = layer.phases
            if layer.kind and phases and not last.exchange:
                first = phases[0]
                phases[0] = first._replace(time_ps=first.time_ps + last.time_ps, kernels=first.kernels + last.kernels)
            else:
                phases.append(last)
            found.append(phases)
        return found

    def _layers(self, stage: int) -> list[LayerShape]:
        found, row, counts = [], 0, Counts(1, 1, 1, 0)
        for layer, phases in zip(self.costs.without_attention(counts, stage), self._cut(counts, stage), strict=True):
            ends = [phase.exchange and phase.exchange.op for phase in phases]
            experts = ends.index("combine") if "combine" in ends else len(phases) - 1
            shapes = []
            for place, phase in enumerate(phases):
                holds = {"attention": bool(layer.kind and layer.kind.attention) and place == 0}
                holds["experts"] = bool(layer.kind and layer.kind.experts) and place == experts
                name = " and ".join(key for key, held in holds.items() if held) or ("mlp" if layer.kind else layer.name)
                shapes.append(PhaseShape(name, row + place, phase.exchange, **holds))
            found.append(LayerShape(layer.repeat, layer.kind, shapes))
            row += len(phases)
        return found

    def _phases(self, stage: int, tokens: int, decode_tokens: int, sampled: int) -> Ints:
        """A row for each phase: its time without attention and routed experts, its kernels, the shared expert's part
        of the time, and its collective's size.
        """
        if not tokens:
            return np.zeros_like(self.phases(stage, 1, 1, 1))
        phases = (phase for layer in self._cut(Counts(tokens, decode_tokens, sampled, 0), stage) for phase in layer)
        rows = [(*phase[:3], phase.exchange.size_bytes if phase.exchange else 0) for phase in phases]
        if not sampled:
            # A rank that runs only padding gathers no logits, so its head is a phase short.
            rows += [(0, 0, 0, 0)] * (len(self.phases(stage, 1, 1, 1)) - len(rows))
        return np.array(rows, np.int64)

    def _even_experts_ps(self, weights: Precision | None, tokens: int) -> int:
        """In one layer, if all ranks' `tokens` were spread evenly."""
        if not weights or not (moe := self.shard.model.experts):
            return 0
        rows = ceil_div(tokens * moe.top_k, self.shard.ep)
        return self.costs.experts_ps(weights, min(rows, self.shard.experts), rows)

    def routed_ps(self, weights: Precision, tokens: int, experts_read: Ints, rows: Ints, permutes: bool) -> Floats:
        """What the routed experts add to a layer of the fullest rank's `tokens`."""
        table: Floats = self.fused_experts_ps(tokens)
        if len(table):
            return table.take(experts_read, mode="clip")
        times_ps = np.empty(rows.shape)
        self.experts_ps(weights, permutes).look_up(
            knots.interpolate, experts_read.ravel(), rows.ravel(), times_ps.ravel()
        )
        return times_ps

    def _decode_attention_ps(
        self, attention: ShardedAttention, new: int, mixed: bool, sequences: int, context: int
    ) -> int:
        batch = Batch(sequences, sequences * context, new)
        if mixed:
            return self.costs.attention_ps(batch, attention)
        return self.costs.decode_attention(batch, attention)[0]

    def decode_tables(self, attention: ShardedAttention, new: Ints, prompts: Ints) -> list[tuple[Interpolated, Ints]]:
        """Of one layer's attention, by sequences and their mean context, each with the ranks that it is for.

        A rank's sequences add `new` tokens each. Only a megakernel minds whether it has `prompts` too.
        """
        kinds = 2 * new + np.sign(prompts) if self.costs.fuses(1) else 2 * new + 1
        return [
            (self._decode_ps(attention, kind // 2, bool(kind % 2)), (kinds == kind).nonzero()[0])
            for kind in set(kinds.tolist()) - {0, 1}
        ]

    def _decode_kernels(self, attention: ShardedAttention, sequences: int, new: int) -> int:
        """That attention adds to a layer of a batch without prompts."""
        batch = Batch(sequences, sequences * _USUAL_CONTEXT, new)
        return self.costs.decode_attention(batch, attention)[1] if sequences else 0


def kernel_times_of(shard: Shard, accelerator: Accelerator, workload: Serving) -> KernelTimes:
    """An earlier run's will do unless its ops have drawn a warning, which this run's might not."""
    key = shard, accelerator, workload.kernels, workload.calibration, workload.engine
    return from_neighbour(
        "kernel times",
        4,
        key,
        lambda: KernelTimes(StepCosts(*key)),
        lambda own: own.costs.warnings == own.first_warnings,
    )
