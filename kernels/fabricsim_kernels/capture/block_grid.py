"""The shapes on which a calibration times the decode megakernel, and the whole steps that score it."""

from math import exp, log
from random import Random

from fabricsim.compute.grid import HeldOut
from fabricsim.compute.ops import Op, Precision
from fabricsim.compute.step import Batch

_MAX_BYTES = 1.5e9


def _draw(random: Random) -> tuple[Op, Op]:
    """The blocks of an invented model's layer on one of `tp` GPUs."""

    def between(low: float, high: float, step: int = 1) -> int:
        return max(1, round(exp(random.uniform(log(low), log(high))) / step)) * step

    hidden, tp, size = between(1024, 16384, 512), random.choice((1, 2, 4, 8)), random.choice((64, 128, 128, 128))
    heads = between(hidden / size / tp, 2 * hidden / size / tp)
    group = min(heads, random.choice((1, 4, 4, 6, 8, 8, 8, 16)))
    heads, kv_heads = heads // group * group, heads // group
    new_tokens = random.choice((1, 1, 1, 2, 4))
    requests = between(0.7, 16 // new_tokens)
    precision: Precision = random.choice(("bf16", "fp8"))
    cache_bytes = 1 if precision == "fp8" and random.random() < 0.75 else 2
    shape = (requests, new_tokens, between(256, 65536), hidden, heads, kv_heads, size, cache_bytes)
    width = between(2 * hidden / tp, 6 * hidden / tp, 16)
    return Op("attention_block", shape, precision), Op("mlp_block", (requests * new_tokens, hidden, width), precision)


def block_grid() -> list[Op]:
    random = Random(0)
    ops: list[Op] = []
    for number in range(360):
        # An MLP has fewer sizes to cover.
        ops += _draw(random)[: 1 if number % 3 else 2]
    return [op for op in dict.fromkeys(ops) if op.work()[1] <= _MAX_BYTES]


# Model, tp, precision, requests, context and new tokens.
_STEPS: tuple[tuple[str, int, Precision, int, int, int], ...] = (
    ("llama-3.1-70b", 8, "fp8", 1, 1024, 1),
    ("llama-3.1-70b", 4, "bf16", 12, 3000, 1),
    ("llama-3.1-8b", 1, "bf16", 1, 1024, 1),
    ("llama-3.1-405b", 8, "fp8", 2, 9000, 4),
    ("qwen3-32b", 2, "fp8", 4, 2500, 1),
    ("qwen3-32b", 8, "bf16", 1, 30000, 2),
    ("qwen3-30b-a3b", 1, "bf16", 3, 700, 1),
    ("mixtral-8x7b", 4, "fp8", 6, 5000, 1),
)
HELD_OUT = tuple(
    HeldOut(model, tp, 1, precision, Batch(requests, requests * context, new_tokens), "megakernel")
    for model, tp, precision, requests, context, new_tokens in _STEPS
)
