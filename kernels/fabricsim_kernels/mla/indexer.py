"""The indexer of sparse MLA (DeepSeek-V3.2): it scores a request's context, and chooses the tokens to attend to."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from fabricsim.spec.errors import InputError
from fabricsim_kernels import hopper
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.mla.decode import require
from fabricsim_kernels.mla.schedule import PAGE_TOKENS

SOURCE = Path(__file__).with_name("select.cu")
HEAD_SIZE = 128
_PROGRAMS = 2048
_STAGES = 5


@triton.jit(do_not_specialize=["new_tokens", "table_width", "split_pages"])
def _score(
    q, weights, keys, key_scales, page_table, lengths, out, new_tokens, heads, table_width, split_pages,
    PAGE: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * split_pages
    request, head, columns, places = row // new_tokens, tl.arange(0, HEADS), tl.arange(0, SIZE), tl.arange(0, PAGE)
    length = tl.load(lengths + request) - (new_tokens - 1 - tl.program_id(0) % new_tokens)
    queries = tl.load(q + (row * heads + tl.minimum(head, heads - 1))[None, :] * SIZE + columns[:, None])
    gains = tl.load(weights + row * heads + head, head < heads, 0.0)
    for page in range(first, tl.minimum(tl.minimum(first + split_pages, table_width), tl.cdiv(length, PAGE))):
        slots = tl.load(page_table + request * table_width + page).to(tl.int64) * PAGE + places
        products = tl.dot(tl.load(keys + slots[:, None] * SIZE + columns[None, :]), queries)
        scores = tl.sum(tl.maximum(products, 0.0) * gains[None, :], 1) * tl.load(key_scales + slots)
        tl.store(out + (row * table_width + page) * PAGE + places, scores, page * PAGE + places < length)


def _require_pages(page_table: Tensor, lengths: Tensor, requests: int, device: torch.device) -> None:
    require("page_table", page_table, (requests, page_table.shape[-1]), torch.int32, device)
    require("lengths", lengths, (requests,), torch.int32, device)


def score(q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    """For each new token and each token that it sees, the sum over heads of weight x max(0, q . key).

    q is [requests, new_tokens, heads, 128] in e4m3, and `weights` [requests, new_tokens, heads] carry its scales.
    keys are [pages, 64, 128] in e4m3, with positive `key_scales` [pages, 64]. `lengths` count the new tokens.
    The result is [requests, new_tokens, 64 x the table's width], and is not written for tokens that are not seen.
    """
    if q.ndim != 4 or not q.numel():
        raise InputError(f"q is {list(q.shape)}, but must be [requests, new_tokens, heads, {HEAD_SIZE}]")
    (requests, new_tokens, heads, _), width = q.shape, page_table.shape[-1]
    require("q", q, (requests, new_tokens, heads, HEAD_SIZE), FP8, q.device)
    require("weights", weights, (requests, new_tokens, heads), torch.float32, q.device)
    require("keys", keys, (len(keys), PAGE_TOKENS, HEAD_SIZE), FP8, q.device)
    require("key_scales", key_scales, (len(keys), PAGE_TOKENS), torch.float32, q.device)
    _require_pages(page_table, lengths, requests, q.device)
    out = weights.new_empty((requests, new_tokens, width * PAGE_TOKENS))
    split_pages = max(4, triton.cdiv(width * requests * new_tokens, _PROGRAMS))
    with torch.cuda.device_of(q):
        _score[requests * new_tokens, triton.cdiv(width, split_pages)](
            *(q, weights, keys, key_scales, page_table, lengths, out, new_tokens, heads, width, split_pages),
            *(PAGE_TOKENS, HEAD_SIZE, max(16, triton.next_power_of_2(heads))),
            num_stages=_STAGES,
        )
    return out


def choose(scores: Tensor, page_table: Tensor, lengths: Tensor, top_k: int) -> Tensor:
    """Each new token's best `top_k` tokens as page * 64 + place, in their own order, then -1 if it sees fewer.

    The result is [requests x new_tokens, top_k], the table that `Fp8MlaDecode(..., sparse=True)` takes.
    """
    if scores.ndim != 3 or top_k < 1:
        raise InputError(f"scores are {list(scores.shape)} and top_k is {top_k}: pass what score() gave, and 1 or more")
    (requests, new_tokens, _), width = scores.shape, page_table.shape[-1]
    require("scores", scores, (requests, new_tokens, width * PAGE_TOKENS), torch.float32, scores.device)
    _require_pages(page_table, lengths, requests, scores.device)
    if obstacle := hopper.missing(scores.device):
        raise InputError(f"the indexer cannot choose tokens, since {obstacle}")
    slots = page_table.new_empty((requests * new_tokens, top_k))
    sizes = (len(slots), new_tokens, width, top_k, hopper.usable_sms(scores.device))
    hopper.launch(hopper.load(SOURCE), "choose_tokens", scores, page_table, lengths, slots, *sizes)
    return slots


def reference(
    q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor, page_table: Tensor, lengths: Tensor
) -> Tensor:
    """`score` in float32, with minus infinity for the tokens that are not seen."""
    new_tokens = q.shape[1]
    out = weights.new_full((*q.shape[:2], page_table.shape[1] * PAGE_TOKENS), -torch.inf)
    for request, length in enumerate(lengths.tolist()):
        pages = page_table[request, : triton.cdiv(length, PAGE_TOKENS)]
        context = (keys.view(torch.uint8)[pages].view(FP8).float() * key_scales[pages, :, None]).flatten(0, 1)
        for token in range(new_tokens):
            seen = length - (new_tokens - 1 - token)
            out[request, token, :seen] = weights[request, token] @ (q[request, token].float() @ context[:seen].T).relu()
    return out
