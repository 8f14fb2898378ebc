"""A launch for each block, with the arguments and results of the functions in `layer/plain.py`."""

from torch import Tensor

from fabricsim_kernels.layer.plain import NORM_EPSILON
from fabricsim_kernels.megakernel.blocks import Requests, add_attention, add_mlp
from fabricsim_kernels.megakernel.experts import ExpertWeights, Router, add_experts
from fabricsim_kernels.megakernel.latent import LatentWeights, add_latent_attention
from fabricsim_kernels.megakernel.program import Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream


def attention_block(
    x: Tensor, residual: Tensor, gain: Tensor, qkv: Tensor, qkv_scale: Tensor | None, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program, requests = Program(len(x), x.device, NORM_EPSILON), Requests(rotation, page_table, lengths)
    matrices = Matrix(qkv, qkv_scale), Matrix(out, out_scale)
    stream = add_attention(program, Stream(x, residual), gain, *matrices, keys, values, requests)
    program.run()
    return *stream, keys, values


def mlp_block(
    x: Tensor, residual: Tensor, gain: Tensor, up: Tensor, up_scale: Tensor | None, down: Tensor,
    down_scale: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program = Program(len(x), x.device, NORM_EPSILON)
    stream = add_mlp(program, Stream(x, residual), gain, Matrix(up, up_scale), Matrix(down, down_scale))
    program.run()
    return tuple(stream)


def latent_block(
    x: Tensor, residual: Tensor, gain: Tensor, latents: Tensor, latents_scale: Tensor | None, query_gain: Tensor,
    queries: Tensor, queries_scale: Tensor | None, kv_gain: Tensor, keys: Tensor, values: Tensor, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program, requests = Program(len(x), x.device, NORM_EPSILON), Requests(rotation, page_table, lengths)
    first = Matrix(latents, latents_scale), query_gain, Matrix(queries, queries_scale)
    weights = LatentWeights(*first, kv_gain, keys, values, Matrix(out, out_scale))
    score_scale = (keys.shape[-1] + rotation.shape[-1]) ** -0.5
    stream = add_latent_attention(program, Stream(x, residual), gain, weights, cache, requests, score_scale)
    program.run()
    return *stream, cache


def experts_block(
    x: Tensor, residual: Tensor, gain: Tensor, router: Tensor, top_k: int, up: Tensor, up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, shared_up: Tensor | None, shared_up_scale: Tensor | None,
    shared_down: Tensor | None, shared_down_scale: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program, shared = Program(len(x), x.device, NORM_EPSILON), None
    if shared_up is not None and shared_down is not None:
        shared = Matrix(shared_up, shared_up_scale), Matrix(shared_down, shared_down_scale)
    weights = ExpertWeights(Router(router, top_k), Matrix(up, up_scale), Matrix(down, down_scale), shared)
    stream = add_experts(program, Stream(x, residual), gain, weights)
    program.run()
    return tuple(stream)
