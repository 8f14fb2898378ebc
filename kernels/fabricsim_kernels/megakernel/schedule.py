"""How each op is shared among the SMs. It depends on shapes alone, so it needs neither a GPU nor PyTorch."""

from math import ceil
from typing import NamedTuple

from fabricsim.compute.fusion import LATENT_RANK, MAX_TOKENS

PAGE = 64
# The rows of weights that have the same block scales, and the units of a gated tile.
HALF_TILE = 8

# These follow the kernel's constants.
_STAGE_KEY_BYTES = 16384
_QUERY_ROWS = 8
_LATENT_STAGE_KEYS = 64
_LATENT_QUERY_ROWS = 16
_MERGE_SPLITS = 8
_SUMS_BYTES = 8 * 66 * 4
_SCRATCH_BYTES = MAX_TOKENS * _SUMS_BYTES

# Up to here it is quicker for every SM to repeat a norm or a merge than to wait for one that did it.
_REPEATED_NORM_TOKENS = 2
_REPEATED_MERGE_BYTES = 2**14
# Attention's stages on one SM that the loader has ready before the queries are.
_EARLY_STAGES = 2
# A split of latents writes as much as 14 of its keys hold, so shorter ones cost more in the merge than they save.
_LEAST_LATENT_KEYS = 64


class Shares(NamedTuple):
    """SMs 0 to `workers` - 1 each take `share` of the `units`, the last perhaps fewer."""

    workers: int
    units: int
    share: int


def deal(units: int, sms: int, multiple: int = 1) -> Shares:
    share = ceil(units / sms / multiple) * multiple
    return Shares(ceil(units / share), units, share)


def _fits_panel(tokens: int, columns: int) -> bool:
    return tokens * (_SUMS_BYTES + 2 * columns) <= _SCRATCH_BYTES


def repeats_norm(tokens: int, hidden: int) -> bool:
    return tokens <= _REPEATED_NORM_TOKENS and _fits_panel(tokens, hidden)


class AttentionPlan(NamedTuple):
    # Of each request's context.
    splits: int
    pieces: Shares
    # Whether every SM of the output projection merges the splits for itself.
    repeats_merge: bool
    # A unit is a lane, and `share` lanes merge eight values.
    merge: Shares


def _merge(splits: int, values: int, sms: int) -> Shares:
    lanes = 1 << (ceil(splits / _MERGE_SPLITS) - 1).bit_length()
    items = values // 8 * lanes
    return Shares(min(sms, ceil(items / 32)), items, lanes)


def plan_attention(
    requests: int, new_tokens: int, context: int, heads: int, kv_heads: int, head_size: int, cache_bytes: int, sms: int
) -> AttentionPlan:
    """`context` is the most that a request may hold, and `cache_bytes` the size of a cached value."""
    tokens, columns = requests * new_tokens, heads * head_size
    tiles = requests * kv_heads * ceil(new_tokens * heads // kv_heads / _QUERY_ROWS)
    stages = ceil(context * head_size * cache_bytes / _STAGE_KEY_BYTES)
    splits = max(1, min(stages, sms // tiles, 32 * _MERGE_SPLITS))
    few = _REPEATED_MERGE_BYTES // (2 * tokens * columns) if _fits_panel(tokens, columns) else 0
    if stages <= _EARLY_STAGES:
        splits = 1
    elif stages <= _EARLY_STAGES * few:
        splits = min(splits, few)
    splits = ceil(stages / ceil(stages / splits))
    return AttentionPlan(splits, deal(tiles * splits, sms), splits <= few, _merge(splits, tokens * columns, sms))


def plan_latent_attention(
    requests: int, new_tokens: int, context: int, heads: int, cache_bytes: int, sms: int
) -> AttentionPlan:
    tiles = requests * ceil(new_tokens * heads / _LATENT_QUERY_ROWS)
    stages = ceil(context * cache_bytes / _LATENT_STAGE_KEYS)
    splits = max(1, min(context // _LEAST_LATENT_KEYS, stages, sms // tiles, 32 * _MERGE_SPLITS))
    splits = ceil(stages / ceil(stages / splits))
    merge = _merge(splits, requests * new_tokens * heads * LATENT_RANK, sms)
    return AttentionPlan(splits, deal(tiles * splits, sms), False, merge)
