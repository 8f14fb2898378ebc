"""Turns queries, keys and values into FP8 (e4m3), with block scales and incoherent processing."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fabricsim_kernels.prefill.definition import check_tensors

HEAD_SIZE = 128
BLOCK_KEYS = 128  # one step of the attention kernel
KEY_GROUPS = 8  # key i of a block has scale i % 8
_BLOCK_QUERIES = 64
_BLOCK_SCALES = 12  # BlockScales in softmax.cuh
_SUM_COLUMNS = 8


class Quantized(NamedTuple):
    q: torch.Tensor  # rotated, as is k; [batch, tokens, heads, head size]
    k: torch.Tensor
    v: torch.Tensor  # as the tensor cores read it: [batch, KV heads, groups of 16 keys, head size + 8 ones, 16]
    q_scales: torch.Tensor  # [batch, heads, tokens rounded up to 64]
    kv_scales: torch.Tensor  # [batch, KV heads, blocks, 12]: the keys' eight, the values' one, and padding


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A Hadamard matrix with random signs. It spreads an outlier over the head and leaves dot products as they were."""
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < HEAD_SIZE:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    signs = torch.randint(2, (HEAD_SIZE, 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return (signs * matrix).to(device, dtype)


@triton.jit
def _scale(peak):
    # The floor keeps the ratio of two blocks' scales finite when one is all zeros.
    return tl.maximum(peak, 1e-12) / 448


@triton.jit
def _load(x, strides, tokens, present, SIZE: tl.constexpr):
    x += tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(0).to(tl.int64) * strides[2]
    offsets = tokens[:, None].to(tl.int64) * strides[1] + tl.arange(0, SIZE)[None, :] * strides[3]
    return tl.load(x + offsets, present[:, None], 0.0)


@triton.jit
def _by_group(rows, GROUPS: tl.constexpr, LARGEST: tl.constexpr = False):
    """For each row i, the sum or the largest over the rows of its group, i % GROUPS."""
    if rows.shape[0] > GROUPS:
        table = rows.reshape(rows.shape[0] // GROUPS, GROUPS)
        merged = tl.max(table, 0, keep_dims=True) if LARGEST else tl.sum(table, 0, keep_dims=True)
        rows = tl.broadcast_to(merged, table.shape).reshape(rows.shape)
    return rows


@triton.jit
def _four_bits(x):
    """x rounded to e4m3's four significant bits. ptxas 12.8 miscompiles a conversion to FP8 and back."""
    shifted = x * 2.0 ** (x.dtype.fp_mantissa_width - 3)
    return (shifted + x) - shifted


@triton.jit
def _round(x, GROUPS: tl.constexpr, TRIES: tl.constexpr, FAVOUR_LONG: tl.constexpr):
    """x in FP8, and each row's scale: the one, of TRIES over an octave, that rounds its group best."""
    scale = _scale(_by_group(tl.max(tl.abs(x), 1), GROUPS, LARGEST=True))
    x *= (1 / scale)[:, None]
    energy = tl.sum(x * x, 1)
    weight = energy * energy if FAVOUR_LONG else 1.0
    least, shrink = tl.full(scale.shape, float("inf"), tl.float32), tl.full(scale.shape, 1, tl.float32)
    coarse = x.to(tl.float16)
    for attempt in tl.static_range(TRIES):
        tried = coarse * 2 ** (-attempt / TRIES)
        missed = tried - _four_bits(tried)
        error = _by_group(weight * tl.sum(missed * missed, 1), GROUPS) * 4 ** (attempt / TRIES)
        shrink, least = tl.where(error < least, 2 ** (-attempt / TRIES), shrink), tl.minimum(error, least)
    rounded = _four_bits(x * shrink[:, None])
    # Rows that meet in a large score are near parallel, so the error along a row matters most. This cancels it.
    kept = _by_group(weight * tl.sum(x * rounded, 1), GROUPS)
    return rounded.to(tl.float8e4nv), scale * (_by_group(weight * energy, GROUPS) + 1) / (kept + 1)


@triton.jit
def quantize_rotated(
    x, strides, rotation, out, scales, length, ROWS: tl.constexpr, SIZE: tl.constexpr,
    GROUPS: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    head, block, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    heads, places, channels = tl.num_programs(0), tl.arange(0, ROWS), tl.arange(0, SIZE)
    tokens = block * ROWS + places
    present = tokens < length
    matrix = tl.load(rotation + channels[:, None] * SIZE + channels[None, :])
    rotated = tl.dot(_load(x, strides, tokens, present, SIZE), matrix)
    # Long keys draw most of the attention, so their errors count for more.
    rounded, scale = _round(rotated, GROUPS, TRIES=8, FAVOUR_LONG=True)
    # The matrix holds only ones, which every type keeps exactly; the stored scale carries its norm.
    scales += ((batch * heads + head) * tl.num_programs(1) + block) * SCALES
    tl.store(scales + places, scale * SIZE**-0.5, places < GROUPS)
    rows = (batch * length + tokens) * heads + head
    tl.store(out + rows[:, None] * SIZE + channels[None, :], rounded, present[:, None])


@triton.jit
def quantize_values(
    x, strides, out, scales, length, ROWS: tl.constexpr, SIZE: tl.constexpr,
    GROUPS: tl.constexpr, SCALES: tl.constexpr, ONES: tl.constexpr,
):  # fmt: skip
    head, block, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    index = (batch * tl.num_programs(0) + head) * tl.num_programs(1) + block
    # A thread's scores cover keys 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, but the FP8 product wants four in a row
    # from it. Reordering the values here spares the attention kernel a shuffle of the weights.
    places = tl.arange(0, ROWS)
    tokens = block * ROWS + places // 16 * 16 + places % 16 // 4 * 2 + places % 4 // 2 * 8 + places % 2
    values = _load(x, strides, tokens, tokens < length, SIZE).to(tl.float32)
    rounded, scale = _round(values, GROUPS=1, TRIES=2, FAVOUR_LONG=False)
    tl.store(scales + index * SCALES + GROUPS, tl.max(scale))
    packed = rounded.reshape(ROWS // 16, 16, SIZE).permute(0, 2, 1)
    firsts = tl.arange(0, ROWS // 16)[:, None] * 16
    out += (index * ROWS + firsts) * (SIZE + ONES)
    tl.store(out + tl.arange(0, 16 * SIZE)[None, :], packed.reshape(ROWS // 16, 16 * SIZE))
    ones = tl.full((ROWS // 16, 16 * ONES), 1, tl.float32).to(tl.float8e4nv)
    tl.store(out + 16 * SIZE + tl.arange(0, 16 * ONES)[None, :], ones)


def empty(like: torch.Tensor, batch: int, q_len: int, kv_len: int, heads: int, kv_heads: int) -> Quantized:
    q_blocks, blocks = triton.cdiv(q_len, _BLOCK_QUERIES), triton.cdiv(kv_len, BLOCK_KEYS)
    q, k = (batch, q_len, heads, HEAD_SIZE), (batch, kv_len, kv_heads, HEAD_SIZE)
    packed = (batch, kv_heads, blocks * BLOCK_KEYS // 16, HEAD_SIZE + _SUM_COLUMNS, 16)
    scales = (batch, heads, q_blocks * _BLOCK_QUERIES), (batch, kv_heads, blocks, _BLOCK_SCALES)
    return Quantized(
        *(like.new_empty(shape, dtype=torch.float8_e4m3fn) for shape in (q, k, packed)),
        *(like.new_empty(shape, dtype=torch.float32) for shape in scales),
    )


def quantize(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Quantized:
    """The inputs of `attention_fp8`: a scale for each query, eight for a block of keys and one for its values."""
    check_tensors(q, k, v)
    if (sizes := (q.shape[3], v.shape[3])) != (HEAD_SIZE, HEAD_SIZE):
        raise ValueError(f"FP8 attention takes head size {HEAD_SIZE}, not {sizes}; use attention()")
    batch, q_len, heads, _ = q.shape
    _, kv_len, kv_heads, _ = k.shape
    q_blocks, blocks = triton.cdiv(q_len, _BLOCK_QUERIES), triton.cdiv(kv_len, BLOCK_KEYS)
    out = empty(q, batch, q_len, kv_len, heads, kv_heads)
    rotation = _rotation(q.device, q.dtype)
    queries = dict.fromkeys(["ROWS", "GROUPS", "SCALES"], _BLOCK_QUERIES) | {"SIZE": HEAD_SIZE}
    keys = {"ROWS": BLOCK_KEYS, "SIZE": HEAD_SIZE}
    keys |= {"GROUPS": KEY_GROUPS, "SCALES": _BLOCK_SCALES}
    q_grid, kv_grid = (heads, q_blocks, batch), (kv_heads, blocks, batch)
    with torch.cuda.device_of(q):
        quantize_rotated[q_grid](q, q.stride(), rotation, out.q, out.q_scales, q_len, **queries)
        quantize_rotated[kv_grid](k, k.stride(), rotation, out.k, out.kv_scales, kv_len, **keys)
        quantize_values[kv_grid](v, v.stride(), out.v, out.kv_scales, kv_len, ONES=_SUM_COLUMNS, **keys)
    return out
