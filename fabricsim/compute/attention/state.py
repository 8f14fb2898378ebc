"""Layers with a fixed state in place of a cache: gated delta rules, Mamba-2 and lightning attention.

Each head has a matrix of `key_size` by `value_size`, which every step reads and writes whole. A prompt is scanned in
chunks. Omits the triangular solve of a delta rule within each chunk.
"""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from fabricsim.compute.attention.base import (
    Attention,
    Chunks,
    Kept,
    Ops,
    Rank,
    Share,
    Size,
    new_tokens_of,
    output,
    shared_heads,
)
from fabricsim.compute.ops import Op, copy_of, elementwise
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.units import Index, ceil_div

_SCAN_TOKENS = 64


class FixedState(Attention):
    kind: Literal["state"]
    # The heads of queries and keys, which Mamba calls groups. By default, `heads`.
    key_heads: Size | None = None
    key_size: Size
    value_size: Size
    # The tokens that a short convolution spans; 0 for none.
    convolution: Index = Field(default=4, le=4096)
    # Of the output gate's projection; 0 is full rank.
    gate_rank: Rank = 0
    # Of the projection to a decay for each element of a key; 0 is one decay for each head.
    decay_rank: Rank = 0
    precision: Literal["fp32", "bf16"] = "fp32"

    unmeasured: ClassVar[str] = "prefill in "

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % (self.key_heads or 1):
            raise KeyProblem("key_heads", f"must divide the {self.heads} heads")
        return self

    @property
    def label(self) -> str:
        return "state"

    def _values(self, share: Share) -> int:
        return self.heads // share.tp * self.value_size

    def _channels(self, share: Share) -> int:
        """A token's queries, keys and values."""
        key_heads = shared_heads(self.key_heads or self.heads, self.heads, share.tp)
        return 2 * key_heads * self.key_size + self._values(share)

    def _matrices(self, share: Share) -> dict[str, tuple[int, int]]:
        heads, values = self.heads // share.tp, self._values(share)
        # Each head also has a step size.
        columns = self._channels(share) + (self.gate_rank or values) + (self.decay_rank or heads) + heads
        return {
            "qkv": (ceil_div(columns, 16) * 16, share.hidden),
            "gate": (values, self.gate_rank),
            "decay": (heads * self.key_size, self.decay_rank),
        }

    def parameters(self, share: Share) -> tuple[int, int]:
        return sum(n * k for n, k in self._matrices(share).values()), self._values(share) * share.hidden

    @property
    def _element_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def _matrix_bytes(self, share: Share) -> int:
        return self._values(share) * self.key_size * self._element_bytes

    def kept(self, share: Share) -> Kept:
        return Kept(state_bytes=self._matrix_bytes(share) + 2 * max(0, self.convolution - 1) * self._channels(share))

    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        for name, sizes in self._matrices(share).items():
            yield name, Op("gemm", (tokens, *sizes), share.weights)
        if self.convolution:
            yield "convolution", Op("convolve", (decode_tokens, self._channels(share), self.convolution))
            yield "prompt convolution", elementwise(tokens - decode_tokens, self._channels(share))
        yield from core
        yield from output(share, tokens, self._values(share), gate=True)

    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops:
        # Any draft token may be the last to stand, so the state is written after each: the traffic of more heads.
        heads = ceil_div(self.heads // share.tp * (1 + new_tokens), 2)
        yield "state update", Op("state_update", (requests, heads, self.key_size, self.value_size, self._element_bytes))

    def prefill(self, share: Share, chunks: Chunks) -> Ops:
        tokens, values = new_tokens_of(chunks), self._values(share)
        # A token reads and updates the state, and attends within its chunk.
        depth = 2 * self.key_size + _SCAN_TOKENS * (self.key_size + self.value_size) // self.value_size
        yield "scan", Op("gemm", (tokens, values, ceil_div(depth, 16) * 16))
        # The BF16 state before each chunk is written by one pass and read by the next. Both read the inputs.
        starts_bytes = sum(ceil_div(new, _SCAN_TOKENS) for _, new in chunks) * 2 * values * self.key_size
        inputs_bytes = 2 * tokens * self._channels(share)
        yield "scan states", copy_of(2 * (starts_bytes + inputs_bytes + len(chunks) * self._matrix_bytes(share)))
