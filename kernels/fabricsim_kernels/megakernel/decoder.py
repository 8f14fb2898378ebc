"""A whole model on one GPU: its layers and its head in one launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fabricsim.spec.errors import InputError
from fabricsim_kernels import hopper
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel.blocks import Requests, add_head
from fabricsim_kernels.megakernel.layers import LatentLayer, Layer, deepseek_layer, llama_layer, weight_of
from fabricsim_kernels.megakernel.program import CAPACITIES, Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream

_LAYERS: dict[str, Callable[[Any, torch.dtype], Layer | LatentLayer]] = {
    "llama": llama_layer,
    "deepseek_v3": deepseek_layer,
}
_HEAD_INSTRUCTIONS = 2


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: Sequence[Layer | LatentLayer]
    final_gain: Tensor
    head: Matrix
    # RoPE's angles for each position, one for each pair of values.
    frequencies: Tensor
    epsilon: float
    # YaRN may lengthen what it rotates.
    rotation_scale: float = 1.0

    @classmethod
    def from_transformers(cls, model: Any, dtype: torch.dtype = torch.bfloat16) -> Self:
        """From a `LlamaForCausalLM` or a `DeepseekV3ForCausalLM`, on its device.

        `dtype` is that of the layers' matrices. In FP8, Llama's get one scale each, and DeepSeek's block scales.
        """
        config = model.config
        if config.model_type not in _LAYERS or config.hidden_act != "silu":
            served = "Llama and DeepSeek-V3 models with SiLU"
            raise InputError(f"the megakernel runs {served}, which this '{config.model_type}' is not")
        if (rope := model.model.rotary_emb).rope_type not in ("default", "linear", "llama3", "yarn"):
            raise InputError(f"rope_type: '{rope.rope_type}' is not served; use default, linear, llama3 or yarn")
        if dtype not in (torch.bfloat16, FP8):
            raise InputError(f"dtype: {dtype} is not served; use {torch.bfloat16} or {FP8}")
        epsilons = {part.variance_epsilon for part in model.modules() if hasattr(part, "variance_epsilon")}
        if epsilons != {config.rms_norm_eps}:
            raise InputError(f"rms_norm_eps: all norms must have the same, not {sorted(epsilons)}")
        layers = [_LAYERS[config.model_type](layer, dtype) for layer in model.model.layers]
        parts = model.model.embed_tokens, model.model.norm, model.lm_head
        embedding, gain, head = (weight_of(part).bfloat16() for part in parts)
        rotations = rope.inv_freq.float(), config.rms_norm_eps, rope.attention_scaling
        return cls(embedding, layers, gain, Matrix(head), *rotations)

    def _cache_shape(self, pages: int) -> tuple[int, ...]:
        return len(self.layers), *self.layers[0].cache_shape(pages, 2 * len(self.frequencies))

    def empty_cache(self, pages: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """[layers, keys and values, pages, key heads, 64, head size]; or for MLA, [layers, pages, 64, 576]."""
        return self.embedding.new_empty(self._cache_shape(pages), dtype=dtype)

    def requests(self, new_tokens: int, page_table: Tensor, lengths: Tensor) -> Requests:
        positions = lengths[:, None] + torch.arange(-new_tokens, 0, device=lengths.device)
        angles = positions.view(-1, 1) * self.frequencies
        return Requests(torch.cat([angles.cos(), angles.sin()], dim=1) * self.rotation_scale, page_table, lengths)

    def programs(self, x: Tensor, cache: Tensor, requests: Requests) -> tuple[list[Program], Tensor]:
        """The launches that take embedded tokens to their logits, and where those will be."""
        if cache.shape not in map(self._cache_shape, cache.shape[1:3]):
            raise InputError(f"cache is {list(cache.shape)}, not that of {len(self.layers)} layers; use empty_cache")
        programs, stream = [], Stream(x)
        launch_layers = (CAPACITIES[-1] - _HEAD_INSTRUCTIONS) // self.layers[0].most_instructions
        for number, (layer, own_cache) in enumerate(zip(self.layers, cache, strict=True)):
            if number % launch_layers == 0:
                programs.append(Program(len(x), x.device, self.epsilon))
            stream = layer.add(programs[-1], stream, own_cache, requests)
        return programs, add_head(programs[-1], stream, self.final_gain, self.head)

    def __call__(self, tokens: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
        """The logits of tokens [requests, new tokens], which it adds to the cache. `lengths` count them."""
        if obstacle := hopper.missing(self.embedding.device):
            raise InputError(f"the megakernel cannot run, since {obstacle}")
        if tokens.dim() != 2 or lengths.shape != tokens.shape[:1]:
            found = f"tokens is {list(tokens.shape)} and lengths {list(lengths.shape)}"
            raise InputError(f"{found}, but they must be [requests, new tokens] and [requests]")
        requests = self.requests(tokens.shape[1], page_table, lengths)
        programs, logits = self.programs(self.embedding.index_select(0, tokens.flatten()), cache, requests)
        for program in programs:
            program.run()
        return logits.unflatten(0, tokens.shape)
