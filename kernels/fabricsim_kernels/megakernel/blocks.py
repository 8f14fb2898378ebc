"""The blocks of a layer as instructions. Each ends where a sharded model has a collective."""

from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.fusion import HEAD_SIZES, MAX_HIDDEN, MAX_NEW_TOKENS, MAX_TOKENS
from fabricsim.spec.errors import InputError
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import schedule
from fabricsim_kernels.megakernel.program import Attention, Flag, Kind, Program
from fabricsim_kernels.megakernel.schedule import PAGE, Shares, deal

_BF16 = (torch.bfloat16,)


class Matrix(NamedTuple):
    """[outputs, inputs], in BF16, or in FP8 with one float32 scale."""

    weight: Tensor
    scale: Tensor | None = None


class Stream(NamedTuple):
    """The hidden state is their sum. A block's output stays apart until the next norm, since a collective sums it."""

    x: Tensor
    residual: Tensor | None = None


class Requests(NamedTuple):
    """The kernel reads these on the GPU, so a captured graph follows them as they change."""

    # [tokens, head size] in float32, cosines first.
    rotation: Tensor
    # [requests, pages] and [requests] in int32. Lengths count the new tokens.
    page_table: Tensor
    lengths: Tensor


def _require(
    program: Program, name: str, tensor: Tensor, shape: tuple[int, ...], types: tuple[torch.dtype, ...]
) -> None:
    if tensor.shape != shape or tensor.dtype not in types or tensor.device != program.device:
        found, wanted = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}", " or ".join(map(str, types))
        raise InputError(f"{name} is {found}, but must be {list(shape)} {wanted} on {program.device}")
    if not tensor.is_contiguous() or (tensor.dtype != torch.int32 and tensor.dim() and tensor.data_ptr() % 16):
        raise InputError(f"{name} must be contiguous and aligned to 16 bytes: pass a .contiguous().clone() of it")


def _check_matrix(program: Program, name: str, matrix: Matrix, outputs: int, inputs: int) -> None:
    _require(program, name, matrix.weight, (outputs, inputs), (torch.bfloat16, FP8))
    if matrix.scale is not None:
        _require(program, f"the scale of {name}", matrix.scale, (), (torch.float32,))
    if inputs % 16:
        raise InputError(f"{name} has {inputs} columns; pad them to a multiple of 16")


def _feeding(matrix: Matrix) -> Flag:
    return Flag.FP16_OUT if matrix.weight.dtype == FP8 else Flag.NONE


def _project(program: Program, name: str, x: Tensor | None, matrix: Matrix, flags: Flag = Flag.NONE) -> Tensor:
    rows, columns = matrix.weight.shape
    units = rows // 2 if flags & Flag.GATED else rows
    out = program.buffer(name, program.tokens, units)
    flags |= Flag.FP8 if matrix.weight.dtype == FP8 else Flag.NONE
    program.add(name, Kind.PROJECT, flags, deal(units, program.sms), columns, x, out, *matrix)
    return out


def _norm_and_project(
    program: Program, name: str, stream: Stream, gain: Tensor, matrix: Matrix, outputs: int, flags: Flag = Flag.NONE
) -> Stream:
    """The projection, and the sum of the stream."""
    tokens, hidden = program.tokens, len(gain)
    if not 1 <= tokens <= MAX_TOKENS or hidden > MAX_HIDDEN:
        limits = f"1 to {MAX_TOKENS} tokens and a hidden size of up to {MAX_HIDDEN}"
        raise InputError(f"the megakernel takes {limits}, not {tokens} and {hidden}")
    _require(program, f"the gain before {name}", gain, (hidden,), _BF16)
    for part, tensor in zip(Stream._fields, stream, strict=True):
        if tensor is not None:
            _require(program, part, tensor, (tokens, hidden), _BF16)
    _check_matrix(program, name, matrix, outputs * (2 if flags & Flag.GATED else 1), hidden)
    # Other SMs still read the old sum while one writes the new.
    totals = (program.buffer(f"total {number}", tokens, hidden) for number in range(2))
    total = next(buffer for buffer in totals if buffer is not stream.residual)
    normed = None if schedule.repeats_norm(tokens, hidden) else program.buffer("normed", tokens, hidden)
    shares = deal(outputs if normed is None else tokens, program.sms)
    operands = stream.x, normed, stream.residual, gain, total
    program.add(f"{name} norm", Kind.NORM, _feeding(matrix), shares, hidden, *operands)
    return Stream(_project(program, name, normed, matrix, flags), total)


