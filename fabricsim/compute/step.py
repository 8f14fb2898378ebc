"""The ops and collectives that one GPU runs for one batch."""

from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple

from fabricsim.collectives.experts import token_bytes
from fabricsim.compute.model import Experts, Latent
from fabricsim.compute.ops import Op, Precision
from fabricsim.compute.shard import LayerKind, Shard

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


def _activations(weights: Precision) -> Precision:
    return "bf16" if weights == "bf16" else "fp8"


def _sum_over_tp(shard: Shard, name: str, tokens: int) -> Items:
    if shard.tp > 1 and tokens:
        yield name, Exchange("all_reduce", "tp", 2 * tokens * shard.model.hidden)


def _mlp(
    shard: Shard, name: str, weights: Precision, rows: int, width: int, groups: int = 1
) -> Iterator[tuple[str, Op]]:
    kind, first = ("gemm", (rows,)) if groups == 1 else ("grouped_gemm", (groups, rows))
    yield f"{name} up", Op(kind, (*first, 2 * width, shard.model.hidden), weights)
    yield f"{name} swiglu", Op("swiglu", (rows, width), _activations(weights))
    yield f"{name} down", Op(kind, (*first, shard.model.hidden, width), weights)


def attention_ops(shard: Shard, batch: Batch, window: int | None) -> Iterator[tuple[str, Op]]:
    """The ops whose cost depends on the context. Requests of unequal length count as equal ones of the same work."""
    latent, size, heads = shard.model.latent, shard.model.head_size, shard.heads
    if requests := batch.decode_requests:
        context = max(batch.new_tokens, min(batch.decode_context // requests, window or batch.decode_context))
        shape = (requests, batch.new_tokens, context, heads)
        if latent:
            yield "attention", Op("mla_decode", (*shape, latent.kv_rank, latent.rope_size), shard.cache)
        else:
            yield "attention", Op("decode_attention", (*shape, shard.kv_heads, size), shard.cache)
    if tokens := sum(new for _, new in batch.chunks):
        requests = len(batch.chunks)
        seen = sum(new * (past + (new + 1) / 2) for past, new in batch.chunks) / tokens
        if window and seen > window:
            # Cut into pieces that each see one window.
            requests, seen = max(requests, tokens // window), window
        new = ceil(tokens / requests)
        shape = (requests, new, max(new, round(seen + (new - 1) / 2)), heads)
        sizes = (shard.kv_heads, size, size)
        if latent:
            rows, columns = sum(map(sum, batch.chunks)), heads * (size + latent.value_size)
            yield "expand cache", Op("gemm", (rows, columns, latent.kv_rank), shard.dense_weights)
            sizes = (heads, size + latent.rope_size, latent.value_size)
        yield "prefill attention", Op("prefill_attention", (*shape, *sizes), shard.cache)


def _latent_attention(shard: Shard, latent: Latent, counts: Counts, core: Items) -> Items:
    """Decoding absorbs the key and value projections into the query and the output, and attends over the latent."""
    model, weights, tokens, heads = shard.model, shard.dense_weights, counts.tokens, shard.heads
    down = latent.query_rank + latent.kv_rank + latent.rope_size
    yield "latents", Op("gemm", (tokens, down, model.hidden), weights)
    yield "query norm", Op("norm", (tokens, latent.query_rank), _activations(weights))
    yield "kv norm", Op("norm", (tokens, latent.kv_rank), _activations(shard.cache))
    columns = heads * (model.head_size + latent.rope_size)
    yield "queries", Op("gemm", (tokens, columns, latent.query_rank or model.hidden), weights)
    yield "rope", Op("rope", (tokens, heads, 1, latent.rope_size), shard.cache)
    yield "absorb keys", Op("batched_gemm", (heads, counts.decode_tokens, latent.kv_rank, model.head_size))
    yield from core
    yield "absorb values", Op("batched_gemm", (heads, counts.decode_tokens, latent.value_size, latent.kv_rank))


def _attention(shard: Shard, counts: Counts, core: Items) -> Items:
    model, weights, tokens = shard.model, shard.dense_weights, counts.tokens
    yield "attention norm", Op("add_norm", (tokens, model.hidden), _activations(weights))
    if model.latent:
        yield from _latent_attention(shard, model.latent, counts, core)
    else:
        yield "qkv", Op("gemm", (tokens, (shard.heads + 2 * shard.kv_heads) * model.head_size, model.hidden), weights)
        yield "rope", Op("rope", (tokens, shard.heads, shard.kv_heads, model.head_size), shard.cache)
        yield from core
    columns = shard.heads * (model.latent.value_size if model.latent else model.head_size)
    if weights != "bf16":
        yield "quantize", Op("quantize", (tokens, columns), "fp8")
    yield "attention out", Op("gemm", (tokens, model.hidden, columns), weights)
    yield from _sum_over_tp(shard, "attention sum", tokens)


def expert_ops(shard: Shard, rows: int, experts_read: int) -> Iterator[tuple[str, Op]]:
    """The ops whose cost depends on the router's draw."""
    if shard.dp == 1:
        yield "gather", Op("gather", (rows, shard.model.hidden), _activations(shard.weights))
    yield from _mlp(shard, "experts", shard.weights, rows, shard.expert_width, experts_read)


def _experts(shard: Shard, moe: Experts, counts: Counts) -> Items:
    hidden, dispatches = shard.model.hidden, shard.dp > 1
    tokens = ceil(counts.tokens / shard.tp) if dispatches else counts.tokens
    rows = ceil(counts.expert_tokens * moe.top_k / shard.ep)
    # Only the experts that get a token are read.
    chance = 1 - (1 - moe.top_k / moe.count) ** (rows * moe.count / (moe.top_k * shard.experts))
    groups = min(rows, max(1, round(shard.experts * chance)))
    yield "mlp norm", Op("add_norm", (counts.tokens, hidden))
    yield "router", Op("gemm", (tokens, ceil(moe.count / 16) * 16, hidden))
    yield "route", Op("route", (tokens, moe.count, moe.top_k))
    if (moe.shared_width and shard.dense_weights != "bf16") or (dispatches and shard.traffic != "bf16"):
        yield "quantize", Op("quantize", (tokens, hidden), "fp8")
    yield from _mlp(shard, SHARED_EXPERT, shard.dense_weights, tokens, shard.shared_width)
    if not dispatches:
        yield from expert_ops(shard, rows, groups)
        copies = ceil(moe.top_k / shard.ep) + bool(moe.shared_width)
        yield "weighted sum", Op("weighted_sum", (tokens, copies, hidden))
        yield from _sum_over_tp(shard, "mlp sum", tokens)
        return
    # The library's dispatch and combine kernels pack and sum the rows themselves.
    yield "dispatch", Exchange("dispatch", "ep", token_bytes(hidden, shard.traffic), tokens)
    yield from expert_ops(shard, rows, groups)
    yield "combine", Exchange("combine", "ep", 2 * hidden, tokens)
    if moe.shared_width:
        yield "add shared", Op("weighted_sum", (tokens, 2, hidden))
    if shard.tp > 1 and tokens:
        yield "gather tokens", Exchange("all_gather", "tp", 2 * tokens * shard.tp * hidden)


def _layer(shard: Shard, kind: LayerKind, counts: Counts, batch: Batch) -> Items:
    yield from _attention(shard, counts, attention_ops(shard, batch, kind.window))
    if kind.experts and shard.model.experts:
        yield from _experts(shard, shard.model.experts, counts)
    else:
        yield "mlp norm", Op("add_norm", (counts.tokens, shard.model.hidden), _activations(shard.dense_weights))
        yield from _mlp(shard, "mlp", shard.dense_weights, counts.tokens, shard.width)
        yield from _sum_over_tp(shard, "mlp sum", counts.tokens)


def _embedding(shard: Shard, counts: Counts) -> Items:
    yield "embed", Op("gather", (counts.tokens, shard.model.hidden))
    yield from _sum_over_tp(shard, "embedding sum", counts.tokens)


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
