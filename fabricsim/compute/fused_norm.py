"""An all-reduce kernel that also adds the residual and norms the sum, which costs it next to nothing."""

from collections.abc import Sequence

from fabricsim.compute.ops import Op
from fabricsim.compute.step import Block, Exchange


def fused_norm_limit_bytes(limits_bytes: Sequence[int], tp: int) -> int:
    """`limits_bytes` are for 2, 4, 8... GPUs. Larger groups do not fuse."""
    place = (tp - 1).bit_length() - 1
    return limits_bytes[place] if 0 <= place < len(limits_bytes) else 0


def without_fused_norms(block: Block, limit_bytes: int) -> Block:
    """A layer's first norm follows the last item of the layer before, which is taken to be of the same kind."""

    def is_fused(place: int) -> bool:
        before, item = block.items[place - 1][1], block.items[place][1]
        sums = isinstance(before, Exchange) and before.op == "all_reduce" and before.size_bytes <= limit_bytes
        return sums and isinstance(item, Op) and item.kind == "add_norm"

    return block._replace(items=tuple(item for place, item in enumerate(block.items) if not is_fused(place)))
