"""A decoder's kinds of layer, and their weights from `transformers`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.fusion import LATENT_RANK, LATENT_ROPE
from fabricsim.spec.errors import InputError
from fabricsim_kernels.blockscaled.definition import quantize_weights
from fabricsim_kernels.layer.plain import FP8, FP8_MAX
from fabricsim_kernels.megakernel.blocks import Requests, add_attention, add_mlp
from fabricsim_kernels.megakernel.experts import ExpertWeights, Router, add_experts
from fabricsim_kernels.megakernel.latent import ENTRY, LatentWeights, add_latent_attention
from fabricsim_kernels.megakernel.program import Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream
from fabricsim_kernels.megakernel.schedule import PAGE


class Layer(NamedTuple):
    """Grouped-query attention and an MLP."""

    attention_gain: Tensor
    qkv: Matrix
    out: Matrix
    mlp_gain: Tensor
    up: Matrix
    down: Matrix

    @property
    def most_instructions(self) -> int:
        return 8

    def cache_shape(self, pages: int, rope_size: int) -> tuple[int, ...]:
        return 2, pages, (len(self.qkv.weight) - self.out.weight.shape[1]) // (2 * rope_size), PAGE, rope_size

    def add(self, program: Program, stream: Stream, cache: Tensor, requests: Requests) -> Stream:
        stream = add_attention(program, stream, *self[:3], cache[0], cache[1], requests)
        return add_mlp(program, stream, *self[3:])


class LatentLayer(NamedTuple):
    """MLA, and experts or the up and down of an MLP."""

    attention_gain: Tensor
    attention: LatentWeights
    score_scale: float
    mlp_gain: Tensor
    mlp: ExpertWeights | tuple[Matrix, Matrix]

    @property
    def most_instructions(self) -> int:
        return 16

    def cache_shape(self, pages: int, rope_size: int) -> tuple[int, ...]:
        return pages, PAGE, ENTRY

    def add(self, program: Program, stream: Stream, cache: Tensor, requests: Requests) -> Stream:
        stream = add_latent_attention(program, stream, *self[:2], cache, requests, self.score_scale)
        if isinstance(self.mlp, ExpertWeights):
            return add_experts(program, stream, self.mlp_gain, self.mlp)
        return add_mlp(program, stream, self.mlp_gain, *self.mlp)


def weight_of(*parts: Any) -> Tensor:
    """Those of linear layers one below the other, or a norm's gain."""
    if any(getattr(part, "bias", None) is not None for part in parts):
        raise InputError("the megakernel has no biases; use a model without attention_bias and mlp_bias")
    if parts[0].weight.itemsize == 1:
        raise InputError("the model's weights are quantised already; load it in BF16 or float32")
    weight: Tensor = parts[0].weight if len(parts) == 1 else torch.cat([part.weight for part in parts])
    return weight.detach()


def llama_layer(layer: Any, dtype: torch.dtype) -> Layer:
    def matrix(*linears: Any) -> Matrix:
        weight = weight_of(*linears)
        if dtype != FP8:
            return Matrix(weight.bfloat16())
        scale = weight.abs().max().float().clamp(min=1e-30) / FP8_MAX
        return Matrix((weight.float() / scale).to(FP8), scale)

    attention, mlp = layer.self_attn, layer.mlp
    return Layer(
        weight_of(layer.input_layernorm).bfloat16(),
        matrix(attention.q_proj, attention.k_proj, attention.v_proj),
        matrix(attention.o_proj),
        weight_of(layer.post_attention_layernorm).bfloat16(),
        matrix(mlp.gate_proj, mlp.up_proj),
        matrix(mlp.down_proj),
    )


def _in_blocks(weight: Tensor, dtype: torch.dtype) -> Matrix:
    if dtype != FP8:
        return Matrix(weight.detach().bfloat16())
    try:
        return Matrix(*quantize_weights(weight.detach()))
    except ValueError as problem:
        raise InputError(f"dtype: {problem}; use {torch.bfloat16}") from None


def _latent_weights(attention: Any, dtype: torch.dtype) -> LatentWeights:
    config = attention.config
    if not config.q_lora_rank or (config.kv_lora_rank, config.qk_rope_head_dim) != (LATENT_RANK, LATENT_ROPE):
        raise InputError("the megakernel needs a q_lora_rank, a kv_lora_rank of 512 and a qk_rope_head_dim of 64")

    def with_halves_paired(weight: Tensor) -> Tensor:
        """DeepSeek's RoPE pairs neighbours. Scores stay the same if queries and keys are reordered alike."""
        others, rope = weight[..., :-LATENT_ROPE, :], weight[..., -LATENT_ROPE:, :]
        return torch.cat([others, rope[..., ::2, :], rope[..., 1::2, :]], -2) if config.rope_interleave else weight

    queries = weight_of(attention.q_b_proj).unflatten(0, (attention.num_heads, -1))
    expanded = weight_of(attention.kv_b_proj).bfloat16().unflatten(0, (attention.num_heads, -1))
    return LatentWeights(
        _in_blocks(with_halves_paired(weight_of(attention.q_a_proj, attention.kv_a_proj_with_mqa)), dtype),
        weight_of(attention.q_a_layernorm).bfloat16(),
        _in_blocks(with_halves_paired(queries).flatten(0, 1), dtype),
        weight_of(attention.kv_a_layernorm).bfloat16(),
        expanded[:, : config.qk_nope_head_dim].mT.contiguous(),
        expanded[:, config.qk_nope_head_dim :].contiguous(),
        _in_blocks(weight_of(attention.o_proj), dtype),
    )


def deepseek_layer(layer: Any, dtype: torch.dtype) -> LatentLayer:
    def up_and_down(mlp: Any) -> tuple[Matrix, Matrix]:
        return _in_blocks(weight_of(mlp.gate_proj, mlp.up_proj), dtype), _in_blocks(weight_of(mlp.down_proj), dtype)

    def experts(moe: Any) -> ExpertWeights:
        config, bias = moe.config, moe.gate.e_score_correction_bias.float()
        if not config.norm_topk_prob:
            raise InputError("norm_topk_prob: the megakernel always divides the gates by their sum; set it to true")
        choice = config.n_group, config.topk_group, config.routed_scaling_factor
        router = Router(weight_of(moe.gate).bfloat16(), config.num_experts_per_tok, bias, *choice)
        up, down = (_in_blocks(weight, dtype) for weight in (moe.experts.gate_up_proj, moe.experts.down_proj))
        return ExpertWeights(router, up, down, up_and_down(moe.shared_experts) if config.n_shared_experts else None)

    return LatentLayer(
        weight_of(layer.input_layernorm).bfloat16(),
        _latent_weights(layer.self_attn, dtype),
        layer.self_attn.scaling,
        weight_of(layer.post_attention_layernorm).bfloat16(),
        experts(layer.mlp) if hasattr(layer.mlp, "experts") else up_and_down(layer.mlp),
    )
