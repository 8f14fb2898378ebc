"""Seeded randomness from a 32-bit hash. Every product fits in 63 bits, so Python and Numba agree."""

from fabricsim.packet.core.state import Core


def mix(value: int) -> int:
    value &= 0xFFFFFFFF
    value = ((value ^ (value >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    value = ((value ^ (value >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return value ^ (value >> 15)


def uniform(core: Core) -> float:
    """A random number strictly between 0 and 1."""
    core.draws += 1
    return (mix(mix(core.draws) + core.seed) + 0.5) / 4294967296.0
