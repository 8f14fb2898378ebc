"""What the kinds of sparse attention share: an indexer that scores the whole context, and attention over its choice.

Omits the cost of gathering scattered entries.
"""

from math import ceil

from fabricsim.compute.attention.base import Chunks, Ops, Share, Size, mean_seen, prefill_shape
from fabricsim.compute.ops import Op, Precision
from fabricsim.spec.base import Spec
from fabricsim.spec.units import ceil_div

# The rows from which a GEMM is bound by arithmetic.
_BUSY_ROWS = 512
# The widest keys and values of the measured prefill kernels.
_KEY_SIZE, _VALUE_SIZE = 192, 128


class Indexer(Spec):
    """Its query heads share one key for each entry of the cache."""

    heads: Size
    head_size: Size

    @property
    def fp8_key_bytes(self) -> int:
        """With an FP32 scale."""
        return self.head_size + 4

    def decode(self, precision: Precision, requests: int, new_tokens: int, entries: int) -> Ops:
        # Scores need no values, so they are the work of attention over half as many entries.
        shape = requests, new_tokens, max(new_tokens, ceil_div(entries, 2)), self.heads, 1, self.head_size
        yield "index scores", Op("decode_attention", shape, precision)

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


def mean_entries(chunks: Chunks, ratio: int = 1) -> int:
    return ceil(mean_seen(chunks) / ratio)


def prefill_over_latents(share: Share, chunks: Chunks, heads: int, columns: int, seen: float) -> Ops:
    """Every head attends over `seen` shared entries, whose key and value have `columns` elements together.

    Narrower heads that see more entries do the same arithmetic.
    """
    shape = prefill_shape(chunks, seen * columns / (_KEY_SIZE + _VALUE_SIZE))
    yield "prefill attention", Op("prefill_attention", (*shape, heads, 1, _KEY_SIZE, _VALUE_SIZE), share.cache)
