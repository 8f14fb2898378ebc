"""A whole dense model on one GPU: its layers and its head in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fabricsim.spec.errors import InputError
from fabricsim_kernels import hopper
from fabricsim_kernels.layer.plain import FP8, FP8_MAX
from fabricsim_kernels.megakernel.blocks import Matrix, Requests, Stream, add_attention, add_head, add_mlp
from fabricsim_kernels.megakernel.program import CAPACITIES, Program
from fabricsim_kernels.megakernel.schedule import PAGE

# A layer has up to eight instructions, and the head two.
_LAYERS_PER_LAUNCH = (CAPACITIES[-1] - 2) // 8


class Layer(NamedTuple):
    attention_gain: Tensor
    qkv: Matrix
    out: Matrix
    mlp_gain: Tensor
    up: Matrix
    down: Matrix


def _matrix(dtype: torch.dtype, *linears: Any) -> Matrix:
    if any(linear.bias is not None for linear in linears):
        raise InputError("the megakernel has no biases; use a model without attention_bias and mlp_bias")
    weight = linears[0].weight.detach() if len(linears) == 1 else torch.cat([each.weight.detach() for each in linears])
    if dtype != FP8:
        return Matrix(weight.bfloat16())
    scale = weight.abs().max().float().clamp(min=1e-30) / FP8_MAX
    return Matrix((weight.float() / scale).to(FP8), scale)


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: Sequence[Layer]
    final_gain: Tensor
    head: Matrix
    # RoPE's angles for each position, [head size / 2].
    frequencies: Tensor
    epsilon: float

    @classmethod
    def from_transformers(cls, model: Any, dtype: torch.dtype = torch.bfloat16) -> Self:
        """From a `LlamaForCausalLM`, on its device. `dtype` is that of the layers' matrices."""
        config = model.config
        if (config.model_type, getattr(config, "hidden_act", None)) != ("llama", "silu"):
            raise InputError(f"the megakernel runs Llama models with SiLU, which this '{config.model_type}' is not")
        if (rope := model.model.rotary_emb).rope_type not in ("default", "linear", "llama3"):
            raise InputError(f"rope_type: '{rope.rope_type}' is not served; use default, linear or llama3")
        if dtype not in (torch.bfloat16, FP8):
            raise InputError(f"dtype: {dtype} is not served; use {torch.bfloat16} or {FP8}")
        layers = [
            Layer(
                layer.input_layernorm.weight.detach().bfloat16(),
                _matrix(dtype, layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                _matrix(dtype, layer.self_attn.o_proj),
                layer.post_attention_layernorm.weight.detach().bfloat16(),
                _matrix(dtype, layer.mlp.gate_proj, layer.mlp.up_proj),
                _matrix(dtype, layer.mlp.down_proj),
            )
            for layer in model.model.layers
        ]
        embedding, gain = (part.weight.detach().bfloat16() for part in (model.model.embed_tokens, model.model.norm))
        head = _matrix(torch.bfloat16, model.lm_head)
        return cls(embedding, layers, gain, head, rope.inv_freq.float(), config.rms_norm_eps)

    def empty_cache(self, pages: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """[layers, keys and values, pages, key heads, 64, head size]."""
        size, first = 2 * len(self.frequencies), self.layers[0]
        kv_heads = (len(first.qkv.weight) - first.out.weight.shape[1]) // (2 * size)
        return self.embedding.new_empty((len(self.layers), 2, pages, kv_heads, PAGE, size), dtype=dtype)

    def requests(self, new_tokens: int, page_table: Tensor, lengths: Tensor) -> Requests:
        positions = lengths[:, None] + torch.arange(-new_tokens, 0, device=lengths.device)
        angles = positions.view(-1, 1) * self.frequencies
        return Requests(torch.cat([angles.cos(), angles.sin()], dim=1), page_table, lengths)

    def programs(self, x: Tensor, cache: Tensor, requests: Requests) -> tuple[list[Program], Tensor]:
        """The launches that take embedded tokens to their logits, and where those will be."""
        if cache.shape[:2] != (len(self.layers), 2):
            raise InputError(f"cache is {list(cache.shape)}, not that of {len(self.layers)} layers; use empty_cache")
        programs, stream = [], Stream(x)
        for number, (layer, (keys, values)) in enumerate(zip(self.layers, cache, strict=True)):
            if number % _LAYERS_PER_LAUNCH == 0:
                programs.append(Program(len(x), x.device, self.epsilon))
            stream = add_attention(programs[-1], stream, *layer[:3], keys, values, requests)
            stream = add_mlp(programs[-1], stream, *layer[3:])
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
