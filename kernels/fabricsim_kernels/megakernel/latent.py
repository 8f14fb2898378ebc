"""Multi-head latent attention as instructions, from the norm to the output projection."""

from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.fusion import LATENT_RANK, LATENT_ROPE
from fabricsim.spec.errors import InputError
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import schedule
from fabricsim_kernels.megakernel.blocks import Requests, check_requests, share_attention
from fabricsim_kernels.megakernel.program import Flag, Kind, Latent, Program
from fabricsim_kernels.megakernel.projections import (
    BF16,
    Matrix,
    Stream,
    check_matrix,
    norm,
    norm_and_project,
    project,
    require,
)
from fabricsim_kernels.megakernel.schedule import PAGE, deal

ENTRY = LATENT_RANK + LATENT_ROPE


class LatentWeights(NamedTuple):
    """RoPE pairs the first half of its 64 values with the second."""

    # The queries' latent, then the keys' 512 values, then their RoPE part.
    latents: Matrix
    query_gain: Tensor
    # Each head's part without position, then its RoPE part.
    queries: Matrix
    kv_gain: Tensor
    # [heads, 512, head size] and [heads, value size, 512], in BF16.
    keys: Tensor
    values: Tensor
    out: Matrix


def _check(program: Program, hidden: int, weights: LatentWeights, cache: Tensor) -> None:
    if weights.keys.dim() != 3 or weights.values.dim() != 3 or not weights.keys.numel():
        found = f"keys is {list(weights.keys.shape)} and values {list(weights.values.shape)}"
        raise InputError(f"{found}, but they must be [heads, 512, head size] and [heads, value size, 512]")
    (heads, _, head_size), value_size = weights.keys.shape, weights.values.shape[1]
    require(program, "keys", weights.keys, (heads, LATENT_RANK, head_size), BF16)
    check_matrix(program, "keys", Matrix(weights.keys), heads, LATENT_RANK, head_size)
    require(program, "values", weights.values, (heads, value_size, LATENT_RANK), BF16)
    require(program, "kv_gain", weights.kv_gain, (LATENT_RANK,), BF16)
    require(program, "cache", cache, (len(cache), PAGE, ENTRY), (torch.bfloat16, FP8))
    check_matrix(program, "queries", weights.queries, heads * (head_size + LATENT_ROPE), len(weights.query_gain))
    check_matrix(program, "attention out", weights.out, hidden, heads * value_size)


def _absorb(program: Program, name: str, x: Tensor, weight: Tensor, flags: Flag) -> Tensor:
    heads, rows, columns = weight.shape
    out = program.buffer(name, program.tokens, heads * rows)
    program.add(
        name,
        Kind.PROJECT,
        flags | Flag.BY_HEAD,
        deal(heads * rows, program.sms, schedule.HALF_TILE),
        columns,
        x,
        out,
        weight,
    )
    return out


def add_latent_attention(
    program: Program, stream: Stream, gain: Tensor, weights: LatentWeights, cache: Tensor, requests: Requests,
    score_scale: float,
) -> Stream:  # fmt: skip
    """`cache` is [pages, 64, 576], in BF16 or in FP8 without a scale. It gets the new tokens' entries."""
    _check(program, len(gain), weights, cache)
    check_requests(program, requests, LATENT_ROPE)
    (heads, _, head_size), columns = weights.keys.shape, len(weights.query_gain) + ENTRY
    latents, total = norm_and_project(program, "latents", stream, gain, weights.latents, columns)
    readers = weights.queries.deal(len(weights.queries.weight), program.sms).workers
    normed = norm(program, "queries", Stream(latents), weights.query_gain, weights.queries.feeding, readers)
    queries = project(program, "queries", normed, weights.queries)
    absorbed = _absorb(program, "absorb keys", queries, weights.keys, Flag.SKIPS_ROPE)

    tokens, (count, pages) = program.tokens, requests.page_table.shape
    plan = schedule.plan_latent_attention(count, tokens // count, pages * PAGE, heads, cache.itemsize, program.sms)
    share_attention(program, requests, heads, 1, LATENT_RANK, plan.splits)
    latent, earlier = Latent(queries, latents, head_size, score_scale), program.latent
    if earlier.queries is not None and (earlier.latents is not latents or earlier[2:] != latent[2:]):
        raise InputError("the layers of one program must have the same query rank, head size and scale of scores")
    program.latent = latent
    attended = parts = program.buffer("splits", plan.splits, tokens, heads * LATENT_RANK)
    flags = Flag.FP8 if cache.dtype == FP8 else Flag.NONE
    program.add("attention", Kind.ATTEND_LATENTS, flags, plan.pieces, columns, absorbed, parts, cache, weights.kv_gain)
    if plan.splits > 1:
        attended = program.buffer("merged", tokens, heads * LATENT_RANK)
        program.add("merge", Kind.MERGE, Flag.NONE, plan.merge, heads * LATENT_RANK, parts, attended)
    values = _absorb(program, "absorb values", attended, weights.values, weights.out.feeding)
    return Stream(project(program, "attention out", values, weights.out), total)
