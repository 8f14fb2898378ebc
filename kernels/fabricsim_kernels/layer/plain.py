"""Every op in plain PyTorch, a kernel for each step. On float32 operands these are also the references.

Their signatures are the ones that any other implementation of the op must have.
"""

import torch
from torch import Tensor

from fabricsim.compute.block_scales import BLOCK
from fabricsim_kernels.layer import delta

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
NORM_EPSILON = 1e-5
# Prefill takes queries in blocks of at most this many scores.
_MAX_SCORES = 2**28


def quantize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 activations have a static scale, which the GEMM applies."""
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def widened(weight: Tensor, scales: Tensor) -> Tensor:
    """In float32, from a scale for each 128 x 128."""
    scales = scales.repeat_interleave(BLOCK, -2)[..., : weight.shape[-2], :]
    return weight.float() * scales.repeat_interleave(BLOCK, -1)


def gemm(x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor | None) -> Tensor:
    """x [m, k], weight [n, k]. FP8 operands give BF16.

    They come with one scale each, or with block scales: [k / 128, m] and [n / 128 rounded up, k / 128].
    """
    if x_scale is not None and weight_scale is not None and weight_scale.dim():
        out = (x.float() * x_scale.T.repeat_interleave(BLOCK, 1)) @ widened(weight, weight_scale).T
        return out.bfloat16() if x.dtype == FP8 else out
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
    if x_scale is not None and weight_scale is not None and weight_scale.dim():
        return torch.cat(list(map(gemm, x.split(rows), weight, x_scale.split(rows, dim=1), weight_scale)))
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


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (cos, sin), (low, high) = rotation.to(heads)[:, None].chunk(2, dim=-1), heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def rope(qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rotated queries and both caches, to which it has added the tokens at `slots`.

    qkv [tokens, heads + 2 * kv_heads, size]; rotation [tokens, size], cosines first;
    keys and values [pages, kv_heads, page, size].
    """
    _, kv_heads, page, _ = keys.shape
    rotated = _rotate(qkv[:, :-kv_heads], rotation)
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


def sparse_mla_decode(q: Tensor, cache: Tensor, slots: Tensor, rank: int) -> Tensor:
    """q [tokens, 1, heads, rank + rope] over each token's `slots` of the cache, given as page * 64 + place."""
    latents = cache.flatten(0, 1).view(torch.int64)[slots].view(cache.dtype).to(q.dtype)[:, None]
    return (q * q.shape[-1] ** -0.5 @ latents.mT).softmax(dim=-1) @ latents[..., :rank]


def index_scores(
    q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor, page_table: Tensor, lengths: Tensor, shared: int
) -> Tensor:
    """As `mla.indexer.score`, for the first `shared` tokens of the context, which every new token sees."""
    dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    products = q.to(dtype) @ _read_pages(keys[:, None], page_table, dtype).mT
    scores = (weights.to(dtype)[:, :, None] @ products.relu_())[:, :, 0] * key_scales[page_table].flatten(1)[:, None]
    return scores[..., :shared]


