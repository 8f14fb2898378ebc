"""The blocks of a dense layer as instructions. Each ends where a sharded model has a collective."""

from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.fusion import HEAD_SIZES, MAX_NEW_TOKENS
from fabricsim.spec.errors import InputError
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import schedule
from fabricsim_kernels.megakernel.program import Attention, Flag, Kind, Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream, check_matrix, norm_and_project, project, require
from fabricsim_kernels.megakernel.schedule import PAGE, Shares


class Requests(NamedTuple):
    """The kernel reads these on the GPU, so a captured graph follows them as they change."""

    # [tokens, head size] in float32, cosines first.
    rotation: Tensor
    # [requests, pages] and [requests] in int32. Lengths count the new tokens.
    page_table: Tensor
    lengths: Tensor


def check_requests(program: Program, requests: Requests, rope_size: int) -> None:
    count = len(requests.lengths)
    if not count or program.tokens % count or program.tokens // count > MAX_NEW_TOKENS:
        found = f"{program.tokens} tokens for {count} requests"
        raise InputError(f"every request must have as many new tokens, up to {MAX_NEW_TOKENS}, not {found}")
    require(program, "rotation", requests.rotation, (program.tokens, rope_size), (torch.float32,))
    if requests.rotation.data_ptr() % 8:
        raise InputError("rotation must be aligned to 8 bytes: pass a .clone() of it")
    require(program, "page_table", requests.page_table, (count, requests.page_table.shape[-1] or 1), (torch.int32,))
    require(program, "lengths", requests.lengths, (count,), (torch.int32,))


def share_attention(program: Program, requests: Requests, heads: int, kv_heads: int, size: int, splits: int) -> None:
    count, width = requests.page_table.shape
    log_sums = program.buffer("log sums", splits, program.tokens, heads, dtype=torch.float32)
    shared = Attention(*requests, log_sums, (program.tokens // count, heads, kv_heads, size, width, splits))
    earlier = program.attention
    if earlier.rotation is not None and (earlier.sizes, *map(id, earlier[:3])) != (shared.sizes, *map(id, requests)):
        raise InputError("the layers of one program must have the same heads, cache type and requests")
    program.attention = shared


def _check_attention(program: Program, requests: Requests, heads: int, keys: Tensor, values: Tensor) -> None:
    pages, kv_heads, _, size = keys.shape
    if size not in HEAD_SIZES or heads < 1 or heads % kv_heads:
        found = f"{heads} heads of size {size} for {kv_heads} key heads"
        raise InputError(f"the megakernel takes heads of size 64 or 128 in equal groups, not {found}")
    check_requests(program, requests, size)
    require(program, "keys", keys, (pages, kv_heads, PAGE, size), (torch.bfloat16, FP8))
    require(program, "values", values, keys.shape, (keys.dtype,))


def add_attention(
    program: Program, stream: Stream, gain: Tensor, qkv: Matrix, out: Matrix, keys: Tensor, values: Tensor,
    requests: Requests,
) -> Stream:  # fmt: skip
    """Norm, projection, RoPE, the cache's new entries, attention and its output. Caches are as in `plain.rope`."""
    if keys.dim() != 4:
        raise InputError(f"keys is {list(keys.shape)}, but must be [pages, key heads, {PAGE}, head size]")
    tokens, (_, kv_heads, _, size) = program.tokens, keys.shape
    heads, count, width = out.weight.shape[-1] // size, len(requests.lengths), requests.page_table.shape[-1]
    _check_attention(program, requests, heads, keys, values)
    check_matrix(program, "attention out", out, len(gain), heads * size)
    columns = (heads + 2 * kv_heads) * size
    projected, total = norm_and_project(program, "qkv", stream, gain, qkv, columns)

    sizes = count, tokens // count, width * PAGE, heads, kv_heads, size, keys.itemsize
    plan = schedule.plan_attention(*sizes, program.sms)
    share_attention(program, requests, heads, kv_heads, size, plan.splits)
    parts = program.buffer("splits", plan.splits, tokens, heads * size)
    flags = (Flag.FP8 if keys.dtype == FP8 else Flag.NONE) | (out.feeding if plan.splits == 1 else Flag.NONE)
    program.add("attention", Kind.ATTEND, flags, plan.pieces, columns, projected, parts, keys, values)
    merged: Tensor | None = parts
    if plan.splits > 1:
        merged = None if plan.repeats_merge else program.buffer("merged", tokens, heads * size)
        shares = Shares(out.deal(len(gain), program.sms).workers, *plan.merge[1:]) if merged is None else plan.merge
        program.add("merge", Kind.MERGE, out.feeding, shares, heads * size, parts, merged)
    return Stream(project(program, "attention out", merged, out), total)


def add_mlp(program: Program, stream: Stream, gain: Tensor, up: Matrix, down: Matrix) -> Stream:
    """Norm, projection, SwiGLU and projection. `up` has the gates first."""
    width = down.weight.shape[-1]
    check_matrix(program, "mlp down", down, len(gain), width)
    gated, total = norm_and_project(program, "mlp up", stream, gain, up, width, Flag.GATED | down.feeding)
    return Stream(project(program, "mlp down", gated, down), total)


def add_head(program: Program, stream: Stream, gain: Tensor, head: Matrix) -> Tensor:
    return norm_and_project(program, "logits", stream, gain, head, len(head.weight)).x