def _check_attention(program: Program, requests: Requests, heads: int, keys: Tensor, values: Tensor) -> None:
    count, (pages, kv_heads, _, size) = len(requests.lengths), keys.shape
    if size not in HEAD_SIZES or heads < 1 or heads % kv_heads:
        found = f"{heads} heads of size {size} for {kv_heads} key heads"
        raise InputError(f"the megakernel takes heads of size 64 or 128 in equal groups, not {found}")
    if not count or program.tokens % count or program.tokens // count > MAX_NEW_TOKENS:
        found = f"{program.tokens} tokens for {count} requests"
        raise InputError(f"every request must have as many new tokens, up to {MAX_NEW_TOKENS}, not {found}")
    _require(program, "keys", keys, (pages, kv_heads, PAGE, size), (torch.bfloat16, FP8))
    _require(program, "values", values, keys.shape, (keys.dtype,))
    _require(program, "rotation", requests.rotation, (program.tokens, size), (torch.float32,))
    _require(program, "page_table", requests.page_table, (count, requests.page_table.shape[-1] or 1), (torch.int32,))
    _require(program, "lengths", requests.lengths, (count,), (torch.int32,))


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
    _check_matrix(program, "attention out", out, len(gain), heads * size)
    columns = (heads + 2 * kv_heads) * size
    projected, total = _norm_and_project(program, "qkv", stream, gain, qkv, columns)

    sizes = tokens // count, heads, kv_heads, size, width
    plan = schedule.plan_attention(count, sizes[0], width * PAGE, heads, kv_heads, size, keys.itemsize, program.sms)
    log_sums = program.buffer("log sums", plan.splits, tokens, heads, dtype=torch.float32)
    shared = Attention(*requests, log_sums, (*sizes, plan.splits))
    earlier = program.attention
    if earlier.rotation is not None and (earlier.sizes, *map(id, earlier[:3])) != (shared.sizes, *map(id, requests)):
        raise InputError("the layers of one program must have the same heads, cache type and requests")
    program.attention = shared

    parts = program.buffer("splits", plan.splits, tokens, heads * size)
    flags = (Flag.FP8 if keys.dtype == FP8 else Flag.NONE) | (_feeding(out) if plan.splits == 1 else Flag.NONE)
    program.add("attention", Kind.ATTEND, flags, plan.pieces, columns, projected, parts, keys, values)
    merged: Tensor | None = parts
    if plan.splits > 1:
        merged = None if plan.repeats_merge else program.buffer("merged", tokens, heads * size)
        shares = Shares(deal(len(gain), program.sms).workers, *plan.merge[1:]) if merged is None else plan.merge
        program.add("merge", Kind.MERGE, _feeding(out), shares, heads * size, parts, merged)
    return Stream(_project(program, "attention out", merged, out), total)


def add_mlp(program: Program, stream: Stream, gain: Tensor, up: Matrix, down: Matrix) -> Stream:
    """Norm, projection, SwiGLU and projection. `up` has the gates first."""
    width = down.weight.shape[-1]
    _check_matrix(program, "mlp down", down, len(gain), width)
    gated, total = _norm_and_project(program, "mlp up", stream, gain, up, width, Flag.GATED | _feeding(down))
    return Stream(_project(program, "mlp down", gated, down), total)


def add_head(program: Program, stream: Stream, gain: Tensor, head: Matrix) -> Tensor:
    return _norm_and_project(program, "logits", stream, gain, head, len(head.weight)).x
