"""The ops that a step is made of, and the least arithmetic and memory traffic that each needs."""

from collections.abc import Callable
from inspect import signature
from math import ceil
from typing import Literal, NamedTuple

Precision = Literal["bf16", "fp8", "fp4"]
# `fp8-block` has a scale for each 1 x 128 activations and each 128 x 128 weights.
OpPrecision = Literal[Precision, "fp8-block"]
# Each set may also use the kernels of those before it.
KernelSet = Literal["unfused", "fused", "megakernel"]
Fp4Format = Literal["nvfp4", "mxfp4", "int4"]

# A scale byte goes with every 16 values, or every 32. Ops count the latter.
FP4_BYTES: dict[Fp4Format, float] = {"nvfp4": 9 / 16, "mxfp4": 17 / 32, "int4": 9 / 16}
ELEMENT_BYTES: dict[OpPrecision, float] = {"bf16": 2, "fp8": 1, "fp8-block": 1, "fp4": FP4_BYTES["mxfp4"]}

# FLOPs, and bytes read and written.
Work = tuple[float, float]


def _gemm(size: float, m: int, n: int, k: int) -> Work:
    return _grouped_gemm(size, 1, m, n, k)


def _batched_gemm(size: float, batch: int, m: int, n: int, k: int) -> Work:
    return _grouped_gemm(size, batch, batch * m, n, k)


def _grouped_gemm(size: float, groups: int, m: int, n: int, k: int) -> Work:
    """`m` rows in all, shared among `groups` matrices."""
    return 2 * m * n * k, (groups * n + m) * k * size + 2 * m * n


def _decode_attention(
    size: float, requests: int, new_tokens: int, context: int, heads: int, kv_heads: int, head_size: int
) -> Work:
    rows = requests * new_tokens * heads
    return 4 * rows * context * head_size, (2 * requests * context * kv_heads * size + 4 * rows) * head_size


def _mla_decode(size: float, requests: int, new_tokens: int, context: int, heads: int, rank: int, rope: int) -> Work:
    columns = requests * new_tokens * heads * (2 * rank + rope)
    return 2 * columns * context, requests * context * (rank + rope) * size + 2 * columns


def _sparse_mla_decode(size: float, tokens: int, chosen: int, heads: int, rank: int, rope: int) -> Work:
    """Each new token reads entries of its own, scattered over the cache."""
    return _mla_decode(size, tokens, 1, chosen, heads, rank, rope)


def _index_scores(size: float, requests: int, new_tokens: int, context: int, heads: int, head_size: int) -> Work:
    """A key has an FP32 scale, and each new token gives it an FP32 score."""
    rows = requests * new_tokens
    keys_bytes = requests * context * (head_size * size + 4)
    return 2 * rows * context * heads * head_size, keys_bytes + rows * (heads * head_size * size + 4 * context)


def _top_k(size: float, tokens: int, context: int, chosen: int) -> Work:
    return 0, 4 * tokens * (context + chosen)


def _convolve(size: float, requests: int, channels: int, taps: int) -> Work:
    """Reads and writes each request's earlier inputs too."""
    return 0, 2 * channels * taps * (2 * requests + 1)


def _state_update(size: float, requests: int, heads: int, key_size: int, value_size: int, state_bytes: int) -> Work:
    return 0, 2 * requests * heads * (key_size * value_size * state_bytes + 2 * (key_size + value_size))


def _prefill_attention(
    size: float, requests: int, new_tokens: int, context: int, heads: int, kv_heads: int, key_size: int, value_size: int
) -> Work:
    """Causal: the new tokens are the last of `context`."""
    columns = requests * (key_size + value_size)
    pairs = new_tokens * (context - (new_tokens - 1) / 2)
    return 2 * columns * heads * pairs, 2 * columns * (new_tokens * heads + context * kv_heads)


def _rope(size: float, tokens: int, heads: int, kv_heads: int, head_size: int) -> Work:
    """Rotates queries and keys, and writes keys and values to the cache."""
    return 0, tokens * head_size * (4 * heads + 2 * kv_heads * (2 + size))


def _rope_attention(size: float, requests: int, tokens: int, heads: int, kv_heads: int, head_size: int) -> Work:
    """RoPE and prefill attention of whole prompts."""
    flops, traffic_bytes = _prefill_attention(size, requests, tokens, tokens, heads, kv_heads, head_size, head_size)
    return flops, traffic_bytes + _rope(size, requests * tokens, heads, kv_heads, head_size)[1]


