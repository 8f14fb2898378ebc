"""Ops that a calibration may lack, each with an op of the same arithmetic and memory traffic that all of them time."""

from fabricsim.compute.ops import Op, copy_of
from fabricsim.spec.units import ceil_div

OPTIONAL_KINDS = ("sparse_mla_decode", "index_scores", "top_k", "convolve", "state_update")


def same_work(op: Op) -> Op:
    kind, shape, precision = op
    if kind == "sparse_mla_decode":
        return Op("mla_decode", (shape[0], 1, *shape[1:]), precision)
    if kind == "index_scores":
        # Scores need no values, so they are the work of attention over half as many entries.
        requests, new_tokens, context, heads, head_size = shape
        half = max(new_tokens, ceil_div(context, 2))
        return Op("decode_attention", (requests, new_tokens, half, heads, 1, head_size), precision)
    if kind == "top_k":
        # One pass over FP32 scores.
        return Op("sample", (shape[0], 2 * shape[1]))
    return copy_of(round(op.work()[1]))
