"""What one GPU holds of a model. As in vLLM, experts are spread over the same GPUs as attention."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from fabricsim.compute.model import Model
from fabricsim.compute.ops import ELEMENT_BYTES, Precision
from fabricsim.spec.base import KeyProblem


class LayerKind(NamedTuple):
    experts: bool
    window: int | None

    @property
    def name(self) -> str:
        return f"{'windowed ' if self.window else ''}{'moe' if self.experts else 'dense'} layer"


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

    def __post_init__(self) -> None:
        model = self.model
        if model.heads % self.tp:
            fits = ", ".join(str(tp) for tp in range(1, model.heads + 1) if model.heads % tp == 0)
            raise KeyProblem("tp", f"{self.tp} does not divide the {model.heads} heads of {model.name}; use {fits}")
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
        return next(n for n in range(ceil(self.model.kv_heads / self.tp), self.heads + 1) if self.heads % n == 0)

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
    def expert_bytes(self) -> int:
        """One GPU's part of one expert in one layer."""
        return round(3 * self.expert_width * self.model.hidden * ELEMENT_BYTES[self.weights])

    @cached_property
    def expert_width(self) -> int:
        return _split(self.model.experts.width, self.stage_gpus // self.ep) if self.model.experts else 0

    @cached_property
    def shared_width(self) -> int:
        """With data-parallel attention each GPU runs the whole shared expert on its share of the tokens."""
        return _split(self.model.experts.shared_width, self.tp if self.dp == 1 else 1) if self.model.experts else 0

    @cached_property
    def dense_weights(self) -> Precision:
        """The precision of the matrices outside routed experts."""
        return self.weights if self.model.quantized == "all" else "bf16"

    @cached_property
    def stages(self) -> tuple[dict[LayerKind, int], ...]:
        """How many layers of each kind each pipeline stage has."""
        model = self.model
        stages: tuple[Counter[LayerKind], ...] = tuple(Counter() for _ in range(self.pp))
        for layer in range(model.layers):
            windowed = layer * model.window_layers % model.layers < model.window_layers
            kind = LayerKind(layer >= model.dense_layers, model.window if windowed else None)
            stages[layer * self.pp // model.layers][kind] += 1
        return stages

    def weight_bytes(self, stage: int = 0) -> int:
        model, dense_size = self.model, ELEMENT_BYTES[self.dense_weights]
        embeddings = (stage == 0) + (stage == self.pp - 1)
        total = 2.0 * min(embeddings, 2 - model.tied_embeddings) * self.vocabulary * model.hidden
        for kind, layers in self.stages[stage].items():
            column_bytes = 3 * self.width * dense_size
            if kind.experts and model.experts:
                column_bytes = 3 * self.experts * self.expert_width * ELEMENT_BYTES[self.weights]
                column_bytes += 3 * self.shared_width * dense_size + 2 * model.experts.count
            attention_bytes = model.attention_parameters(self.heads, self.kv_heads) * dense_size
            total += layers * (attention_bytes + column_bytes * model.hidden)
        return round(total)

    @cached_property
    def _entry_bytes(self) -> int:
        """One token in one layer's cache. A latent is shared by all heads, so `tp` does not shrink it."""
        latent = self.model.latent
        elements = latent.kv_rank + latent.rope_size if latent else 2 * self.kv_heads * self.model.head_size
        return ceil(elements * ELEMENT_BYTES[self.cache])

    def cache_bytes(self, tokens: int, stage: int = 0) -> int:
        """Of one request."""
        kinds = self.stages[stage].items()
        return self._entry_bytes * sum(layers * min(tokens, kind.window or tokens) for kind, layers in kinds)

    def handover_bytes(self, tokens: int) -> int:
        """What each GPU sends to its peer in the next pipeline stage."""
        return 2 * tokens * self.model.hidden