def _rowwise(other_bytes: int) -> Callable[[float, int, int], Work]:
    def work(size: float, tokens: int, width: int) -> Work:
        return 0, tokens * width * (other_bytes + size)

    return work


def _route(size: float, tokens: int, experts: int, top_k: int) -> Work:
    return 0, tokens * (2 * experts + 16 * top_k)


def _weighted_sum(size: float, tokens: int, copies: int, width: int) -> Work:
    return 0, 2 * tokens * (copies + 1) * width


def _attention_block(
    size: float, requests: int, new_tokens: int, context: int, hidden: int, heads: int, kv_heads: int, head_size: int,
    cache_bytes: int,
) -> Work:  # fmt: skip
    flops, traffic_bytes = _decode_attention(cache_bytes, requests, new_tokens, context, heads, kv_heads, head_size)
    weights = 2 * (heads + kv_heads) * head_size * hidden
    return flops + 2 * requests * new_tokens * weights, traffic_bytes + weights * size


def _mlp_block(size: float, tokens: int, hidden: int, width: int) -> Work:
    return _gemm(size, tokens, 3 * width, hidden)


def _latent_block(
    size: float, requests: int, new_tokens: int, context: int, hidden: int, heads: int, query_rank: int, head_size: int,
    value_size: int, cache_bytes: int,
) -> Work:  # fmt: skip
    """The latent has 512 + 64 values, and the absorbed matrices are BF16."""
    flops, traffic_bytes = _mla_decode(cache_bytes, requests, new_tokens, context, heads, 512, 64)
    weights = hidden * (query_rank + 576 + heads * value_size) + query_rank * heads * (head_size + 64)
    absorbed = 512 * heads * (head_size + value_size)
    return flops + 2 * requests * new_tokens * (weights + absorbed), traffic_bytes + weights * size + 2 * absorbed


def _experts_block(
    size: float, tokens: int, hidden: int, experts: int, top_k: int, shared_width: int, width: int, experts_read: int
) -> Work:
    """Every token goes through every expert that is read."""
    flops, traffic_bytes = _mlp_block(size, tokens, hidden, shared_width + experts_read * width)
    return flops + 2 * tokens * experts * hidden, traffic_bytes + 2 * experts * hidden


# `size` is the bytes of an element at the op's precision: of the operands of a GEMM, of attention's cache, and
# otherwise of the output.
_WORK: dict[str, Callable[..., Work]] = {
    "gemm": _gemm,
    "batched_gemm": _batched_gemm,
    "grouped_gemm": _grouped_gemm,
    "decode_attention": _decode_attention,
    "mla_decode": _mla_decode,
    "sparse_mla_decode": _sparse_mla_decode,
    "index_scores": _index_scores,
    "top_k": _top_k,
    "convolve": _convolve,
    "state_update": _state_update,
    "prefill_attention": _prefill_attention,
    "rope": _rope,
    "norm": _rowwise(2),
    "add_norm": _rowwise(6),
    "swiglu": _rowwise(4),
    "quantize": _rowwise(2),
    "gather": _rowwise(2),
    "sample": _rowwise(0),
    "route": _route,
    "weighted_sum": _weighted_sum,
    "attention_block": _attention_block,
    "mlp_block": _mlp_block,
    "latent_block": _latent_block,
    "experts_block": _experts_block,
    "rope_attention": _rope_attention,
}
DIMENSIONS = {kind: tuple(signature(work).parameters)[1:] for kind, work in _WORK.items()}


class Op(NamedTuple):
    kind: str
    # In the order of DIMENSIONS[kind].
    shape: tuple[int, ...]
    precision: OpPrecision = "bf16"

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(DIMENSIONS[self.kind], self.shape, strict=True))

    def work(self) -> Work:
        return _WORK[self.kind](ELEMENT_BYTES[self.precision], *self.shape)

    def __str__(self) -> str:
        return f"{self.precision} {self.kind}({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"


def activations(weights: Precision) -> Precision:
    """The precision of the rows that such weights multiply."""
    return "bf16" if weights == "bf16" else "fp8"


def elementwise(rows: int, width: int, precision: Precision = "bf16") -> Op:
    """Stands for a kernel that reads BF16 rows and writes them at that precision."""
    return Op("gather", (rows, width), precision)


def copy_of(traffic_bytes: int) -> Op:
    """Stands for a kernel that is bound by memory, and reads and writes so many bytes in all."""
    width = 16384
    return elementwise(ceil(traffic_bytes / (4 * width)), width)