def top_k(scores: Tensor, page_table: Tensor, lengths: Tensor, count: int) -> Tensor:
    """As `mla.indexer.choose`, for scores [tokens, 1, 64 x the table's width] and contexts longer than `count`."""
    page, places = scores.shape[-1] // page_table.shape[1], torch.arange(scores.shape[-1], device=scores.device)
    seen = scores[:, 0].masked_fill(places >= lengths[:, None], -torch.inf)
    tokens = seen.topk(count, sorted=False).indices.sort().values
    return (page_table.gather(1, tokens // page) * page + tokens % page).int()


def convolve(x: Tensor, weight: Tensor, history: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """As `layer.delta.convolve`. Returns the history too."""
    inputs = torch.cat([history[slots], x[:, None]], dim=1)
    history[slots] = inputs[:, 1:]
    return torch.nn.functional.silu((inputs * weight).sum(dim=1)), history


def state_update(
    v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """As `layer.delta.gated_delta`. Returns the state too."""
    out, updated = delta.reference(q, k, v, log_decay, beta, state[slots])
    state[slots] = updated.to(state.dtype)
    return out.to(v.dtype), state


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


def rope_attention(
    qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`rope` and `prefill_attention` of whole prompts, with qkv [requests, tokens, heads + 2 * kv_heads, size]."""
    kv_heads = keys.shape[1]
    q, keys, values = rope(qkv.flatten(0, 1), rotation, slots, keys, values)
    k = _rotate(qkv.flatten(0, 1)[:, -2 * kv_heads : -kv_heads], rotation)
    q, k = (heads.unflatten(0, qkv.shape[:2]) for heads in (q, k))
    return prefill_attention(q, k, qkv[:, :, -kv_heads:], keys.dtype), keys, values


def _new_slots(tokens: int, page: int, page_table: Tensor, lengths: Tensor) -> Tensor:
    """[requests, new tokens]"""
    positions = lengths[:, None] + torch.arange(-tokens // len(lengths), 0, device=lengths.device)
    return page_table.gather(1, positions // page) * page + positions % page


def _project(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    if scale is not None and scale.dim():
        return x @ widened(weight, scale).to(x).T
    return gemm(quantize(x, weight.dtype), weight, None if scale is None else torch.ones_like(scale), scale)


def attention_block(
    x: Tensor, residual: Tensor, gain: Tensor, qkv: Tensor, qkv_scale: Tensor | None, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """From the norm to the output projection. Returns that, the sum of x and the residual, and both caches."""
    normed, total = add_norm(x, residual, gain, x.dtype)
    tokens, size = rotation.shape
    slots = _new_slots(tokens, keys.shape[2], page_table, lengths)
    heads = _project(normed, qkv, qkv_scale).view(tokens, -1, size)
    q, keys, values = rope(heads, rotation, slots.flatten(), keys, values)
    attended = decode_attention(q.unflatten(0, slots.shape), keys, values, page_table, lengths)
    return _project(attended.reshape(tokens, -1), out, out_scale), total, keys, values


def _mlp(x: Tensor, up: Tensor, up_scale: Tensor | None, down: Tensor, down_scale: Tensor | None) -> Tensor:
    return _project(swiglu(_project(x, up, up_scale), x.dtype), down, down_scale)


def mlp_block(
    x: Tensor, residual: Tensor, gain: Tensor, up: Tensor, up_scale: Tensor | None, down: Tensor,
    down_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From the norm to the down projection. Returns that, and the sum of x and the residual."""
    normed, total = add_norm(x, residual, gain, x.dtype)
    return _mlp(normed, up, up_scale, down, down_scale), total


def latent_block(
    x: Tensor, residual: Tensor, gain: Tensor, latents: Tensor, latents_scale: Tensor | None, query_gain: Tensor,
    queries: Tensor, queries_scale: Tensor | None, kv_gain: Tensor, keys: Tensor, values: Tensor, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """MLA from the norm to the output projection. Returns that, the sum of x and the residual, and the cache.

    `latents` gives the queries' latent and then a cache entry. keys is [heads, rank, head size], and values
    [heads, value size, rank].
    """
    normed, total = add_norm(x, residual, gain, x.dtype)
    (tokens, rope_size), (heads, rank, head_size) = rotation.shape, keys.shape
    query, latent, position = _project(normed, latents, latents_scale).split([len(query_gain), rank, rope_size], dim=1)
    entries = torch.cat([norm(latent, kv_gain, x.dtype), _rotate(position[:, None], rotation)[:, 0]], dim=1)
    slots = _new_slots(tokens, cache.shape[1], page_table, lengths)
    cache.view(torch.uint8).flatten(0, 1)[slots.flatten()] = quantize(entries, cache.dtype).view(torch.uint8)
    q = _project(norm(query, query_gain, x.dtype), queries, queries_scale).view(tokens, heads, -1)
    q = torch.cat([torch.einsum("thd,hrd->thr", q[..., :head_size], keys), _rotate(q[..., head_size:], rotation)], -1)
    q, cached = q.unflatten(0, slots.shape), _read_pages(cache[:, None], page_table, x.dtype)
    attended = _attend(q, cached, cached[..., :rank], _visible(q, lengths), (head_size + rope_size) ** -0.5)
    return (
        _project(torch.einsum("thr,hvr->thv", attended.flatten(0, 1), values).flatten(1), out, out_scale),
        total,
        cache,
    )


def experts_block(
    x: Tensor, residual: Tensor, gain: Tensor, router: Tensor, top_k: int, up: Tensor, up_scale: Tensor | None,
    down: Tensor, down_scale: Tensor | None, shared_up: Tensor | None, shared_up_scale: Tensor | None,
    shared_down: Tensor | None, shared_down_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From the norm to the weighted sum, on the GPU that has the router's first experts. Returns as `mlp_block`."""
    normed, total = add_norm(x, residual, gain, x.dtype)
    logits = normed.float() @ router.float().T
    best, picks = logits.topk(top_k)
    gates, out = torch.zeros_like(logits).scatter(1, picks, best.softmax(-1)), torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(up)):
        scales = [scale if scale is None or not scale.dim() else scale[expert] for scale in (up_scale, down_scale)]
        out += gates[:, expert, None] * _mlp(normed, up[expert], scales[0], down[expert], scales[1])
    if shared_up is not None and shared_down is not None:
        out += _mlp(normed, shared_up, shared_up_scale, shared_down, shared_down_scale)
    return out.to(x), total
