"""What a fitted kernel's time is made of: a launch, passes over its activations, and three limits that overlap.

It leaves out waves of tiles and a library's switches between kernels, which show as steps of 10 to 20% in a table.
Stored fits give the cost of each term, so a term's amount must never change.
"""

from collections.abc import Mapping
from math import sqrt
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from fabricsim.compute.ops import Precision
from fabricsim.spec.units import ceil_div

Term = Literal["launch", "inputs", "outputs", "memory", "arithmetic", "softmax", "serial"]
Scales = Literal["tensor", "block", "nvfp4", "mxfp4"]
Amount = TypeVar("Amount", float, np.ndarray)

# The shape of each kind of kernel. `experts` is a whole layer's routed experts on one GPU: `weights` is the number
# in one expert, and `tokens` are those of the whole group.
SHAPES = {
    "gemm": ("m", "n", "k"),
    "batched_gemm": ("batch", "m", "n", "k"),
    "decode_attention": ("requests", "new_tokens", "context", "heads", "kv_heads", "head_size"),
    "mla_decode": ("requests", "new_tokens", "context", "heads", "rank", "rope"),
    "prefill_attention": ("requests", "new_tokens", "context", "heads", "kv_heads", "key_size", "value_size"),
    "experts": ("experts_read", "rows", "tokens", "hidden", "weights"),
}
# Tensor cores take the queries of one KV head this many at a time.
_QUERY_TILE = 64


class NumberFormat(NamedTuple):
    precision: Precision
    # What shares a scale.
    scales: Scales
    # The precision of its products, which is wider where weights are unpacked.
    computes: Precision
    element_bytes: float


FORMATS = {
    "bf16": NumberFormat("bf16", "tensor", "bf16", 2),
    "fp8": NumberFormat("fp8", "tensor", "fp8", 1),
    "fp8_block": NumberFormat("fp8", "block", "fp8", 1),
    "nvfp4": NumberFormat("fp4", "nvfp4", "fp4", 4.5 / 8),
    "mxfp4": NumberFormat("fp4", "mxfp4", "fp4", 4.25 / 8),
    "w4a8": NumberFormat("fp4", "mxfp4", "fp8", 4.25 / 8),
    "w4a16": NumberFormat("fp4", "mxfp4", "bf16", 4.25 / 8),
}


def _gemm(size: float, m: int, n: int, k: int) -> dict[Term, float]:
    """However few the tiles, each walks all of `k`."""
    return _batched_gemm(size, 1, m, n, k) | {"serial": k, "inputs": m * k}


def _batched_gemm(size: float, batch: int, m: int, n: int, k: int) -> dict[Term, float]:
    memory = batch * ((m + n) * k * size + 2 * m * n)
    return {"memory": memory, "arithmetic": 2 * batch * m * n * k, "outputs": batch * m * n}


def _decode(caches: int, queries: int, context: int, entry_bytes: float, key: int, value: int) -> dict[Term, float]:
    """A context is cut into pieces that are then merged, which is quickest with about its square root of them."""
    tiled = ceil_div(queries, _QUERY_TILE) * _QUERY_TILE
    return {
        "memory": caches * context * entry_bytes,
        "arithmetic": 2 * caches * tiled * context * (key + value),
        "serial": sqrt(context),
        "outputs": caches * queries * value,
    }


def _decode_attention(
    size: float, requests: int, new_tokens: int, context: int, heads: int, kv_heads: int, head_size: int
) -> dict[Term, float]:
    queries = ceil_div(new_tokens * heads, kv_heads)
    return _decode(requests * kv_heads, queries, context, 2 * head_size * size, head_size, head_size)


def _mla_decode(
    size: float, requests: int, new_tokens: int, context: int, heads: int, rank: int, rope: int
) -> dict[Term, float]:
    return _decode(requests, new_tokens * heads, context, (rank + rope) * size, rank + rope, rank)


def _prefill_attention(
    size: float, requests: int, new_tokens: int, context: int, heads: int, kv_heads: int, key_size: int, value_size: int
) -> dict[Term, float]:
    """Causal, with half a tile of keys wasted on the diagonal. The last tile of queries walks the whole context."""
    pairs = requests * heads * new_tokens * (context - (new_tokens - 1) / 2 + _QUERY_TILE)
    return {
        "inputs": requests * (key_size + value_size) * (new_tokens * heads + context * kv_heads),
        "arithmetic": 2 * pairs * (key_size + value_size),
        "softmax": pairs,
        "serial": context,
    }


def _experts(size: float, experts_read: int, rows: int, tokens: int, hidden: int, weights: int) -> dict[Term, float]:
    return {
        "memory": experts_read * weights * size,
        "arithmetic": 2 * rows * weights,
        "inputs": tokens * hidden,
        "outputs": rows * hidden,
    }


_AMOUNTS = {
    "gemm": _gemm,
    "batched_gemm": _batched_gemm,
    "decode_attention": _decode_attention,
    "mla_decode": _mla_decode,
    "prefill_attention": _prefill_attention,
    "experts": _experts,
}


def amounts(kind: str, number_format: str, shape: tuple[int, ...]) -> dict[Term, float]:
    """Bytes for `memory`, FLOPs for `arithmetic`, scores for `softmax`, and elements for `inputs` and `outputs`."""
    return {"launch": 1, **_AMOUNTS[kind](FORMATS[number_format].element_bytes, *shape)}  # type: ignore[operator]


def total(parts: Mapping[Term, Amount], overlap: float) -> Amount:
    """With an `overlap` of 1 the three limits add, and as it grows only the longest counts.

    Expert kernels fall below 1: between the two limits, their small tiles both read weights again and waste FLOPs.
    """
    memory, arithmetic, serial = (
        parts.get("memory", 0),
        parts["arithmetic"] + parts.get("softmax", 0),
        parts.get("serial", 0),
    )
    passes = parts["launch"] + parts.get("inputs", 0) + parts.get("outputs", 0)
    return passes + (memory**overlap + arithmetic**overlap + serial**overlap) ** (1 / overlap)  # type: ignore[no-any-return]
