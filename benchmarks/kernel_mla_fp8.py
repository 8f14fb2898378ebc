"""MLA decode from an FP8 cache against published H100 times and our BF16 kernel, then sparse MLA with its indexer.

    python benchmarks/kernel_mla_fp8.py OPERATORS

OPERATORS is a folder with mla_decode.csv; docs/kernels/mla-fp8.md gives its columns. The exit status is 1 if a shape
misses the target.
"""

import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from kernel_timing import check, cold_copies, median_us, require_hopper

from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.mla import indexer
from fabricsim_kernels.mla.decode import MlaDecode
from fabricsim_kernels.mla.fp8 import Fp8MlaDecode, rounded_queries
from fabricsim_kernels.mla.reference import mla_reference
from fabricsim_kernels.mla.schedule import KEY_SIZE, PAGE_TOKENS

SCALE = 192**-0.5
TARGET = 0.9
MAX_ERROR = 5e-3
TIMING = {"rounds": 3, "replays": 2}
POOL_PAGES = 2**18
INDEX_HEADS, TOP_K = 64, 2048
# Requests, context and heads.
BF16_CASES = [(1, 4096, 16), (128, 4096, 16), (128, 4096, 128)]
SPARSE_CASES = [(1, 32768, 16), (1, 131072, 16), (64, 8192, 128), (64, 32768, 128), (64, 131072, 128)]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


def page_tables(batch, context):
    """Tables that share no page of the pool, as many as keep L2 cold."""
    pages = batch * context // PAGE_TOKENS
    copies = min(POOL_PAGES // pages, max(4, cold_copies(pages * PAGE_TOKENS * KEY_SIZE, 32)))
    return torch.randperm(POOL_PAGES, dtype=torch.int32, device="cuda")[: copies * pages].view(copies, batch, -1)


def dense_calls(pool, batch, context, heads):
    q, tables, plan = (
        normal(batch, 1, heads, KEY_SIZE),
        page_tables(batch, context),
        Fp8MlaDecode([context] * batch, heads),
    )
    expected = mla_reference(rounded_queries(q[-1:]), pool, tables[0, -1:], [context], SCALE)
    check(f"{batch} x {context} with {heads} heads", plan(q, pool, tables[0], SCALE)[-1:], expected, MAX_ERROR)
    return [partial(plan, q, pool, table, SCALE) for table in tables]


def against_published(operators, pool):
    table = pd.read_csv(operators / "mla_decode.csv").query("gpu.str.contains('H100') and kv_dtype == 'fp8'")
    rows = []
    for (heads, batch, cached), published_us in (
        table.groupby(["heads", "batch", "cached_tokens"]).time_us.min().items()
    ):
        ours_us = median_us({"ours": dense_calls(pool, batch, cached + 1, heads)}, **TIMING)["ours"]
        rows.append({"heads": heads, "batch": batch, "context": cached + 1, "ours": ours_us, "published": published_us})
    return pd.DataFrame(rows)


def against_bf16(pool):
    for batch, context, heads in BF16_CASES:
        fp8_calls, plan = dense_calls(pool, batch, context, heads), MlaDecode([context] * batch, heads, 1, "split")
        q, table = normal(batch, 1, heads, KEY_SIZE), torch.randperm(batch * context // PAGE_TOKENS).int().cuda()
        caches = [normal(len(table), PAGE_TOKENS, KEY_SIZE) for _ in fp8_calls]
        bf16_calls = [partial(plan, q, cache, table.view(batch, -1), SCALE) for cache in caches]
        times_us = median_us({"FP8": fp8_calls, "BF16": bf16_calls}, **TIMING)
        print(f"{batch} x {context}, {heads} heads:", ", ".join(f"{name} {us:.1f}" for name, us in times_us.items()))


def sparse(pool, keys, key_scales, batch, context, heads):
    q, tables = normal(batch, 1, heads, KEY_SIZE), page_tables(batch, context)
    index_q, weights = (
        normal(batch, 1, INDEX_HEADS, indexer.HEAD_SIZE, dtype=FP8),
        normal(batch, 1, INDEX_HEADS).float(),
    )
    lengths, plan = tables.new_full((batch,), context), Fp8MlaDecode([TOP_K] * batch, heads, sparse=True)
    score = partial(indexer.score, index_q, weights, keys, key_scales)
    scores = score(tables[0], lengths)
    expected = indexer.reference(index_q[:1], weights[:1], keys, key_scales, tables[0, :1], lengths[:1])
    check("the indexer", scores[:1], expected, MAX_ERROR)

    def whole(table):
        return plan(q, pool, indexer.choose(score(table, lengths), table, lengths, TOP_K), SCALE)

    contenders = {
        "score": [partial(score, table, lengths) for table in tables],
        "choose": [partial(indexer.choose, scores, table, lengths, TOP_K) for table in tables],
        "torch.topk": [partial(scores.topk, TOP_K, sorted=False)] * len(tables),
        "attend": [partial(plan, q, pool, indexer.choose(scores, table, lengths, TOP_K), SCALE) for table in tables],
        "whole": [partial(whole, table) for table in tables],
        "dense": dense_calls(pool, batch, context, heads),
    }
    times = ", ".join(f"{name} {us:.1f}" for name, us in median_us(contenders, **TIMING).items())
    print(f"Sparse, {batch} x {context}, {heads} heads: {times}")


def make_pool():
    return torch.cat([normal(POOL_PAGES // 16, PAGE_TOKENS, KEY_SIZE, dtype=FP8) for _ in range(16)])


def all_sparse(pool):
    keys = normal(POOL_PAGES, PAGE_TOKENS, indexer.HEAD_SIZE, dtype=FP8)
    key_scales = 0.5 + torch.rand(POOL_PAGES, PAGE_TOKENS, device="cuda")
    for case in SPARSE_CASES:
        sparse(pool, keys, key_scales, *case)


def main(operators):
    require_hopper()
    pool = make_pool()
    times = against_published(operators, pool)
    times["speed"] = times.published / times.ours
    for column, title in ("ours", "Time"), ("speed", "Published time over ours"):
        print(f"{title}\n{times.pivot_table(column, ['heads', 'batch'], 'context').round(2).to_string()}")
    missed = int((times.speed < TARGET).sum())
    print(f"Median {times.speed.median():.2f}, least {times.speed.min():.2f}; {missed} of {len(times)} under {TARGET}")
    against_bf16(pool)
    all_sparse(pool)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
