"""How many stages of shared memory an SM of the decode megakernel works through.

A stage takes about as long however empty it is, so their count limits shapes that fill them badly.
"""

from math import ceil

from fabricsim.compute.fusion import LATENT_RANK, LATENT_ROPE
from fabricsim.compute.ops import ELEMENT_BYTES, Op, OpPrecision

# These follow the kernel, on the GPUs that it runs on.
_SMS, _ROWS, _ROW_BYTES, _OCTET = 132, 16, 2048, 8


def _projection(precision: OpPrecision, units: int, columns: int, gated: bool = False) -> int:
    multiple = _ROWS // 2 if precision == "fp8-block" else 1
    share, row_bytes = ceil(units / _SMS / multiple) * multiple, columns * ELEMENT_BYTES[precision]
    stage_units = _ROWS // 2 if gated else 4 * _ROWS if 4 * row_bytes <= _ROW_BYTES else _ROWS
    return ceil(share / stage_units) * ceil(row_bytes / _ROW_BYTES)


def _mlp(precision: OpPrecision, hidden: int, width: int, count: int = 1) -> int:
    return _projection(precision, count * width, hidden, gated=True) + count * _projection(precision, hidden, width)


def _attention(tiles: int, stages: int, cache_bytes: int) -> int:
    """A stage of FP8 holds twice the keys, and counts twice."""
    return ceil(tiles / _SMS) * ceil(stages / max(1, _SMS // tiles)) * (2 if cache_bytes == 1 else 1)


def octets(op_kind: str, shape: tuple[int, ...]) -> int:
    """Of tokens. The kernel has a build for each number."""
    return ceil(shape[0] * (shape[1] if op_kind in ("attention_block", "latent_block") else 1) / _OCTET)


def stage_flops(op: Op) -> float:
    """What the tensor cores would do for eight tokens if every stage of the busiest SM were full, on all SMs."""
    kind, shape, precision = op
    if kind == "mlp_block":
        weights, cached = _mlp(precision, *shape[1:]), 0
    elif kind == "experts_block":
        (_, hidden, experts, _, shared_width, width, read), cached = shape, 0
        weights = _projection("bf16", experts, hidden) + _mlp(precision, hidden, shared_width)
        weights += _mlp(precision, hidden, width, read)
    elif kind == "attention_block":
        requests, new_tokens, context, hidden, heads, kv_heads, size, cache_bytes = shape
        tiles = requests * kv_heads * ceil(new_tokens * heads / kv_heads / _OCTET)
        weights = _projection(precision, (heads + 2 * kv_heads) * size, hidden)
        weights += _projection(precision, hidden, heads * size)
        cached = _attention(tiles, ceil(2 * context * size * cache_bytes / (_ROWS * _ROW_BYTES)), cache_bytes)
    else:
        requests, new_tokens, context, hidden, heads, query_rank, size, value_size, cache_bytes = shape
        tiles = requests * ceil(new_tokens * heads / _ROWS)
        weights = _projection(precision, query_rank + LATENT_RANK + LATENT_ROPE, hidden)
        weights += _projection(precision, heads * (size + LATENT_ROPE), query_rank)
        weights += _projection("bf16", heads * LATENT_RANK, size) + _projection("bf16", heads * value_size, LATENT_RANK)
        weights += _projection(precision, hidden, heads * value_size)
        cached = _attention(tiles, ceil(context * cache_bytes / 64), cache_bytes)
    return (weights + cached) * _SMS * _ROWS * _ROW_BYTES * _OCTET
