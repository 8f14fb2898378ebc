"""Latent attention over the tokens that an indexer picks, as in DeepSeek-V3.2 and GLM-5.

Every GPU runs the whole indexer, whose keys are FP8 whatever the cache's precision.
"""

from math import ceil
from typing import ClassVar, Literal

from fabricsim.compute.attention.base import Chunks, Kept, Ops, Share, Width, mean_seen, new_tokens_of
from fabricsim.compute.attention.indexer import (
    Indexer,
    choose,
    choose_entries,
    decode_over_chosen,
    mean_entries,
    prefill_over_latents,
)
from fabricsim.compute.attention.latent import LatentHeads
from fabricsim.compute.ops import ELEMENT_BYTES, Op
from fabricsim.spec.units import ceil_div


class SparseLatent(LatentHeads):
    kind: Literal["sparse-latent"]
    top_k: Width
    # Without one, the layer reuses an earlier layer's choice.
    indexer: Indexer | None = None

    unmeasured: ClassVar[str] = "prefill, or decode from a BF16 cache, in "

    @property
    def label(self) -> str:
        return "sparse" if self.indexer else "sparse shared-index"

    def _index_matrices(self, share: Share) -> dict[str, tuple[int, int]]:
        if not (indexer := self.indexer):
            return {}
        queries = indexer.heads * indexer.head_size, self.query_rank or share.hidden
        return {"index queries": queries, "index key": (indexer.head_size + indexer.heads, share.hidden)}

    def parameters(self, share: Share) -> tuple[int, int]:
        before, after = super().parameters(share)
        return before + sum(n * k for n, k in self._index_matrices(share).values()), after

    def kept(self, share: Share) -> Kept:
        # The rotary part stays BF16, and a narrower latent has an FP32 scale for every 128 values.
        entry_bytes = ceil(self.kv_rank * ELEMENT_BYTES[share.cache]) + 2 * self.rope_size
        if share.cache != "bf16":
            entry_bytes += 4 * ceil_div(self.kv_rank, 128)
        return Kept(entry_bytes + (self.indexer.fp8_key_bytes if self.indexer else 0))

    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        for name, sizes in self._index_matrices(share).items():
            yield name, Op("gemm", (tokens, *sizes), share.weights)
        if indexer := self.indexer:
            yield "index rope", Op("rope", (tokens, indexer.heads, 1, indexer.head_size), "fp8")
        yield from super().ops(share, tokens, decode_tokens, core)

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        if self.indexer:
            yield from self.indexer.decode("fp8", requests, new_tokens, context)
            yield from choose_entries(requests * new_tokens, context, self.top_k)
        sizes = min(context, self.top_k), self.heads // share.tp, self.kv_rank, self.rope_size
        yield from decode_over_chosen(share, requests * new_tokens, *sizes)

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        # There is nothing to choose in a short context, and expanded heads are less work than absorbed ones.
        if max(map(sum, chunks)) <= self.top_k:
            yield from self._expanded(share, chunks)
            return
        tokens, columns = new_tokens_of(chunks), 2 * self.kv_rank + self.rope_size
        if self.indexer:
            yield from self.indexer.prefill("fp8", tokens, mean_entries(chunks))
            yield from choose(tokens, mean_entries(chunks))
        core = prefill_over_latents(share, chunks, self.heads // share.tp, columns, mean_seen(chunks, self.top_k))
        yield from self._absorbed(share, tokens, core)
