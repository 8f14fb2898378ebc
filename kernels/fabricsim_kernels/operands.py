"""Random operands for an op, in the order that its implementations take them. The first is the activation."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricsim.compute.block_scales import BLOCK
from fabricsim.compute.fusion import LATENT_RANK, LATENT_ROPE
from fabricsim.compute.ops import Op, OpPrecision
from fabricsim.compute.routing.popularity import lognormal_popularity
from fabricsim_kernels.layer.plain import FP8, FP8_MAX, add_norm

PAGE = 64
# The deviation of log popularity among a GPU's experts, unless their shares are given. It is DeepSeek-R1's.
USUAL_SKEW = 0.8

Operands = tuple[Any, ...]


class _Maker:
    """A method for each kind of op, which takes the op's shape."""

    def __init__(self, precision: OpPrecision, device: torch.device, shares: tuple[float, ...] = ()) -> None:
        self.dtype, self.device = torch.bfloat16 if precision == "bf16" else FP8, device
        self.in_blocks, self.shares = precision == "fp8-block", shares

    def _random(self, *shape: int, dtype: torch.dtype = torch.bfloat16, deviation: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(0, deviation).to(dtype)

    def _order(self, *shape: int) -> Tensor:
        return torch.randperm(int(np.prod(shape)), dtype=torch.int32, device=self.device).view(shape)

    def gemm(self, m: int, *weight_shape: int) -> Operands:
        """Outputs keep a deviation of 1, so that ops can feed each other."""
        k = weight_shape[-1]
        x = self._random(m, k, dtype=self.dtype)
        if self.dtype != FP8:
            return x, self._random(*weight_shape, deviation=k**-0.5), None, None
        if self.in_blocks:
            # Values fill FP8's range, as those of the op before will.
            x = self._random(m, k, deviation=BLOCK).clamp(-FP8_MAX, FP8_MAX).to(FP8)
            blocks = *weight_shape[:-2], ceil(weight_shape[-2] / BLOCK), k // BLOCK
            x_scales, weight_scales = (0.5 + torch.rand(n, device=self.device) for n in ((k // BLOCK, m), blocks))
            return x, self._random(*weight_shape, dtype=FP8), x_scales / BLOCK, weight_scales * k**-0.5
        scales = (torch.full((), scale, device=self.device) for scale in (1.0, k**-0.5))
        return x, self._random(*weight_shape, dtype=FP8), *scales

    def batched_gemm(self, batch: int, m: int, n: int, k: int) -> Operands:
        return self._random(batch, m, k), self._random(batch, n, k, deviation=k**-0.5)

    def grouped_gemm(self, groups: int, m: int, n: int, k: int) -> Operands:
        """Every group has a row, and the rest fall by popularity."""
        drawn = self.shares if len(self.shares) == groups else lognormal_popularity(USUAL_SKEW, 1, groups, 1, m)[0]
        shares = np.array(drawn, np.float64)
        rows = 1 + np.random.default_rng(0).multinomial(m - groups, shares / shares.sum())
        ends = torch.tensor(rows.cumsum(), dtype=torch.int32, device=self.device)
        return *self.gemm(m, groups, n, k), ends, tuple(rows.tolist())

    def _pages(self, requests: int, context: int) -> tuple[Tensor, Tensor]:
        lengths = torch.full((requests,), context, dtype=torch.int32, device=self.device)
        return self._order(requests, ceil(context / PAGE)), lengths

    def decode_attention(self, requests: int, new: int, context: int, heads: int, kv_heads: int, size: int) -> Operands:
        table, lengths = self._pages(requests, context)
        caches = (self._random(table.numel(), kv_heads, PAGE, size, dtype=self.dtype) for _ in range(2))
        return self._random(requests, new, heads, size), *caches, table, lengths

    def mla_decode(self, requests: int, new: int, context: int, heads: int, rank: int, rope: int) -> Operands:
        table, lengths = self._pages(requests, context)
        cache = self._random(table.numel(), PAGE, rank + rope, dtype=self.dtype)
        return self._random(requests, new, heads, rank + rope), cache, table, lengths, (context,) * requests, rank

    def sparse_mla_decode(self, tokens: int, chosen: int, heads: int, rank: int, rope: int) -> Operands:
        cache = self._random(ceil(tokens * chosen / PAGE), PAGE, rank + rope, dtype=self.dtype)
        return self._random(tokens, 1, heads, rank + rope), cache, self._order(tokens, chosen), rank

    def index_scores(self, requests: int, new: int, context: int, heads: int, size: int) -> Operands:
        table, lengths = self._pages(requests, context)
        q, keys = (
            self._random(*rows, size, dtype=self.dtype) for rows in ((requests, new, heads), (table.numel(), PAGE))
        )
        weights, scales = (
            self._random(requests, new, heads).float(),
            0.5 + torch.rand(keys.shape[:2], device=self.device),
        )
        return q, weights, keys, scales, table, lengths, context - new + 1

    def top_k(self, tokens: int, context: int, chosen: int) -> Operands:
        """Scores are a normal distribution's quantiles: with ties, there would be no single right answer."""
        table, lengths = self._pages(tokens, context)
        ranks = torch.rand(tokens, 1, table.shape[1] * PAGE, device=self.device).argsort()
        return torch.special.ndtri((ranks + 0.5) / ranks.shape[-1]), table, lengths, chosen

    def convolve(self, requests: int, channels: int, taps: int) -> Operands:
        weight, history = self._random(taps, channels, deviation=taps**-0.5), self._random(requests, taps - 1, channels)
        return self._random(requests, channels), weight, history, self._order(requests)

    def state_update(self, requests: int, heads: int, key_size: int, value_size: int, state_bytes: int) -> Operands:
        v, q, k = (self._random(requests, heads, size) for size in (value_size, key_size, key_size))
        decay, beta = (torch.rand(requests, heads, device=self.device) for _ in range(2))
        dtype = torch.float32 if state_bytes == 4 else torch.bfloat16
        return v, q, k, -decay, beta, self._random(*q.shape, value_size, dtype=dtype), self._order(requests)

    def prefill_attention(
        self, requests: int, new: int, context: int, heads: int, kv_heads: int, key_size: int, value_size: int
    ) -> Operands:
        k, v = (self._random(requests, context, kv_heads, size) for size in (key_size, value_size))
        return self._random(requests, new, heads, key_size), k, v, self.dtype

    def rope(self, tokens: int, heads: int, kv_heads: int, size: int) -> Operands:
        angles = 2 * torch.pi * torch.rand(tokens, size // 2, device=self.device)
        caches = (self._random(ceil(tokens / PAGE), kv_heads, PAGE, size, dtype=self.dtype) for _ in range(2))
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        return self._random(tokens, heads + 2 * kv_heads, size), rotation, self._order(tokens).long(), *caches

    def rope_attention(self, requests: int, tokens: int, heads: int, kv_heads: int, size: int) -> Operands:
        qkv, *others = self.rope(requests * tokens, heads, kv_heads, size)
        return qkv.unflatten(0, (requests, tokens)), *others

    def norm(self, tokens: int, width: int) -> Operands:
        return self._random(tokens, width), self._random(width), self.dtype

    def add_norm(self, tokens: int, width: int) -> Operands:
        return self._random(tokens, width), *self.norm(tokens, width)

    def swiglu(self, tokens: int, width: int) -> Operands:
        return self._random(tokens, 2 * width), self.dtype

    def quantize(self, tokens: int, width: int) -> Operands:
        return self._random(tokens, width), self.dtype

    def gather(self, tokens: int, width: int) -> Operands:
        return self._random(tokens, width), self._order(tokens), self.dtype

    def sample(self, tokens: int, width: int) -> Operands:
        return (self._random(tokens, width),)

    def route(self, tokens: int, experts: int, top_k: int) -> Operands:
        # Consecutive BF16 numbers down from 4: with ties, there would be no single right answer.
        ranks = torch.rand(tokens, experts, device=self.device).argsort(dim=1)
        return (0x4080 - ranks).to(torch.int16).view(torch.bfloat16), top_k

    def weighted_sum(self, tokens: int, copies: int, width: int) -> Operands:
        weights = torch.rand(tokens, copies, device=self.device)
        return self._random(tokens * copies, width), self._order(tokens, copies), weights

    def _matrix(self, *shape: int) -> Operands:
        """The weights and their scale."""
        return self.gemm(1, *shape)[1::2]

    def attention_block(
        self, requests: int, new: int, context: int, hidden: int, heads: int, kv_heads: int, size: int, cache_bytes: int
    ) -> Operands:
        cached = _Maker("fp8" if cache_bytes == 1 else "bf16", self.device)
        matrices = *self._matrix((heads + 2 * kv_heads) * size, hidden), *self._matrix(hidden, heads * size)
        rotation = self.rope(requests * new, 1, 1, size)[1]
        paged = cached.decode_attention(requests, new, context, heads, kv_heads, size)[1:]
        return *self.add_norm(requests * new, hidden)[:3], *matrices, rotation, *paged

    def mlp_block(self, tokens: int, hidden: int, width: int) -> Operands:
        return *self.add_norm(tokens, hidden)[:3], *self._matrix(2 * width, hidden), *self._matrix(hidden, width)

    def latent_block(
        self, requests: int, new: int, context: int, hidden: int, heads: int, query_rank: int, head_size: int,
        value_size: int, cache_bytes: int,
    ) -> Operands:  # fmt: skip
        rank, rope = LATENT_RANK, LATENT_ROPE
        cached = _Maker("fp8" if cache_bytes == 1 else "bf16", self.device)
        return (
            *self.add_norm(requests * new, hidden)[:3],
            *self._matrix(query_rank + rank + rope, hidden),
            self._random(query_rank),
            *self._matrix(heads * (head_size + rope), query_rank),
            self._random(rank),
            self._random(heads, rank, head_size, deviation=rank**-0.5),
            self._random(heads, value_size, rank, deviation=rank**-0.5),
            *self._matrix(hidden, heads * value_size),
            self.rope(requests * new, 1, 1, rope)[1],
            *cached.mla_decode(requests, new, context, 1, rank, rope)[1:4],
        )

    def _router(self, normed: Tensor, experts: int, top_k: int, read: int) -> Tensor:
        """It gives each of the first `read` experts a token, and makes every pick by a wide margin."""
        tokens, first = len(normed), torch.arange(read)
        draws = torch.rand(tokens, experts)
        draws[first % tokens, first] += 1
        logits = (torch.rand(tokens, experts) - 0.5).scatter(
            1, draws.topk(top_k).indices, 2 + 2 * torch.rand(tokens, top_k)
        )
        mix = torch.linalg.solve((normed @ normed.T).cpu(), logits)
        router: Tensor = mix.T.to(self.device) @ normed
        return router.bfloat16()

    def experts_block(
        self, tokens: int, hidden: int, experts: int, top_k: int, shared_width: int, width: int, read: int
    ) -> Operands:
        """The residual outweighs x, so that the picks stay the same when another op's result stands in for that."""
        x, residual, gain = (
            self._random(tokens, hidden),
            self._random(tokens, hidden, deviation=8),
            self._random(hidden),
        )
        router = self._router(add_norm(x.float(), residual, gain, torch.float32)[0], experts, top_k, read)
        routed = *self._matrix(read, 2 * width, hidden), *self._matrix(read, hidden, width)
        shared = self.mlp_block(1, hidden, shared_width)[3:] if shared_width else (None,) * 4
        return x, residual, gain, router, top_k, *routed, *shared


def make_operands(op: Op, device: torch.device, shares: tuple[float, ...] = ()) -> Operands:
    """`shares` are those of a grouped GEMM's rows, if it has as many groups."""
    operands: Operands = getattr(_Maker(op.precision, device, shares), op.kind)(*op.shape)
    return operands


def in_float32(operands: Operands) -> Operands:
    def widen(operand: Any) -> Any:
        if isinstance(operand, Tensor) and operand.is_floating_point():
            return operand.to(torch.float32, copy=True)
        return torch.float32 if isinstance(operand, torch.dtype) else operand

    return tuple(map(widen, operands))


def with_own_weights(operands: Operands) -> Operands:
    """The same activation, and a copy of the rest."""
    return operands[0], *(operand.clone() if isinstance(operand, Tensor) else operand for operand in operands[1:])


def weight_bytes(operands: Operands) -> int:
    return sum(operand.nbytes for operand in operands[1:] if isinstance(operand, Tensor))
