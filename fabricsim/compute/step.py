"""The ops and collectives that one GPU runs for one batch."""

from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple

from fabricsim.collectives.experts import token_bytes
from fabricsim.compute.attention.base import Ops, new_tokens_of
from fabricsim.compute.model import Experts
from fabricsim.compute.ops import Op, Precision, activations, copy_of, elementwise
from fabricsim.compute.shard import LayerKind, Shard, ShardedAttention

# The names of its ops start with this.
SHARED_EXPERT = "shared expert"


class Batch(NamedTuple):
    """What one group of `tp` GPUs runs in a step."""

    decode_requests: int = 0
    # Summed over those requests.
    decode_context: int = 0
    # For each of those requests; more than one when drafts are verified.
    new_tokens: int = 1
    # Prefill: for each request, the tokens already cached and those to add.
    chunks: tuple[tuple[int, int], ...] = ()

    @property
    def tokens(self) -> int:
        return self.decode_requests * self.new_tokens + sum(new for _, new in self.chunks)


class Counts(NamedTuple):
    """All that the ops outside attention need to know of a batch."""

    tokens: int
    decode_tokens: int
    sampled: int
    # Of all attention groups together, spread evenly over the experts. 0 leaves the routed experts out.
    expert_tokens: int

    @staticmethod
    def of(shard: Shard, batch: Batch) -> "Counts":
        tokens, decoded = batch.tokens, batch.decode_requests * batch.new_tokens
        sampled = decoded + len(batch.chunks)
        return Counts(tokens, decoded, sampled, tokens * shard.dp)


class Exchange(NamedTuple):
    op: Literal["all_reduce", "all_gather", "dispatch", "combine"]
    group: Literal["tp", "ep"]
    # As in nccl-tests; for dispatch and combine, of one of each rank's `tokens`.
    size_bytes: int
    tokens: int = 0


Items = Iterator[tuple[str, Op | Exchange]]


class Block(NamedTuple):
    name: str
    repeat: int
    items: tuple[tuple[str, Op | Exchange], ...]
    # None for the embedding and the head.
    layer: LayerKind | None = None


def _sum_over_tp(shard: Shard, name: str, tokens: int) -> Items:
    if shard.tp > 1 and tokens:
        yield name, Exchange("all_reduce", "tp", 2 * tokens * shard.model.hidden)


def _mlp(shard: Shard, name: str, weights: Precision, rows: int, hidden: int, width: int, groups: int = 1) -> Ops:
    kind, first = ("gemm", (rows,)) if groups == 1 else ("grouped_gemm", (groups, rows))
    if shard.model.gated:
        yield f"{name} up", Op(kind, (*first, 2 * width, hidden), weights)
        yield f"{name} swiglu", Op("swiglu", (rows, width), activations(weights))
    else:
        yield f"{name} up", Op(kind, (*first, width, hidden), weights)
        yield f"{name} activation", elementwise(rows, width, activations(weights))
    yield f"{name} down", Op(kind, (*first, hidden, width), weights)


def _norm(shard: Shard, name: str, tokens: int, precision: Precision = "bf16") -> Ops:
    """From the residual stream to the input of attention or an MLP."""
    model = shard.model
    if (streams := model.residual_streams) > 1:
        yield "update streams", copy_of(2 * tokens * model.hidden * (2 * streams + 1))
        yield "weigh streams", Op("gemm", (tokens, ceil(streams * (streams + 2) / 16) * 16, streams * model.hidden))
        yield "mix streams", Op("weighted_sum", (tokens, streams, model.hidden))
    if model.residual_block:
        # The mean layer comes after half of the blocks.
        blocks = ceil(model.layers / model.residual_block / 2)
        yield "mix blocks", Op("weighted_sum", (tokens, blocks + 1, model.hidden))
    yield name, Op("add_norm", (tokens, model.hidden), precision)


