"""Grouped-query decode over a paged cache. Long contexts are split among programs, and a second kernel merges them."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

# Three for each SM of an H100 or H200.
_PROGRAMS = 396
# What starting a program and merging the splits cost, as pages.
_START_PAGES, _MERGE_PAGES = 4, 16
# Two pages in flight: the lookup in the page table takes stages of its own.
_STAGES = 5
_MAX_SPLITS = 64
_MIN_PAGES = 4
_LOG2_E = 1.4426950408889634


@triton.jit(do_not_specialize=["new_tokens", "group", "kv_heads", "table_width", "split_pages"])
def _attend(
    q, keys, values, page_table, lengths, out, log_sums, scale, new_tokens, group, kv_heads, table_width, split_pages,
    PAGE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    request, kv_head, split = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads, tl.program_id(1)
    # A row is one new token and one of the query heads that share this key head.
    rows, columns, slots = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, PAGE)
    token, used = rows // group, rows < new_tokens * group
    places = ((request.to(tl.int64) * new_tokens + token) * kv_heads + kv_head) * group + rows % group
    inside = used[:, None] & (columns < SIZE)[None, :]
    queries = tl.load(q + places[:, None] * SIZE + columns[None, :], inside, 0.0)
    if keys.dtype.element_ty.is_fp8():
        # FP8 widens to FP16 in one instruction, and to BF16 in several.
        queries = queries.to(tl.float32).to(tl.float16)
    length = tl.load(lengths + request)
    visible = length - new_tokens + 1 + token
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, BLOCK], tl.float32)
    for page in range(split * split_pages, tl.minimum((split + 1) * split_pages, tl.cdiv(length, PAGE))):
        first = (tl.load(page_table + request * table_width + page).to(tl.int64) * kv_heads + kv_head) * PAGE * SIZE
        entries = first + slots[:, None] * SIZE + columns[None, :]
        # The rest of the last page may hold anything, NaN included.
        written = (page * PAGE + slots < length)[:, None] & (columns < SIZE)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + entries, written, 0.0).to(queries.dtype))) * scale
        scores = tl.where(page * PAGE + slots[None, :] < visible[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(values + entries, written, 0.0).to(queries.dtype)
        result = tl.dot(shares.to(queries.dtype), v, result * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(shares, 1)
    places, total = places * tl.num_programs(1) + split, tl.maximum(total, 1e-30)
    tl.store(out + places[:, None] * SIZE + columns[None, :], result / total[:, None], inside)
    tl.store(log_sums + places, peak + tl.log2(total), used)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_sums, out, splits, SIZE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    row, split, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    sums = tl.load(log_sums + row * splits + split, split < splits, -float("inf"))
    shares = tl.exp2(sums - tl.max(sums))
    inside = (split < splits)[:, None] & (columns < SIZE)[None, :]
    part = tl.load(parts + (row * splits + split)[:, None] * SIZE + columns[None, :], inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, tl.sum(part * shares[:, None], 0) / tl.sum(shares), columns < SIZE)


@lru_cache(maxsize=4096)
def pages_of_a_split(programs: int, pages: int, fp8: bool) -> int:
    """In BF16, half a wave of programs saturates the memory. FP8 is bound by the SMs, and needs full waves."""

    def time(length: int) -> int:
        splits = triton.cdiv(pages, length)
        waves: int = triton.cdiv(programs * splits, _PROGRAMS)
        return waves * (length + _START_PAGES) + _MERGE_PAGES * int(splits > 1)

    least = min(_MAX_SPLITS, max(1, _PROGRAMS // programs))
    lengths: list[int] = [max(_MIN_PAGES, triton.cdiv(pages, splits)) for splits in range(least, _MAX_SPLITS + 1)]
    best = min(lengths, key=time)
    # A wave that is not full runs a little faster, so a small gain is none.
    return best if fp8 and time(best) < 0.85 * time(lengths[0]) else lengths[0]


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    (requests, new_tokens, heads, size), (_, kv_heads, page, _) = q.shape, keys.shape
    group, pages, block = heads // kv_heads, page_table.shape[1], max(16, triton.next_power_of_2(size))
    tile_rows = 16 if new_tokens * group <= 16 else 64
    tiles = triton.cdiv(new_tokens * group, tile_rows)
    split_pages = pages_of_a_split(requests * kv_heads * tiles, pages, keys.itemsize == 1)
    splits, rows = triton.cdiv(pages, split_pages), requests * new_tokens * heads
    parts, log_sums = q.new_empty((rows, splits, size)), q.new_empty((rows, splits), dtype=torch.float32)
    _attend[(requests * kv_heads, splits, tiles)](
        *(q, keys, values, page_table, lengths, parts, log_sums, size**-0.5 * _LOG2_E),
        *(new_tokens, group, kv_heads, pages, split_pages, page, size, block, tile_rows),
        num_warps=4,
        num_stages=_STAGES,
    )
    if splits == 1:
        return parts.view_as(q)
    out = torch.empty_like(q)
    _merge[(rows,)](parts, log_sums, out, splits, size, block, 8 if splits <= 8 else _MAX_SPLITS, num_warps=2)
    return out
