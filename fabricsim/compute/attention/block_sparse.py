"""Grouped-query attention over the blocks of tokens that an indexer picks, as in MiniMax-M3.

The indexer's heads are split over `tp`, and its key, in the cache's precision, is on every GPU.
"""

from math import ceil
from typing import Literal

from fabricsim.compute.attention.base import Chunks, Kept, Ops, Share, Width, mean_seen, new_tokens_of, prefill_shape
from fabricsim.compute.attention.grouped import GroupedHeads
from fabricsim.compute.attention.indexer import Indexer, choose, mean_entries
from fabricsim.compute.ops import ELEMENT_BYTES
from fabricsim.spec.units import ceil_div


class BlockSparse(GroupedHeads):
    kind: Literal["block-sparse"]
    # A token reads `top_k` blocks of so many tokens.
    block: Width
    top_k: Width
    indexer: Indexer

    @property
    def label(self) -> str:
        return "block-sparse"

    def _indexer(self, share: Share) -> Indexer:
        return self.indexer.model_copy(update={"heads": ceil_div(self.indexer.heads, share.tp)})

    def _columns(self, share: Share) -> int:
        return super()._columns(share) + (self._indexer(share).heads + 1) * self.indexer.head_size

    def kept(self, share: Share) -> Kept:
        return Kept(self._entry_bytes(share) + ceil(self.indexer.head_size * ELEMENT_BYTES[share.cache]))

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        indexer = self._indexer(share)
        yield from indexer.decode(share.cache, requests, new_tokens, context)
        yield from choose(requests * new_tokens, indexer.heads * ceil_div(context, self.block))
        # Each new token has a choice of its own.
        yield from self._decode(share, requests * new_tokens, 1, min(context, self.top_k * self.block))

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        indexer, tokens, limit = self._indexer(share), new_tokens_of(chunks), self.top_k * self.block
        yield from indexer.prefill("bf16", tokens, mean_entries(chunks))
        yield from choose(tokens, indexer.heads * mean_entries(chunks, self.block))
        seen = mean_seen(chunks, limit) if max(map(sum, chunks)) > limit else None
        yield from self._prefill(share, prefill_shape(chunks, seen))
