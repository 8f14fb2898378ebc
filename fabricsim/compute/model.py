"""A transformer's shape, from a preset, a YAML file of the same form, or a Hugging Face config.json."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.compute.hugging_face import read_config
from fabricsim.files.paths import is_file
from fabricsim.spec import presets
from fabricsim.spec.base import KeyProblem, Spec, validate
from fabricsim.spec.errors import InputError
from fabricsim.spec.experts import check_routing
from fabricsim.spec.resolve import resolve
from fabricsim.spec.units import Count, Index, ceil_div

_MAX_WIDTH = 2**24


class Experts(Spec):
    count: Count = Field(le=2**16)
    top_k: Count = Field(le=64)
    width: Count = Field(le=_MAX_WIDTH)
    # The width of all shared experts together.
    shared_width: Index = Field(default=0, le=_MAX_WIDTH)
    # Layers with a plain MLP, taken to be the first ones.
    dense_layers: Index = 0
    # The experts form `groups`, and a token picks from at most `top_groups` of them.
    groups: Count = 1
    top_groups: Count = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_routing(self.count, self.top_k, self.groups, self.top_groups)
        return self


class Latent(Spec):
    """Multi-head latent attention. The model's `head_size` is the part of a key that has no position."""

    # 0: queries are not compressed.
    query_rank: Index = Field(default=0, le=_MAX_WIDTH)
    kv_rank: Count = Field(le=_MAX_WIDTH)
    rope_size: Count = Field(le=4096)
    value_size: Count = Field(le=4096)


class Model(Spec):
    name: str = "custom"
    layers: Count = Field(le=4096)
    hidden: Count = Field(le=_MAX_WIDTH)
    heads: Count = Field(le=4096)
    kv_heads: Count
    head_size: Count = Field(le=4096)
    # The width of the gated MLP in layers without experts.
    width: Index = Field(default=0, le=_MAX_WIDTH)
    vocabulary: Count = Field(le=_MAX_WIDTH)
    positions: Count | None = None
    tied_embeddings: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    # `window_layers` layers, spread evenly, see only the last `window` tokens.
    window: Count | None = None
    window_layers: Index = 0
    # Which matrices take a precision below BF16. Embeddings and routers never do.
    quantized: Literal["all", "experts"] = "all"
    # Whether FP8 matrices have a scale for each 128 x 128 weights, and not one each.
    block_scales: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise KeyProblem("kv_heads", f"must divide the {self.heads} query heads")
        if self.dense_layers > self.layers:
            raise KeyProblem("experts.dense_layers", f"is more than the {self.layers} layers; lower it")
        if self.dense_layers and not self.width:
            raise KeyProblem("width", "missing; layers without experts need the width of their MLP")
        if self.window_layers > self.layers or bool(self.window) != bool(self.window_layers):
            raise KeyProblem("window_layers", f"goes with `window`, and is at most the {self.layers} layers")
        return self

    @property
    def dense_layers(self) -> int:
        return self.experts.dense_layers if self.experts else self.layers

    def attention_parameters(self, heads: int, kv_heads: int) -> int:
        """One layer's attention parameters, on a GPU that holds this many heads."""
        if (latent := self.latent) is None:
            return 2 * self.hidden * self.head_size * (heads + kv_heads)
        queries = (latent.query_rank or self.hidden) * heads * (self.head_size + latent.rope_size)
        down = self.hidden * (latent.query_rank + latent.kv_rank + latent.rope_size)
        up = latent.kv_rank * heads * (self.head_size + latent.value_size)
        return queries + down + up + heads * latent.value_size * self.hidden

    def _count(self, experts: int) -> int:
        total = (2 - self.tied_embeddings) * self.vocabulary * self.hidden
        total += self.layers * self.attention_parameters(self.heads, self.kv_heads)
        total += self.dense_layers * 3 * self.hidden * self.width
        if moe := self.experts:
            columns = 3 * (experts * moe.width + moe.shared_width) + moe.count
            total += (self.layers - self.dense_layers) * self.hidden * columns
        return total

    @property
    def parameters(self) -> int:
        """The parameter count, without norms and biases."""
        return self._count(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        return self._count(self.experts.top_k if self.experts else 0)

    def with_layers(self, layers: int) -> Self:
        """The same model at another depth, with its kinds of layer in proportion and the last kind always kept."""
        changes: dict[str, object] = {"layers": layers, "window_layers": self.window_layers * layers // self.layers}
        if not changes["window_layers"]:
            changes["window"] = None
        if self.experts:
            dense = min(ceil_div(self.dense_layers * layers, self.layers), layers - 1)
            changes["experts"] = self.experts.model_copy(update={"dense_layers": dense})
        return self.model_copy(update=changes)

    def draft(self) -> Self:
        """A multi-token-prediction module: one layer and the head."""
        return self.with_layers(1)


def load_model(source: str | Path, beside: Path | None = None) -> Model:
    """`source` is a preset's name, a file, or a folder that holds a config.json."""
    config = (beside or Path()) / Path(source).expanduser() / "config.json"
    try:
        path = config if is_file(config) else presets.find("model", source, beside)
    except LookupError as error:
        raise InputError(str(error)) from None
    return validate(Model, read_config(path) if path.suffix.lower() == ".json" else resolve("model", path))
