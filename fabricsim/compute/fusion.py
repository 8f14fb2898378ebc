"""Runs of ops that a megakernel does in one launch, and RoPE folded into attention. None spans a collective."""

import re
from collections.abc import Callable, Sequence

from fabricsim.compute.block_scales import BLOCK
from fabricsim.compute.ops import ELEMENT_BYTES, Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Block

MEGAKERNEL_KINDS = ("attention_block", "mlp_block", "latent_block", "experts_block")
FUSED_KINDS = (*MEGAKERNEL_KINDS, "rope_attention")
MAX_TOKENS = 16
MAX_NEW_TOKENS = 8
MAX_HIDDEN = 16384
HEAD_SIZES = (64, 128)
LATENT_RANK, LATENT_ROPE = 512, 64
MAX_EXPERTS, MAX_TOP_K = 512, 16

# Whether to run the first in place of the others.
Choice = Callable[[Op, Sequence[Op]], bool]

_LATENT = "gemm norm norm gemm rope batched_gemm mla_decode batched_gemm gemm"
_EXPERTS = re.compile(r"gemm route( gemm swiglu gemm)?(?P<routed> gather( (grouped_)?gemm) swiglu\3)? weighted_sum")


def _attention_block(ops: Sequence[Op], hidden: int) -> Op | None:
    requests, new_tokens, context, heads, kv_heads, head_size = ops[2].shape
    cache_bytes = round(ELEMENT_BYTES[ops[2].precision])
    shape = (requests, new_tokens, context, hidden, heads, kv_heads, head_size, cache_bytes)
    fits = new_tokens <= MAX_NEW_TOKENS and head_size in HEAD_SIZES
    return Op("attention_block", shape, ops[-1].precision) if fits else None


def _latent_block(ops: Sequence[Op], hidden: int) -> Op | None:
    _, query_norm, *_, absorb_keys, attention, absorb_values, out = ops
    requests, new_tokens, context, heads, *latent = attention.shape
    sizes = query_norm.sizes["width"], absorb_keys.sizes["k"], absorb_values.sizes["n"]
    shape = (requests, new_tokens, context, hidden, heads, *sizes, round(ELEMENT_BYTES[attention.precision]))
    fits = new_tokens <= MAX_NEW_TOKENS and latent == [LATENT_RANK, LATENT_ROPE] and not any(n % 16 for n in sizes)
    return Op("latent_block", shape, out.precision) if fits else None


def experts_block(shard: Shard, tokens: int, experts_read: int) -> Op | None:
    """From the norm to the weighted sum, where no dispatch lies between."""
    moe, hidden, widths = shard.model.experts, shard.model.hidden, (shard.shared_width, shard.expert_width)
    if not moe or shard.dp > 1 or moe.count > MAX_EXPERTS or moe.top_k > MAX_TOP_K or hidden > MAX_HIDDEN:
        return None
    kinds = [kind for kinds in shard.stages for kind in kinds if kind.experts]
    used = {kind.experts for kind in kinds} | {kind.weights for kind in kinds if shard.shared_width}
    if shard.weights == "fp4" or used != {shard.weights} or moe.hidden or not shard.model.gated:
        return None
    has_blocks = shard.weights == "fp8" and shard.model.block_scales and not any(n % BLOCK for n in (hidden, *widths))
    shape = (tokens, hidden, moe.count, moe.top_k, *widths, experts_read)
    return Op("experts_block", shape, "fp8-block" if has_blocks else shard.weights)


def _fused(shard: Shard, block: Block, norm: Op, ops: Sequence[Op]) -> Op | None:
    (tokens, hidden), ops = norm.shape, [op for op in ops if op.kind != "quantize"]
    if not 0 < tokens <= MAX_TOKENS or hidden > MAX_HIDDEN or any(op.precision == "fp4" for op in ops):
        return None
    kinds = " ".join(op.kind for op in ops)
    if match := _EXPERTS.fullmatch(kinds):
        return experts_block(shard, tokens, ops[-2].sizes.get("groups", 1) if match["routed"] else 0)
    if len({op.precision for op in ops if op.kind == "gemm"}) > 1:
        return None
    if kinds == "gemm swiglu gemm":
        return Op("mlp_block", (tokens, hidden, ops[-1].shape[-1]), ops[-1].precision)
    # Other kinds of attention only borrow these ops.
    if not (block.layer and block.layer.attention and block.layer.attention.kind.measured):
        return None
    if kinds == "gemm rope decode_attention gemm":
        return _attention_block(ops, hidden)
    return _latent_block(ops, hidden) if kinds == _LATENT else None


def with_rope(attention: Op) -> tuple[Op, Op] | None:
    """For whole prompts in FP8: the op whose RoPE also rounds for attention, and the RoPE that it takes in."""
    if attention.kind != "prefill_attention" or attention.precision != "fp8":
        return None
    requests, new_tokens, context, heads, kv_heads, *sizes = attention.shape
    if new_tokens != context or sizes != [128, 128]:
        return None
    rope = Op("rope", (requests * context, heads, kv_heads, 128), "fp8")
    return Op("rope_attention", (requests, context, heads, kv_heads, 128), "fp8"), rope


def fuse(shard: Shard, block: Block, choice: Choice) -> Block:
    """A megakernel's run starts with a norm, and lasts until the next norm or collective."""
    items = list(block.items)
    end = len(items)
    for start in reversed(range(len(items))):
        if not isinstance(first := items[start][1], Op):
            end = start
        elif start + 1 < end and isinstance(second := items[start + 1][1], Op) and (folded := with_rope(second)):
            if first == folded[1] and choice(folded[0], (first, second)):
                items[start : start + 2], end = [("rope and attention", folded[0])], end - 1
        elif first.kind == "add_norm":
            parts = [op for _, op in items[start:end] if isinstance(op, Op)]
            if (op := _fused(shard, block, first, parts[1:])) and choice(op, parts):
                items[start:end] = [(op.kind.replace("_", " "), op)]
            end = start
    return block._replace(items=tuple(items))
