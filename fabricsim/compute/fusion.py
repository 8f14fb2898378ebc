"""Runs of ops that a megakernel does in one launch, for a few tokens. None reaches across a collective."""

from collections.abc import Callable, Sequence

from fabricsim.compute.ops import ELEMENT_BYTES, Op
from fabricsim.compute.step import Block

FUSED_KINDS = ("attention_block", "mlp_block")
MAX_TOKENS = 16
MAX_NEW_TOKENS = 8
MAX_HIDDEN = 16384
HEAD_SIZES = (64, 128)

# Whether to run the first in place of the others.
Choice = Callable[[Op, Sequence[Op]], bool]


def _fused(ops: Sequence[Op]) -> Op | None:
    tokens, hidden = ops[0].shape if ops[0].kind == "add_norm" else (0, 0)
    if not 0 < tokens <= MAX_TOKENS or hidden > MAX_HIDDEN or any(op.precision == "fp4" for op in ops):
        return None
    kinds = [op.kind for op in ops[1:] if op.kind != "quantize"]
    if kinds == ["gemm", "swiglu", "gemm"]:
        return Op("mlp_block", (tokens, hidden, ops[-1].shape[-1]), ops[-1].precision)
    if kinds == ["gemm", "rope", "decode_attention", "gemm"]:
        requests, new_tokens, context, heads, kv_heads, head_size = ops[3].shape
        cache_bytes = round(ELEMENT_BYTES[ops[3].precision])
        shape = (requests, new_tokens, context, hidden, heads, kv_heads, head_size, cache_bytes)
        if new_tokens <= MAX_NEW_TOKENS and head_size in HEAD_SIZES:
            return Op("attention_block", shape, ops[-1].precision)
    return None


def fuse(block: Block, choice: Choice) -> Block:
    """A run starts with a norm, and lasts until the next norm or collective."""
    items = list(block.items)
    end = len(items)
    for start in reversed(range(len(items))):
        if not isinstance(first := items[start][1], Op):
            end = start
        elif first.kind == "add_norm":
            parts = [op for _, op in items[start:end] if isinstance(op, Op)]
            if (op := _fused(parts)) and choice(op, parts):
                items[start:end] = [(op.kind.replace("_", " "), op)]
            end = start
    return block._replace(items=tuple(items))
