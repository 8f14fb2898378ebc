"""Random numbers that depend only on where they are used, and rounding with them that keeps the mean."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Reals = NDArray[np.floating]

# What rounding up or down at random adds to a variance.
_ROUNDING_VARIANCE = 1 / 6

_OFFSET_BITS = 18
_MASK = 2**64 - 1


class Noise(NamedTuple):
    normal: Reals
    uniform: Reals


def mix(key: int, value: int) -> int:
    """A 64-bit hash of both: the output function of SplitMix64."""
    bits = (key + (int(value) + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


@lru_cache(maxsize=8)
def _windows(size: int) -> Noise:
    """Every run of `size` numbers in a table. Copying one is many times faster than generating it."""
    random, length = np.random.default_rng(0), 2**_OFFSET_BITS + size
    normal = random.standard_normal(length, np.float32)
    uniform = random.random(length, np.float32)
    return Noise(sliding_window_view(normal - normal.mean(), size), sliding_window_view(uniform, size))


def step_noise(key: int, steps: range, shape: tuple[int, ...]) -> Noise:
    """[steps, *shape]. A step's numbers depend only on the key and the step."""
    hashes = np.array([mix(key, step) >> 1 for step in steps])
    windows, mask = _windows(math.prod(shape)), 2**_OFFSET_BITS - 1
    normal, uniform = windows.normal[hashes & mask], windows.uniform[hashes >> _OFFSET_BITS & mask]
    return Noise(normal.reshape(-1, *shape), uniform.reshape(-1, *shape))


def whole_number(mean: Reals, variance: Reals, low: Reals | None, high: Reals, noise: Noise) -> Reals:
    """A whole number from `low`, or from 0, to `high`. It overwrites `mean` and `variance`.

    The noise is cut off equally on both sides, since cutting one tail would shift the mean.
    """
    room = np.minimum(mean, high - mean) if low is None else np.maximum(np.minimum(mean - low, high - mean), 0)
    variance -= _ROUNDING_VARIANCE
    np.maximum(variance, 0, out=variance)
    offset = np.sqrt(variance, out=variance)
    offset *= noise.normal
    np.minimum(offset, room, out=offset)
    np.maximum(offset, np.negative(room, out=room), out=offset)
    mean += offset
    mean += noise.uniform
    np.floor(mean, out=mean)
    if low is not None:
        np.maximum(mean, low, out=mean)
    np.minimum(mean, high, out=mean)
    return mean
