"""What one GPU holds of a model. As in vLLM, experts are spread over the same GPUs as attention."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil, gcd
from statistics import fmean
from typing import NamedTuple

from fabricsim.compute.attention.base import Attention, Kept, Share, shared_heads
from fabricsim.compute.layers import Layer, Matrices
from fabricsim.compute.model import Model
from fabricsim.compute.ops import ELEMENT_BYTES, FP4_BYTES, Precision
from fabricsim.spec.base import KeyProblem


@dataclass(frozen=True, eq=False)
class ShardedAttention:
    """A shard makes each once, so that the tables which every step looks up can go by identity."""

    kind: Attention
    share: Share


class LayerKind(NamedTuple):
    """A layer on one GPU."""

    attention: ShardedAttention | None
    # Of its dense MLP, or 0.
    width: int
    # Of the dense MLP or the shared expert.
    weights: Precision
    # Of the routed experts, if it has any.
    experts: Precision | None

    @property
    def name(self) -> str:
        words = self.attention and self.attention.kind.label, "moe" if self.experts else self.width and "dense"
        return f"{' '.join(word for word in words if word) or 'attention'} layer"


def _split(size: int, ways: int) -> int:
    """Padded to the 16 elements that matrix kernels need."""
    return ceil(size / ways / 16) * 16


@dataclass(frozen=True)
class Shard:
    model: Model
    tp: int = 1
    pp: int = 1
    ep: int = 1
    weights: Precision = "bf16"
    cache: Precision = "bf16"
    # Of tokens sent to experts. Partial sums, in all-reduce and combine, stay BF16.
    traffic: Precision = "bf16"
    redundant_experts: int = 0
    # A multi-token-prediction module. It projects a token's embedding and the served model's last hidden state to one
    # vector, and borrows that model's embeddings and head.
    predicts_ahead: bool = False

    def __post_init__(self) -> None:
        model = self.model
        if (heads := gcd(*model.head_counts)) % self.tp:
            fits = ", ".join(str(tp) for tp in range(1, heads + 1) if heads % tp == 0)
            counts = " and ".join(map(str, model.head_counts))
            raise KeyProblem("tp", f"{self.tp} does not divide the {counts} heads of {model.name}; use {fits}")
        if self.pp > model.layers:
            raise KeyProblem("pp", f"{self.pp} stages are more than the {model.layers} layers; lower it")
        if self.ep > 1 and model.experts is None:
            raise KeyProblem("ep", f"{model.name} has no experts; set this to 1")
        if self.stage_gpus % min(self.tp, self.ep):
            raise KeyProblem("ep", f"{self.ep} neither divides tp ({self.tp}) nor is a multiple of it; change either")

    @cached_property
    def stage_gpus(self) -> int:
        return max(self.tp, self.ep)

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    @cached_property
    def dp(self) -> int:
        """Groups of `tp` GPUs that each attend over requests of their own."""
        return self.stage_gpus // self.tp

    @cached_property
    def heads(self) -> int:
        return self.model.heads // self.tp

    @cached_property
    def kv_heads(self) -> int:
        """Replicated when there are fewer than `tp`."""
        return shared_heads(self.model.kv_heads, self.model.heads, self.tp)

    @cached_property
    def vocabulary(self) -> int:
        return _split(self.model.vocabulary, self.tp)

    @cached_property
    def width(self) -> int:
        return _split(self.model.width, self.tp)

    @cached_property
    def experts(self) -> int:
        """The slots of the fullest GPU."""
        return ceil((self.model.experts.count + self.redundant_experts) / self.ep) if self.model.experts else 0

    @property
    def expert_parameters(self) -> int:
        """One GPU's part of one expert in one layer."""
        return self.model.mlp_matrices * self.expert_width * self.model.expert_hidden

    @cached_property
    def expert_bytes(self) -> int:
        """The same, as a mean over the layers."""
        sizes = [self._size(kind.experts) for kinds in self.stages for kind in kinds.elements() if kind.experts]
        return round(self.expert_parameters * fmean(sizes or [0]))

    @cached_property
    def expert_width(self) -> int:
        return _split(self.model.experts.width, self.stage_gpus // self.ep) if self.model.experts else 0

    @cached_property
    def shared_width(self) -> int:
        """With data-parallel attention each GPU runs the whole shared expert on its share of the tokens."""
        return _split(self.model.experts.shared_width, self.tp if self.dp == 1 else 1) if self.model.experts else 0

    def _size(self, precision: Precision) -> float:
        return FP4_BYTES[self.model.fp4_format] if precision == "fp4" else ELEMENT_BYTES[precision]

    def _kind(self, layer: Layer, sharded: Callable[[Attention, Share], ShardedAttention]) -> LayerKind:
        def weights(matrices: Matrices) -> Precision:
            return max(self.weights, dict(layer.narrowest).get(matrices, "fp4"), key=self._size)

        share = Share(self.model.hidden, self.tp, weights("attention_in"), weights("attention_out"), self.cache)
        attention = sharded(layer.attention, share) if layer.attention else None
        if layer.experts:
            return LayerKind(attention, 0, weights("shared_expert"), weights("experts"))
        return LayerKind(attention, _split(layer.width, self.tp), weights("mlp"), None)

    @cached_property
    def stages(self) -> tuple[Counter[LayerKind], ...]:
        """How many layers of each kind each pipeline stage has.

        Attention alone and then an MLP alone count as one layer, so that they overlap as they do in any other.
        """
        stages: list[list[LayerKind]] = [[] for _ in range(self.pp)]
        sharded = cache(ShardedAttention)
        for number, layer in enumerate(self.model.stack):
            kinds, kind = stages[number * self.pp // self.model.layers], self._kind(layer, sharded)
            if not kind.attention and kinds and not (kinds[-1].width or kinds[-1].experts):
                kind = kind._replace(attention=kinds.pop().attention)
            if kind.attention or kind.width or kind.experts:
                kinds.append(kind)
        return tuple(map(Counter, stages))

    def _layer_bytes(self, kind: LayerKind) -> float:
        model = self.model
        total = model.mlp_matrices * kind.width * model.hidden * self._size(kind.weights)
        if kind.attention:
            share = kind.attention.share
            before, after = kind.attention.kind.parameters(share)
            total += before * self._size(share.weights) + after * self._size(share.out_weights)
        if kind.experts and (moe := model.experts):
            columns = model.mlp_matrices * self.shared_width + 2 * (moe.hidden or 0)
            total += model.hidden * (columns * self._size(kind.weights) + 2 * moe.count)
            total += self.experts * self.expert_parameters * self._size(kind.experts)
        return total

    def weight_bytes(self, stage: int = 0) -> int:
        embeddings = min((stage == 0) + (stage == self.pp - 1), 2 - self.model.tied_embeddings)
        layers_bytes = sum(layers * self._layer_bytes(kind) for kind, layers in self.stages[stage].items())
        rows = 2 * self.model.hidden if self.predicts_ahead else embeddings * self.vocabulary
        return round(2 * rows * self.model.hidden + layers_bytes)

    @cached_property
    def kept(self) -> tuple[list[tuple[Kept, int]], ...]:
        """For each stage: what a request keeps in a layer, and in how many."""
        return tuple(
            [(each.kind.kept(each.share), layers) for kind, layers in kinds.items() if (each := kind.attention)]
            for kinds in self.stages
        )

    def cache_bytes(self, tokens: int, stage: int = 0, held: int = 0) -> int:
        """Of one request, without its state and the cache of its first `held` tokens."""
        return ceil(sum(layers * kept.cache_bytes(tokens, held) for kept, layers in self.kept[stage]))

    def token_bytes(self, stage: int = 0) -> float:
        """What each token adds to a context that is longer than every window."""
        return sum(layers * kept.token_bytes for kept, layers in self.kept[stage])

    def state_bytes(self, stage: int = 0) -> int:
        """Of one request, whatever its length."""
        return sum(layers * kept.state_bytes for kept, layers in self.kept[stage])

    def handover_bytes(self, tokens: int, stage: int = 0) -> int:
        """What each GPU sends to its peer in the next pipeline stage: every residual that later layers read."""
        model = self.model
        layers = ceil((stage + 1) * model.layers / self.pp)
        blocks = ceil(layers / model.residual_block) if model.residual_block else 0
        return 2 * tokens * model.hidden * (model.residual_streams + blocks)
