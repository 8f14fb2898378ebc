"""Every op in plain PyTorch, a kernel for each step. On float32 operands these are also the references.

Their signatures are the ones that any other implementation of the op must have.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
NORM_EPSILON = 1e-5
# Prefill takes queries in blocks of at most this many scores.
_MAX_SCORES = 2**28


def quantize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 activations have a static scale, which the GEMM applies."""
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def gemm(x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor | None) -> Tensor:
    """x [m, k], weight [n, k]. FP8 operands come with one scale each, and give BF16."""
    if x.dtype == FP8:
        return torch._scaled_mm(x, weight.T, x_scale, weight_scale, out_dtype=torch.bfloat16, use_fast_accum=True)
    out = x @ weight.T
    return out if x_scale is None else out * (x_scale * weight_scale)


def batched_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """x [batch, m, k], weight [batch, n, k]."""
    return torch.bmm(x, weight.mT)


def grouped_gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor | None, ends: Tensor, rows: tuple[int, ...]
) -> Tensor:
    """x [m, k] sorted by group, weight [groups, n, k]. `ends` on the device is the running sum of `rows`."""
    return torch.cat([gemm(part, weight[group], x_scale, weight_scale) for group, part in enumerate(x.split(rows))])


def norm(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    wide = x.float()
    return quantize((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPSILON)).to(x) * weight, dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    total = x + residual
    return norm(total, weight, dtype), total


def swiglu(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x [tokens, 2 * width], gates first."""
    gate, up = x.chunk(2, dim=-1)
    return quantize(torch.nn.functional.silu(gate) * up, dtype)


def rope(qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rotated queries and both caches, to which it has added the tokens at `slots`.

    qkv [tokens, heads + 2 * kv_heads, size]; rotation [tokens, size], cosines first;
    keys and values [pages, kv_heads, page, size].
    """
    _, kv_heads, page, _ = keys.shape
    cos, sin = rotation.to(qkv)[:, None].chunk(2, dim=-1)
    low, high = qkv[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    for cache, new in ((keys, rotated[:, -kv_heads:]), (values, qkv[:, -kv_heads:])):
        # As bytes, since PyTorch cannot index FP8 tensors everywhere.
        cache.view(torch.uint8)[slots // page, :, slots % page] = quantize(new, cache.dtype).view(torch.uint8)
    return rotated[:, :-kv_heads].contiguous(), keys, values


def sample(logits: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's experts, best first: their weights, the rows of its copies once sorted by expert, and `ends`."""
    best, experts = logits.float().topk(top_k, dim=-1)
    ordered, order = experts.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(ordered, torch.arange(logits.shape[1], device=order.device), right=True)
    return best.softmax(dim=-1), places.view_as(experts).int(), ends.int()


def gather(x: Tensor, sources: Tensor, dtype: torch.dtype) -> Tensor:
    return quantize(x.index_select(0, sources), dtype)


def weighted_sum(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, its rows `places` [tokens, copies] of x times `weights`."""
    return (x.index_select(0, places.flatten()).unflatten(0, places.shape) * weights.to(x)[..., None]).sum(dim=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """q [batch, tokens, heads, size]; k, v [batch, kv_heads, context, size]; `visible` keys [batch or 1, tokens]."""
    tokens, kv_heads = q.shape[1], k.shape[1]
    rows = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    scores = (rows * scale @ k.mT).unflatten(2, (tokens, -1))
    scores.masked_fill_(torch.arange(k.shape[2], device=q.device) >= visible[:, None, :, None, None], -torch.inf)
    return (scores.softmax(dim=-1).flatten(2, 3) @ v).unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)


def _read_pages(cache: Tensor, page_table: Tensor, dtype: torch.dtype) -> Tensor:
    # Eight bytes at a time, and straight into the order that the products read.
    kv_heads = torch.arange(cache.shape[1], device=cache.device)[:, None]
    return cache.view(torch.int64)[page_table[:, None], kv_heads].view(cache.dtype).flatten(2, 3).to(dtype)


def _visible(q: Tensor, ends: Tensor) -> Tensor:
    return ends[:, None] + torch.arange(1 - q.shape[1], 1, device=q.device)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    """q [requests, new_tokens, heads, size] over caches as in `rope`. `lengths` include the new tokens."""
    k, v = (_read_pages(cache, page_table, q.dtype) for cache in (keys, values))
    return _attend(q, k, v, _visible(q, lengths), q.shape[-1] ** -0.5)


def mla_decode(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, host_lengths: tuple[int, ...], rank: int
) -> Tensor:
    """q [requests, new_tokens, heads, rank + rope] over cache [pages, page, rank + rope]."""
    latents = _read_pages(cache[:, None], page_table, q.dtype)
    return _attend(q, latents, latents[..., :rank], _visible(q, lengths), q.shape[-1] ** -0.5)


def prefill_attention(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """Causal. Operands are [requests, tokens, heads, size]; the products may be made in `dtype`."""
    requests, tokens, heads, size = q.shape
    past, block = k.shape[1] - tokens, max(1, _MAX_SCORES // (requests * heads * k.shape[1]))
    k, v, parts = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous(), []
    for start in range(0, tokens, block):
        end = past + min(tokens, start + block)
        visible = torch.arange(past + start + 1, end + 1, device=q.device)[None]
        parts.append(_attend(q[:, start : start + block], k[:, :, :end], v[:, :, :end], visible, size**-0.5))
    return torch.cat(parts, dim=1)


def _project(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    return gemm(quantize(x, weight.dtype), weight, None if scale is None else torch.ones_like(scale), scale)


def attention_block(
    x: Tensor, residual: Tensor, gain: Tensor, qkv: Tensor, qkv_scale: Tensor | None, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """From the norm to the output projection. Returns that, the sum of x and the residual, and both caches."""
    normed, total = add_norm(x, residual, gain, x.dtype)
    (tokens, size), page = rotation.shape, keys.shape[2]
    positions = lengths[:, None] + torch.arange(-tokens // len(lengths), 0, device=x.device)
    slots = (page_table.gather(1, positions // page) * page + positions % page).flatten()
    q, keys, values = rope(_project(normed, qkv, qkv_scale).view(tokens, -1, size), rotation, slots, keys, values)
    attended = decode_attention(q.unflatten(0, positions.shape), keys, values, page_table, lengths)
    return _project(attended.reshape(tokens, -1), out, out_scale), total, keys, values


def mlp_block(
    x: Tensor, residual: Tensor, gain: Tensor, up: Tensor, up_scale: Tensor | None, down: Tensor,
    down_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From the norm to the down projection. Returns that, and the sum of x and the residual."""
    normed, total = add_norm(x, residual, gain, x.dtype)
    return _project(swiglu(_project(normed, up, up_scale), x.dtype), down, down_scale), total
