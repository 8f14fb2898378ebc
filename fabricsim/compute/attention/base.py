"""What every kind of attention gives, and the parts that several are made of."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from math import ceil
from operator import itemgetter
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from fabricsim.compute.ops import Op, Precision, activations
from fabricsim.spec.base import Spec
from fabricsim.spec.ranks import Layers
from fabricsim.spec.units import Count, Index

MAX_WIDTH = 2**24
Size = Annotated[Count, Field(le=4096)]
Width = Annotated[Count, Field(le=MAX_WIDTH)]
# 0 where there is no such matrix.
Rank = Annotated[Index, Field(le=MAX_WIDTH)]

Ops = Iterator[tuple[str, Op]]
# For each prompt, the tokens already cached and those to add.
Chunks = Sequence[tuple[int, int]]


class Share(NamedTuple):
    """How a layer's attention lies on one GPU."""

    hidden: int
    tp: int = 1
    weights: Precision = "bf16"
    out_weights: Precision = "bf16"
    cache: Precision = "bf16"


class Kept(NamedTuple):
    """What one request keeps in one layer, on one GPU."""

    # For every token of its context.
    token_bytes: float = 0
    # For each of its last `window` tokens; or, if `chunked`, for each since the last multiple of `window`.
    window_token_bytes: int = 0
    window: int = 0
    chunked: bool = False
    # Whatever its length.
    state_bytes: int = 0

    def cache_bytes(self, tokens: int, held: int = 0) -> float:
        """Of a context, for a GPU that has the cache of its first `held` tokens."""
        recent = (tokens - 1) % self.window + 1 if self.chunked else self.window
        return (tokens - held) * self.token_bytes + min(tokens - held, recent) * self.window_token_bytes


class Attention(Spec):
    # By default, all that no other entry names.
    layers: Layers | None = None
    heads: Size

    # Whether calibrations time its own kernels. If not, its ops are others of the same arithmetic and memory traffic.
    measured: ClassVar[bool] = False
    # If they time some: the others, in words that go before the kind's name.
    unmeasured: ClassVar[str] = ""

    @property
    @abstractmethod
    def label(self) -> str:
        """What the name of such a layer starts with."""

    @abstractmethod
    def parameters(self, share: Share) -> tuple[int, int]:
        """Of the matrices before the attention itself, and of those after it."""

    @abstractmethod
    def kept(self, share: Share) -> Kept: ...

    @abstractmethod
    def ops(self, share: Share, tokens: int, decode_tokens: int, core: Ops) -> Ops:
        """From the norm to the sum over `tp`. `core` is the ops of `decode` and `prefill`, which see the context."""

    @abstractmethod
    def decode(self, share: Share, requests: int, new_tokens: int, context: int) -> Ops: ...

    @abstractmethod
    def prefill(self, share: Share, chunks: Chunks) -> Ops: ...


def shared_heads(count: int, heads: int, tp: int) -> int:
    """A GPU's part of the `count` heads that `heads` query heads share. They are replicated if fewer than `tp`."""
    own = heads // tp
    return next(n for n in range(ceil(count / tp), own + 1) if own % n == 0)


def output(share: Share, tokens: int, columns: int, gate: bool = False) -> Ops:
    if gate:
        yield "output gate", Op("swiglu", (tokens, columns), activations(share.out_weights))
    elif share.out_weights != "bf16":
        yield "quantize", Op("quantize", (tokens, columns), "fp8")
    yield "attention out", Op("gemm", (tokens, share.hidden, columns), share.out_weights)


def new_tokens_of(chunks: Chunks) -> int:
    return sum(map(itemgetter(1), chunks))


def mean_seen(chunks: Chunks, limit: int = 2**62) -> float:
    """How many tokens a new token sees, itself included, if none sees more than `limit`."""
    total, tokens = 0.0, 0
    for past, new in chunks:
        below = new if past + new <= limit else max(0, limit - past)
        total += below * (past + (below + 1) / 2) + (new - below) * limit
        tokens += new
    return total / tokens


def prefill_shape(chunks: Chunks, seen: float | None = None) -> tuple[int, int, int]:
    """Equal requests of the same work: how many, their new tokens and their context.

    If a token sees `seen` tokens, and not all before it, the requests are cut into pieces of about that length.
    """
    requests, tokens = len(chunks), new_tokens_of(chunks)
    if seen is None:
        seen = mean_seen(chunks)
    else:
        requests = max(requests, int(tokens // seen))
    new = ceil(tokens / requests)
    return requests, new, max(new, round(seen + (new - 1) / 2))


def window_shape(chunks: Chunks, window: int | None) -> tuple[int, int, int]:
    return prefill_shape(chunks, window if window and mean_seen(chunks) > window else None)
