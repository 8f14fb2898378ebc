"""Multi-head latent attention. A token's latent is shared by all heads, so `tp` does not shrink the cache.

Decoding absorbs the key and value projections into the query and the output, and attends over the latent. A prompt
expands the latents to keys and values.
"""

from math import ceil
from typing import ClassVar, Literal

from fabricsim.compute.attention.base import (
    Attention,
    Chunks,
    Kept,
    Ops,
    Rank,
    Share,
    Size,
    Width,
    output,
    window_shape,
)
from fabricsim.compute.ops import ELEMENT_BYTES, Op, activations
from fabricsim.spec.units import Count


class LatentHeads(Attention):
    """The projections, and attention over the whole context."""

    # The part of a key that has no position.
    head_size: Size
    query_rank: Rank = 0
    kv_rank: Width
    rope_size: Size
    value_size: Size
    # A projection of the input that scales the output.
    gate: bool = False

    def _input_columns(self, share: Share) -> int:
        gates = self.heads // share.tp * self.value_size if self.gate else 0
        return self.query_rank + self.kv_rank + self.rope_size + gates

    def parameters(self, share: Share) -> tuple[int, int]:
        heads = self.heads // share.tp
        queries = (self.query_rank or share.hidden) * heads * (self.head_size + self.rope_size)
        expansion = self.kv_rank * heads * (self.head_size + self.value_size)
        return share.hidden * self._input_columns(share) + queries + expansion, heads * self.value_size * share.hidden

    def _absorbed(self, share: Share, tokens: int, core: Ops) -> Ops:
        heads = self.heads // share.tp
        yield "absorb keys", Op("batched_gemm", (heads, tokens, self.kv_rank, self.head_size))
        yield from core
        yield "absorb values", Op("batched_gemm", (heads, tokens, self.value_size, self.kv_rank))

    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        heads, weights = self.heads // share.tp, share.weights
        yield "latents", Op("gemm", (tokens, self._input_columns(share), share.hidden), weights)
        yield "query norm", Op("norm", (tokens, self.query_rank), activations(weights))
        yield "kv norm", Op("norm", (tokens, self.kv_rank), activations(share.cache))
        columns = heads * (self.head_size + self.rope_size)
        yield "queries", Op("gemm", (tokens, columns, self.query_rank or share.hidden), weights)
        yield "rope", Op("rope", (tokens, heads, 1, self.rope_size), share.cache)
        yield from self._absorbed(share, decode_tokens, core)
        yield from output(share, tokens, heads * self.value_size, self.gate)

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        shape = requests, new_tokens, context, self.heads // share.tp, self.kv_rank, self.rope_size
        yield "attention", Op("mla_decode", shape, share.cache)

    def _expanded(self, share: Share, chunks: Chunks, window: int | None = None) -> Ops:
        heads, rows = self.heads // share.tp, sum(map(sum, chunks))
        columns = heads * (self.head_size + self.value_size)
        yield "expand cache", Op("gemm", (rows, columns, self.kv_rank), share.weights)
        sizes = heads, heads, self.head_size + self.rope_size, self.value_size
        yield "prefill attention", Op("prefill_attention", (*window_shape(chunks, window), *sizes), share.cache)


class Latent(LatentHeads):
    kind: Literal["latent"] = "latent"
    # A token sees only the last so many.
    window: Count | None = None

    measured: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return "windowed" if self.window else ""

    def kept(self, share: Share) -> Kept:
        entry_bytes = ceil((self.kv_rank + self.rope_size) * ELEMENT_BYTES[share.cache])
        return Kept(0, entry_bytes, self.window) if self.window else Kept(entry_bytes)

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        return super().decode(share, requests, new_tokens, max(new_tokens, min(context, self.window or context)))

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        return self._expanded(share, chunks, self.window)
