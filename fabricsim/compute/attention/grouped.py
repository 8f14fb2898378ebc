"""Grouped-query attention, over the whole context, a sliding window or the token's own chunk.

Omits the norms of queries and keys, biases and sinks.
"""

from math import ceil
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from fabricsim.compute.attention.base import (
    Attention,
    Chunks,
    Kept,
    Ops,
    Share,
    Size,
    output,
    shared_heads,
    window_shape,
)
from fabricsim.compute.ops import ELEMENT_BYTES, Op
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.units import Count


class GroupedHeads(Attention):
    """The projections and the cache, whatever part of it a token reads."""

    kv_heads: Count
    head_size: Size
    # By default, `head_size`.
    value_size: Size | None = None
    # A projection of the input that scales the output.
    gate: bool = False
    # `keys`: one projection gives both, though both are cached. `none`: it reads an earlier layer's cache.
    projects: Literal["keys-and-values", "keys", "none"] = "keys-and-values"

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise KeyProblem("kv_heads", f"must divide the {self.heads} query heads")
        return self

    @property
    def _value_size(self) -> int:
        return self.value_size or self.head_size

    def _heads(self, share: Share) -> tuple[int, int]:
        return self.heads // share.tp, shared_heads(self.kv_heads, self.heads, share.tp)

    def _columns(self, share: Share) -> int:
        heads, kv_heads = self._heads(share)
        cached = {"keys-and-values": self.head_size + self._value_size, "keys": self.head_size, "none": 0}
        return heads * (self.head_size + (self._value_size if self.gate else 0)) + kv_heads * cached[self.projects]

    def _entry_bytes(self, share: Share) -> int:
        elements = self._heads(share)[1] * (self.head_size + self._value_size)
        return 0 if self.projects == "none" else ceil(elements * ELEMENT_BYTES[share.cache])

    def parameters(self, share: Share) -> tuple[int, int]:
        return share.hidden * self._columns(share), share.hidden * self.heads // share.tp * self._value_size

    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        heads, kv_heads = self._heads(share)
        yield "qkv", Op("gemm", (tokens, self._columns(share), share.hidden), share.weights)
        yield "rope", Op("rope", (tokens, heads, kv_heads, self.head_size), share.cache)
        yield from core
        yield from output(share, tokens, heads * self._value_size, self.gate)

    def _decode(self, share: Share, requests: int, new_tokens: int, seen: int) -> Ops:
        sizes = *self._heads(share), (self.head_size + self._value_size) // 2
        yield "attention", Op("decode_attention", (requests, new_tokens, max(new_tokens, seen), *sizes), share.cache)

    def _prefill(self, share: Share, shape: tuple[int, int, int]) -> Ops:
        sizes = *self._heads(share), self.head_size, self._value_size
        yield "prefill attention", Op("prefill_attention", (*shape, *sizes), share.cache)


class Grouped(GroupedHeads):
    kind: Literal["grouped"] = "grouped"
    # A token sees the last `window` tokens, or those since the last multiple of `chunk`.
    window: Count | None = None
    chunk: Count | None = None

    measured: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window and self.chunk:
            raise KeyProblem("chunk", "give `window` or `chunk`, not both")
        return self

    @property
    def label(self) -> str:
        return "windowed" if self.window else "chunked" if self.chunk else ""

    def kept(self, share: Share) -> Kept:
        if window := self.window or self.chunk:
            return Kept(0, self._entry_bytes(share), window, chunked=bool(self.chunk))
        return Kept(self._entry_bytes(share))

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        if self.chunk and context > self.chunk:
            # `context` is a mean, so the requests are taken to be spread over their chunks.
            context = self.chunk // 2
        return self._decode(share, requests, new_tokens, min(context, self.window or context))

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        return self._prefill(share, window_shape(_cut_at(self.chunk, chunks) if self.chunk else chunks, self.window))


def _cut_at(size: int, chunks: Chunks) -> Chunks:
    """Each piece between two multiples of `size` is a prompt of its own."""
    pieces = []
    for past, new in chunks:
        first = min(new, size - past % size)
        whole, last = divmod(new - first, size)
        pieces += [(past % size, first), *[(0, size)] * whole, *([(0, last)] if last else [])]
    return pieces
