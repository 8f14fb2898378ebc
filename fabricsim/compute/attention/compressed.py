"""DeepSeek-V4's attention: over a window of single tokens, and one entry for every `ratio` tokens of the context.

An entry is both key and value for all heads, so `tp` does not shrink the cache. Every GPU runs the whole compressor
and indexer. Omits the fewer than `ratio` rows that wait to be compressed.
"""

from math import ceil
from typing import Literal, Self

from pydantic import model_validator

from fabricsim.compute.attention.base import (
    Attention,
    Chunks,
    Kept,
    Ops,
    Rank,
    Share,
    Size,
    Width,
    mean_seen,
    new_tokens_of,
    output,
)
from fabricsim.compute.attention.indexer import (
    Indexer,
    choose,
    choose_entries,
    decode_over_chosen,
    mean_entries,
    prefill_over_latents,
)
from fabricsim.compute.ops import ELEMENT_BYTES, Op, activations, elementwise
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.units import ceil_div


class Compressed(Attention):
    kind: Literal["compressed"]
    # Of an entry, its rotary part included.
    head_size: Size
    rope_size: Size
    query_rank: Width
    # Each group of heads is projected to `out_rank` columns, and all of those to the hidden size.
    out_groups: Size
    out_rank: Width
    window: Width
    # 0: the layer has its window alone.
    ratio: Rank = 0
    # With these, a token reads only `top_k` entries, and each entry also covers the tokens of the one before.
    indexer: Indexer | None = None
    top_k: Width | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.out_groups:
            raise KeyProblem("out_groups", f"must divide the {self.heads} heads")
        if self.rope_size > self.head_size:
            raise KeyProblem("rope_size", f"is part of `head_size`, so at most {self.head_size}")
        if bool(self.indexer) != bool(self.top_k) or (self.indexer and not self.ratio):
            raise KeyProblem("indexer", "goes with `top_k` and a `ratio`; give all three")
        return self

    @property
    def label(self) -> str:
        return f"compressed 1:{self.ratio}" if self.ratio else "windowed"

    @property
    def _compressor_columns(self) -> int:
        """A value and a weight for each element of an entry."""
        if self.indexer:
            return 4 * (self.head_size + self.indexer.head_size)
        return 2 * self.head_size if self.ratio else 0

    def _matrices(self, share: Share) -> dict[str, tuple[int, int]]:
        index_heads, index_size = (self.indexer.heads, self.indexer.head_size) if self.indexer else (0, 0)
        return {
            "latents": (self.query_rank + self.head_size, share.hidden),
            "compressor": (self._compressor_columns + index_heads, share.hidden),
            "queries": (self.heads // share.tp * self.head_size, self.query_rank),
            "index queries": (index_heads * index_size, self.query_rank),
        }

    def _groups(self, share: Share) -> tuple[int, int]:
        """A GPU's groups, and the columns of each."""
        groups = ceil_div(self.out_groups, share.tp)
        return groups, ceil_div(self.heads // share.tp * self.head_size, groups)

    def parameters(self, share: Share) -> tuple[int, int]:
        groups, columns = self._groups(share)
        return sum(n * k for n, k in self._matrices(share).values()), groups * self.out_rank * (columns + share.hidden)

    def kept(self, share: Share) -> Kept:
        # The rotary part stays BF16. The rest, if narrower, has a scale byte for every 64 values, padded to 8.
        values = self.head_size - self.rope_size
        entry_bytes = ceil(values * ELEMENT_BYTES[share.cache]) + 2 * self.rope_size
        if share.cache != "bf16":
            entry_bytes += 8 * ceil_div(values, 8 * 64)
        key_bytes = self.indexer.fp8_key_bytes if self.indexer else 0
        return Kept((entry_bytes + key_bytes) / self.ratio if self.ratio else 0, entry_bytes, self.window)

    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        for name, sizes in self._matrices(share).items():
            yield name, Op("gemm", (tokens, *sizes), share.weights)
        yield "query norm", Op("norm", (tokens, self.query_rank), activations(share.weights))
        yield "compress", elementwise(tokens, self._compressor_columns, activations(share.cache))
        yield "rope", Op("rope", (tokens, self.heads // share.tp, 1, self.rope_size), share.cache)
        yield from core
        groups, columns = self._groups(share)
        # As one matrix, the groups have the same weights and arithmetic.
        yield "group out", Op("gemm", (tokens, self.out_rank, groups * columns), share.out_weights)
        yield from output(share, tokens, groups * self.out_rank)

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        entries = context // self.ratio if self.ratio else 0
        tokens, recent = requests * new_tokens, min(context, self.window)
        sizes = self.heads // share.tp, self.head_size, self.rope_size
        if self.indexer and self.top_k:
            yield from self.indexer.decode("fp8", requests, new_tokens, entries)
            yield from choose_entries(tokens, entries, self.top_k)
            yield from decode_over_chosen(share, tokens, recent + min(entries, self.top_k), *sizes)
        else:
            yield "attention", Op("mla_decode", (tokens, 1, recent + entries, *sizes), share.cache)

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        seen = mean_seen(chunks, self.window)
        if self.indexer and self.top_k:
            tokens, entries = new_tokens_of(chunks), mean_entries(chunks, self.ratio)
            yield from self.indexer.prefill("fp8", tokens, entries)
            yield from choose(tokens, entries)
            seen += mean_seen(chunks, self.top_k * self.ratio) / self.ratio
        elif self.ratio:
            seen += mean_seen(chunks) / self.ratio
        yield from prefill_over_latents(share, chunks, self.heads // share.tp, 2 * self.head_size, seen)
