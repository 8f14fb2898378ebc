"""Fused kernels that read each token's row once. FP8 outputs are quantised on the way out."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from fabricsim_kernels.layer.plain import NORM_EPSILON

_BLOCK = 1024


@triton.jit
def _norm(x, residual, weight, out, total, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + offsets, inside, 0).to(tl.float32)
    scales = tl.load(weight + columns, inside, 0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offsets, inside, 0).to(tl.float32)
        tl.store(total + offsets, row, inside)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * scales, inside)


def _launch_norm(x: Tensor, residual: Tensor | None, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out, total = torch.empty_like(x, dtype=dtype), x if residual is None else torch.empty_like(x)
    block = max(_BLOCK, triton.next_power_of_2(width))
    _norm[(tokens,)](x, residual, weight, out, total, width, NORM_EPSILON, block, num_warps=min(16, block // 512))
    return out, total


def norm(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return _launch_norm(x, None, weight, dtype)[0]


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _launch_norm(x, residual, weight, dtype)


@triton.jit
def _swiglu(x, out, width, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < width, x + token * 2 * width + columns
    gate, up = tl.load(gates, inside, 0).to(tl.float32), tl.load(gates + width, inside, 0).to(tl.float32)
    tl.store(out + token * width + columns, gate * tl.sigmoid(gate) * up, inside)


def swiglu(x: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty((tokens, width), dtype=dtype)
    _swiglu[(tokens, triton.cdiv(width, _BLOCK))](x, out, width, _BLOCK, num_warps=2)
    return out


@triton.jit
def _gather(x, sources, out, width, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = token if sources is None else tl.load(sources + token).to(tl.int64)
    row = tl.load(x + source * width + columns, columns < width, 0).to(tl.float32)
    tl.store(out + token * width + columns, row, columns < width)


def gather(x: Tensor, sources: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, width = len(x if sources is None else sources), x.shape[1]
    out = x.new_empty((tokens, width), dtype=dtype)
    _gather[(tokens, triton.cdiv(width, _BLOCK))](x, sources, out, width, _BLOCK, num_warps=2)
    return out


def quantize(x: Tensor, dtype: torch.dtype) -> Tensor:
    return gather(x, None, dtype)


@triton.jit
def _weighted_sum(x, places, weights, out, width, COPIES: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + token * COPIES + copy).to(tl.int64)
        row = tl.load(x + place * width + columns, columns < width, 0).to(tl.float32)
        total += row * tl.load(weights + token * COPIES + copy)
    tl.store(out + token * width + columns, total, columns < width)


def weighted_sum(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    (tokens, copies), width = places.shape, x.shape[1]
    out = x.new_empty((tokens, width))
    _weighted_sum[(tokens, triton.cdiv(width, _BLOCK))](x, places, weights, out, width, copies, _BLOCK, num_warps=2)
    return out


@triton.jit
def _best_of_part(logits, keys, width, BLOCK: tl.constexpr):
    """A key orders by logit and then by the lowest index. As in PyTorch, NaN is the largest and the zeros are equal."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(logits + token * width + columns, columns < width, -float("inf")).to(tl.float32)
    bits = row.to(tl.int32, bitcast=True)
    ranks = tl.where(row != row, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    best = tl.max(ranks)
    first = tl.min(tl.where(ranks == best, columns, 0x7FFFFFFF))
    tl.store(keys + token * tl.num_programs(1) + tl.program_id(1), best.to(tl.int64) << 32 | (0x7FFFFFFF - first))


@triton.jit
def _best_of_keys(keys, out, parts, BLOCK: tl.constexpr):
    token, part = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tl.store(out + token, 0x7FFFFFFF - (tl.max(tl.load(keys + token * parts + part % parts)) & 0x7FFFFFFF))


def sample(logits: Tensor) -> Tensor:
    """A row is cut into parts, so that one token keeps many SMs busy."""
    tokens, width = logits.shape
    parts = triton.cdiv(width, 4 * _BLOCK)
    keys, out = logits.new_empty((tokens, parts), dtype=torch.int64), logits.new_empty(tokens, dtype=torch.int64)
    _best_of_part[(tokens, parts)](logits, keys, width, 4 * _BLOCK, num_warps=4)
    _best_of_keys[(tokens,)](keys, out, parts, max(64, triton.next_power_of_2(parts)), num_warps=1)
    return out


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rope(
    qkv, rotation, slots, q, keys, values, heads, kv_heads,
    PAGE: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (columns < HALF) & (head < heads + 2 * kv_heads)
    source = qkv + (token * (heads + 2 * kv_heads) + head) * 2 * HALF + columns
    low, high = tl.load(source, inside, 0).to(tl.float32), tl.load(source + HALF, inside, 0).to(tl.float32)
    angles = rotation + token * 2 * HALF + columns
    cos, sin = tl.load(angles, columns < HALF, 0), tl.load(angles + HALF, columns < HALF, 0)
    slot = tl.load(slots + token)
    is_value = head >= heads + kv_heads
    low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)
    target = q + (token * heads + head) * 2 * HALF + columns
    tl.store(target, low, inside & (head < heads))
    tl.store(target + HALF, high, inside & (head < heads))
    kv_head = head - heads - tl.where(is_value, kv_heads, 0)
    entry = tl.where(is_value, values, keys) + ((slot // PAGE * kv_heads + kv_head) * PAGE + slot % PAGE) * 2 * HALF
    tl.store(entry + columns, low, inside & (head >= heads))
    tl.store(entry + HALF + columns, high, inside & (head >= heads))


def rope(qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, all_heads, size), (_, kv_heads, page, _) = qkv.shape, keys.shape
    heads, half = all_heads - 2 * kv_heads, size // 2
    q = qkv.new_empty((tokens, heads, size))
    _rope[(tokens, triton.cdiv(all_heads, 16))](
        qkv, rotation, slots, q, keys, values, heads, kv_heads, page, half, 16, triton.next_power_of_2(half)
    )
    return q, keys, values
