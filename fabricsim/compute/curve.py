"""One kind of op's time as a function of its shape: a fitted roofline, and a smooth correction for what it misses."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray

from fabricsim.compute.fusion import MEGAKERNEL_KINDS
from fabricsim.compute.megakernel_stages import octets, stage_flops
from fabricsim.compute.ops import Op, Work

Floats = NDArray[np.float64]

# The roofline's corner is rounded: time = latency + (memory^p + arithmetic^p)^(1/p).
_SHARPNESS = 3.0
# The correction is a Gaussian process over the logarithms of the shape. It fades to 1 away from the measurements.
_REACH_OCTAVES = 8.0
_NOISE = 0.01


def tiled_work(op: Op) -> Work:
    """Prefill kernels take queries 128 at a time, and pay about a tile of keys for the diagonal and one to start."""
    flops, traffic_bytes = op.work()
    if op.kind == "prefill_attention":
        _, new, context, *_ = op.shape
        flops *= ceil(new / 128) * 128 / new * (1 + 192 / (context - (new - 1) / 2))
    return stage_flops(op) if op.kind in MEGAKERNEL_KINDS else flops, traffic_bytes


def _features(kind: str, shape: tuple[int, ...]) -> tuple[float, ...]:
    """The shape in the terms that kernels divide their work by."""
    if kind == "grouped_gemm":
        groups, m, n, k = shape
        return groups, max(1, m / groups), n, k
    if kind == "decode_attention":
        requests, new_tokens, context, heads, kv_heads, size = shape
        return requests * kv_heads, context, max(16, new_tokens * heads / kv_heads) ** 2, size**2, 16 ** (kv_heads > 1)
    if kind == "mla_decode":
        requests, new_tokens, context, heads, _, _ = shape
        return requests, context, max(16, new_tokens * heads) ** 2
    if kind == "sparse_mla_decode":
        tokens, chosen, heads, _, _ = shape
        return tokens, chosen, max(16, heads) ** 2
    if kind == "index_scores":
        requests, new_tokens, context, heads, _ = shape
        return requests, new_tokens, context, max(16, heads) ** 2
    if kind == "state_update":
        requests, heads, *sizes = shape
        return requests * heads, *sizes
    if kind == "prefill_attention":
        requests, new_tokens, context, heads, _, key_size, _ = shape
        return requests * heads * max(1, new_tokens / 128), new_tokens, context, key_size**2
    if kind == "rope_attention":
        requests, tokens, heads, kv_heads, _ = shape
        return requests * heads * max(1, tokens / 128), tokens, heads / kv_heads
    if kind == "latent_block":
        requests, new_tokens, context, hidden, heads, query_rank, _, _, cache_bytes = shape
        return requests, new_tokens, context, hidden, heads**2, query_rank, cache_bytes, octets(kind, shape) ** 2
    if kind == "experts_block":
        tokens, hidden, experts, _, shared_width, width, experts_read = shape
        # The width of experts that are not read cannot matter.
        width = width if experts_read else 64
        return tokens, hidden, experts**0.5, shared_width + 64, width, experts_read + 0.25, octets(kind, shape) ** 2
    if kind in MEGAKERNEL_KINDS:
        return *shape, octets(kind, shape) ** 2
    return shape


def _places(kind: str, shapes: Sequence[tuple[int, ...]]) -> Floats:
    return np.asarray(np.log2([_features(kind, shape) for shape in shapes]) / _REACH_OCTAVES)


def _similarity(left: Floats, right: Floats) -> Floats:
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return np.asarray((1 + distance) * np.exp(-distance))


def _fit_roofline(flops: Floats, traffic_bytes: Floats, time_ns: Floats) -> tuple[Floats, Floats]:
    """Latency, time per byte and time per FLOP, by Gauss-Newton on the log error; and that error."""
    amounts = np.stack([np.ones_like(flops), traffic_bytes, flops])
    costs = 1 / np.maximum((amounts / time_ns).max(axis=1), 1e-9) * amounts.any(axis=1)
    limits = costs / 4, costs * 16
    for _ in range(40):
        latency, memory, arithmetic = costs[:, None] * amounts
        work = (memory**_SHARPNESS + arithmetic**_SHARPNESS) ** (1 / _SHARPNESS)
        error = np.log(time_ns / (latency + work))
        shares = [latency, *(work * (part / work) ** _SHARPNESS for part in (memory, arithmetic))]
        slopes = np.stack(shares) / (latency + work)
        fitted = costs
        change = np.linalg.solve(slopes @ slopes.T + 0.1 * np.eye(3), slopes @ error)
        costs = np.clip(costs * np.exp(change.clip(-0.5, 0.5)), *limits)
    return fitted, error


class Curve:
    def __init__(self, ops: Sequence[Op], time_ns: Sequence[float]) -> None:
        flops, traffic_bytes = np.array([tiled_work(op) for op in ops], dtype=float).T
        costs, error = _fit_roofline(flops, traffic_bytes, np.array(time_ns))
        self.latency_ns, self.ns_per_byte, self.ns_per_flop = map(float, costs)
        self._kind, shapes = ops[0].kind, [op.shape for op in ops]
        self.largest = tuple(map(max, zip(*shapes, strict=True)))
        self._places = _places(self._kind, shapes)
        similarity = _similarity(self._places, self._places)
        self._weights = np.linalg.solve(similarity + _NOISE * np.eye(len(ops)), error)
        self.correction = lru_cache(maxsize=2**12)(self._correction)

    def _correction(self, shape: tuple[int, ...]) -> float:
        # Rounded, so that results do not depend on the machine's linear algebra.
        return round(float(np.exp(_similarity(_places(self._kind, [shape]), self._places)[0] @ self._weights)), 4)

    def roofline_ns(self, flops: float, traffic_bytes: float) -> float:
        memory, arithmetic = traffic_bytes * self.ns_per_byte, flops * self.ns_per_flop
        return float(self.latency_ns + (memory**_SHARPNESS + arithmetic**_SHARPNESS) ** (1 / _SHARPNESS))


@lru_cache(maxsize=256)
def fit_curve(points: tuple[tuple[Op, float], ...]) -> Curve:
    """Cached, since every point of a sweep asks for the same fits."""
    return Curve(*zip(*points, strict=True))
