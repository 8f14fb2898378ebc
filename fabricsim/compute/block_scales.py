"""Which FP8 ops have a scale for each block of 128 values, in a model whose weights are stored so."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from fabricsim.compute.ops import Op

BLOCK = 128
# The products, and the ops that round their inputs. The last size of each is the one that is cut into blocks.
_KINDS = ("gemm", "grouped_gemm", "norm", "add_norm", "swiglu", "quantize", "gather")

Item = TypeVar("Item")


def in_blocks(op: Op) -> Op:
    fits = op.precision == "fp8" and op.kind in _KINDS and op.shape[-1] % BLOCK == 0
    return Op(op.kind, op.shape, "fp8-block") if fits else op


def with_block_scales(items: Iterable[tuple[str, Op | Item]]) -> Iterator[tuple[str, Op | Item]]:
    """The latent's norm writes the cache, which has one scale."""
    for name, item in items:
        yield name, in_blocks(item) if isinstance(item, Op) and name != "kv norm" else item