def attention_ops(attention: ShardedAttention, batch: Batch) -> Ops:
    """The ops whose cost depends on the context. Requests of unequal length count as equal ones of the same work."""
    kind, share = attention.kind, attention.share
    if requests := batch.decode_requests:
        context = max(batch.new_tokens, batch.decode_context // requests)
        yield from kind.decode(share, requests, batch.new_tokens, context)
    if new_tokens_of(batch.chunks):
        yield from kind.prefill(share, batch.chunks)


def _attention(shard: Shard, attention: ShardedAttention, counts: Counts, batch: Batch) -> Items:
    kind, share = attention.kind, attention.share
    yield from _norm(shard, "attention norm", counts.tokens, activations(share.weights))
    yield from kind.ops(share, counts.tokens, counts.decode_tokens, attention_ops(attention, batch))
    yield from _sum_over_tp(shard, "attention sum", counts.tokens)


def expert_ops(shard: Shard, weights: Precision, rows: int, experts_read: int) -> Ops:
    """The ops whose cost depends on the router's draw."""
    hidden = shard.model.expert_hidden
    if shard.dp == 1:
        yield "gather", Op("gather", (rows, hidden), activations(weights))
    yield from _mlp(shard, "experts", weights, rows, hidden, shard.expert_width, experts_read)


def mean_expert_load(shard: Shard, moe: Experts, tokens: int) -> tuple[int, int]:
    """A GPU's rows, and how many of its experts get any. Only those are read."""
    rows = ceil(tokens * moe.top_k / shard.ep)
    chance = 1 - (1 - moe.top_k / moe.count) ** (rows * moe.count / (moe.top_k * shard.experts))
    return rows, min(rows, max(1, round(shard.experts * chance)))


def _experts(shard: Shard, moe: Experts, shared: Precision, routed: Precision, counts: Counts) -> Items:
    hidden, narrow, dispatches = shard.model.hidden, moe.hidden or 0, shard.dp > 1
    tokens = ceil(counts.tokens / shard.tp) if dispatches else counts.tokens
    rows, groups = mean_expert_load(shard, moe, counts.expert_tokens)
    yield from _norm(shard, "mlp norm", counts.tokens)
    yield "router", Op("gemm", (tokens, ceil(moe.count / 16) * 16, hidden))
    yield "route", Op("route", (tokens, moe.count, moe.top_k))
    if (moe.shared_width and shared != "bf16") or (dispatches and shard.traffic != "bf16"):
        yield "quantize", Op("quantize", (tokens, hidden), "fp8")
    yield from _mlp(shard, SHARED_EXPERT, shared, tokens, hidden, shard.shared_width)
    yield "narrow", Op("gemm", (tokens, narrow, hidden), shared)
    if dispatches:
        # The library's dispatch and combine kernels pack and sum the rows themselves.
        yield "dispatch", Exchange("dispatch", "ep", token_bytes(narrow or hidden, shard.traffic), tokens)
        yield from expert_ops(shard, routed, rows, groups)
        yield "combine", Exchange("combine", "ep", 2 * (narrow or hidden), tokens)
    else:
        yield from expert_ops(shard, routed, rows, groups)
        copies = ceil(moe.top_k / shard.ep) + bool(moe.shared_width and not narrow)
        yield "weighted sum", Op("weighted_sum", (tokens, copies, narrow or hidden))
    yield "widen", Op("gemm", (tokens, hidden, narrow), shared)
    if moe.shared_width and (dispatches or narrow):
        yield "add shared", Op("weighted_sum", (tokens, 2, hidden))
    if not dispatches:
        yield from _sum_over_tp(shard, "mlp sum", tokens)
    elif shard.tp > 1 and tokens:
        yield "gather tokens", Exchange("all_gather", "tp", 2 * tokens * shard.tp * hidden)


def _layer(shard: Shard, kind: LayerKind, counts: Counts, batch: Batch) -> Items:
    if kind.attention:
        yield from _attention(shard, kind.attention, counts, batch)
    if kind.experts and shard.model.experts:
        yield from _experts(shard, shard.model.experts, kind.weights, kind.experts, counts)
    elif kind.width:
        yield from _norm(shard, "mlp norm", counts.tokens, activations(kind.weights))
        yield from _mlp(shard, "mlp", kind.weights, counts.tokens, shard.model.hidden, kind.width)
        yield from _sum_over_tp(shard, "mlp sum", counts.tokens)


def _embedding(shard: Shard, counts: Counts) -> Items:
    yield "embed", Op("gather", (counts.tokens, shard.model.hidden))
    yield from _sum_over_tp(shard, "embedding sum", counts.tokens)
    if shard.predicts_ahead:
        yield "join norm", Op("add_norm", (counts.tokens, shard.model.hidden))
        yield "join", Op("gemm", (counts.tokens, shard.model.hidden, 2 * shard.model.hidden))


def _head(shard: Shard, counts: Counts) -> Items:
    yield "final norm", Op("add_norm", (counts.sampled, shard.model.hidden))
    yield "logits", Op("gemm", (counts.sampled, shard.vocabulary, shard.model.hidden))
    if shard.tp > 1 and counts.sampled:
        yield "gather logits", Exchange("all_gather", "tp", 2 * counts.sampled * shard.vocabulary * shard.tp)
    yield "sample", Op("sample", (counts.sampled, shard.vocabulary * shard.tp))


def _block(name: str, repeat: int, items: Items, layer: LayerKind | None = None) -> Block:
    """Leaves out the ops that have nothing to work on."""
    kept = tuple(item for item in items if isinstance(item[1], Exchange) or all(item[1].shape))
    return Block(name, repeat, kept, layer)


def step_blocks(shard: Shard, batch: Batch, stage: int = 0, counts: Counts | None = None) -> list[Block]:
    """Each kind of layer once. `counts` stands in for the batch outside `attention_ops`."""
    counts = counts or Counts.of(shard, batch)
    blocks = [_block("embedding", 1, _embedding(shard, counts))] if stage == 0 else []
    for kind, layers in shard.stages[stage].items():
        blocks.append(_block(kind.name, layers, _layer(shard, kind, counts, batch), kind))
    if stage == shard.pp - 1:
        blocks.append(_block("head", 1, _head(shard, counts)))
    return blocks
