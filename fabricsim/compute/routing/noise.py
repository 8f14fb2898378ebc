"""Random numbers that depend only on where they are used."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabricsim.loops.chance import noise_offsets
from fabricsim.packet.native.loops import compiled

Reals = NDArray[np.floating]

_OFFSET_BITS = 18
_MASK = 2**64 - 1


class Noise(NamedTuple):
    """Two tables, and for each step where its run of numbers starts in them. Reading is quicker than generating."""

    normal: NDArray[np.float32]
    uniform: NDArray[np.float32]
    offsets: NDArray[np.int64]

    def normals(self, shape: tuple[int, ...]) -> list[Reals]:
        """Of each step."""
        return [self.normal[first : first + math.prod(shape)].reshape(shape) for first in self.offsets[:, 0]]

    def skipping(self, count: int) -> "Noise":
        return Noise(self.normal, self.uniform, self.offsets + count)


def mix(key: int, value: int) -> int:
    """A 64-bit hash of both: the output function of SplitMix64."""
    bits = (key + (int(value) + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


@lru_cache(maxsize=8)
def _tables(size: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    random, length = np.random.default_rng(0), 2**_OFFSET_BITS + size
    normal = random.standard_normal(length, np.float32)
    return normal - normal.mean(), random.random(length, np.float32)


def step_noise(key: int, steps: range, size: int) -> Noise:
    """`size` numbers for each step, which depend only on the key and the step."""
    offsets, signed_key = np.empty((len(steps), 2), np.int64), key - (key >> 63 << 64)
    compiled(noise_offsets)(signed_key, steps.start, _OFFSET_BITS, offsets)
    return Noise(*_tables(size), offsets)
