"""Random numbers that depend only on where they are used: the SplitMix64 generator.

Sums and products go through numpy's functions, which wrap around in the interpreter without a warning.
"""

import numpy as np

from fabricsim.loops.arrays import Floats2, Floats3, Ints1, Ints2

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST_FACTOR, _SECOND_FACTOR = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def _scrambled(key: int, number: int) -> np.uint64:
    """The generator's `number`th output, but for its last shift."""
    bits = np.add(np.uint64(np.int64(key)), np.multiply(np.uint64(np.int64(number)), _GOLDEN))
    bits = np.multiply(bits ^ (bits >> np.uint64(30)), _FIRST_FACTOR)
    return np.uint64(np.multiply(bits ^ (bits >> np.uint64(27)), _SECOND_FACTOR))


def may_be_struck(loads: Floats3, hazards: Floats2, chances: Ints1, repeats: int, groups: int, salt: int) -> int:
    """Whether any number that `network/fast/loss.py` would draw is low enough for an error, which few are.

    `loads` are of all repeats in each draw, and `hazards` the errors that a unit of those meets.
    """
    most_errors, count, least = 0.0, repeats * groups, 2**53
    for draw in range(len(loads)):
        errors = 0.0
        for group in range(hazards.shape[1]):
            errors += loads[draw, 0, group] * hazards[0, group] + loads[draw, 1, group] * hazards[1, group]
        most_errors = max(most_errors, errors)
    for draw in range(len(chances) if most_errors else 0):
        for number in range(salt * count + 1, (salt + 1) * count + 1):
            least = min(least, int(np.int64(_scrambled(chances[draw], number) >> np.uint64(11))))
    return least * 2.0**-53 * repeats < most_errors


def noise_offsets(key: int, first_step: int, offset_bits: int, offsets: Ints2) -> None:
    """Fills two numbers of so many bits for each step."""
    mask = (1 << offset_bits) - 1
    for step in range(len(offsets)):
        bits = _scrambled(key, first_step + step + 1)
        hashed = np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))
        offsets[step, 0], offsets[step, 1] = hashed & mask, hashed >> offset_bits & mask
