"""What the kinds of sparse attention share: an indexer that scores the whole context, and attention over its choice.

Prompts omit the cost of gathering scattered entries.
"""

from math import ceil

from fabricsim.compute.attention.base import Chunks, Ops, Share, Size, mean_seen, prefill_shape
from fabricsim.compute.ops import Op, Precision
from fabricsim.compute.same_work import same_work
from fabricsim.spec.base import Spec
from fabricsim.spec.units import ceil_div

# The rows from which a GEMM is bound by arithmetic.
_BUSY_ROWS = 512
# The widest keys and values of the measured prefill kernels.
_KEY_SIZE, _VALUE_SIZE = 192, 128
INDEX_HEAD_SIZE = 128


class Indexer(Spec):
    """Its query heads share one key for each entry of the cache."""

    heads: Size
    head_size: Size

    @property
    def fp8_key_bytes(self) -> int:
        """With an FP32 scale."""
        return self.head_size + 4

    def decode(self, precision: Precision, requests: int, new_tokens: int, entries: int) -> Ops:
        op = Op("index_scores", (requests, new_tokens, max(new_tokens, entries), self.heads, self.head_size), precision)
        # The measured kernel has FP8 keys of one size.
        yield "index scores", op if precision != "bf16" and self.head_size == INDEX_HEAD_SIZE else same_work(op)

    def prefill(self, precision: Precision, tokens: int, entries: int) -> Ops:
        # Heads are summed, like a GEMM's inner dimension. With few tokens they stand as rows, since they share a key.
        rows = min(self.heads, ceil_div(_BUSY_ROWS, tokens))
        shape = tokens * rows, _padded(entries), _padded(self.heads * self.head_size / rows)
        yield "index scores", Op("gemm", shape, precision)


def _padded(size: float) -> int:
    return ceil(size / 16) * 16


def choose(rows: int, scores: int) -> Ops:
    """One pass over FP32 scores."""
    yield "top k", Op("sample", (rows, 2 * scores))


def choose_entries(tokens: int, entries: int, top_k: int) -> Ops:
    """For decoding. Where all are taken there is no search."""
    if entries > top_k:
        yield "top k", Op("top_k", (tokens, entries, top_k))
    else:
        yield from choose(tokens, max(1, entries))


def decode_over_chosen(share: Share, tokens: int, chosen: int, heads: int, rank: int, rope: int) -> Ops:
    """The measured kernel reads an FP8 cache, so a BF16 one counts as dense."""
    op = Op("sparse_mla_decode", (tokens, chosen, heads, rank, rope), share.cache)
    yield "attention", same_work(op) if share.cache == "bf16" else op


def mean_entries(chunks: Chunks, ratio: int = 1) -> int:
    return ceil(mean_seen(chunks) / ratio)


def prefill_over_latents(share: Share, chunks: Chunks, heads: int, columns: int, seen: float) -> Ops:
    """Every head attends over `seen` shared entries, whose key and value have `columns` elements together.

    Narrower heads that see more entries do the same arithmetic.
    """
    shape = prefill_shape(chunks, seen * columns / (_KEY_SIZE + _VALUE_SIZE))
    yield "prefill attention", Op("prefill_attention", (*shape, heads, 1, _KEY_SIZE, _VALUE_SIZE), share.cache)
