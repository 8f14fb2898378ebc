"""A time that is exact in a count and linear in a size between knots, for many ranks at once.

`known_ps` has KNOTS entries for each count, which are NaN until they are needed. `missing` gets the places of some that
are lacking, each of which stands for the next too. The loops return how many.
"""

import math

import numpy as np

from fabricsim.loops.arrays import Floats1, Floats2, Ints1

# Knots are the numbers with this many bits after their leading one, up to 2^40.
_KNOT_BITS = 4
KNOTS, _SPARE_BITS, _FIRST_KNOT = 40 << _KNOT_BITS, 52 - _KNOT_BITS, 1023 << _KNOT_BITS
_SPARE_MASK, _SPARE_UNIT = 2**_SPARE_BITS - 1, 2.0**-_SPARE_BITS


def size_of(knot: int) -> float:
    return float(np.int64((knot + _FIRST_KNOT) << _SPARE_BITS).view(np.float64))


def _look_up(known_ps: Floats1, count: int, size: float) -> tuple[float, int]:
    """With the place of the knot below. A float's exponent and first bits number that, and the rest says how far."""
    bits = np.float64(max(size, 1.0)).view(np.int64)
    knot = (bits >> _SPARE_BITS) - _FIRST_KNOT + count * KNOTS
    if knot + 1 >= len(known_ps):
        return math.nan, int(knot)
    low_ps, high_ps = known_ps[knot], known_ps[knot + 1]
    return low_ps + (high_ps - low_ps) * ((bits & _SPARE_MASK) * _SPARE_UNIT), int(knot)


def _noted(knot: int, missing: Ints1, lacking: int) -> int:
    for place in range(lacking):
        if missing[place] == knot:
            return lacking
    missing[lacking] = knot
    return lacking + 1


def interpolate(known_ps: Floats1, missing: Ints1, counts: Ints1, sizes: Ints1, times_ps: Floats1) -> int:
    lacking = 0
    for place in range(len(times_ps)):
        time_ps, knot = _look_up(known_ps, counts[place], float(sizes[place]))
        times_ps[place] = time_ps
        if math.isnan(time_ps) and lacking < len(missing):
            lacking = _noted(knot, missing, lacking)
    return lacking


def interpolate_growing(
    known_ps: Floats1, missing: Ints1, ranks: Ints1, sequences: Ints1, context: Ints1, times_ps: Floats2
) -> int:
    """Fills [steps, these ranks]. The size is the mean context of a rank's sequences, which grows by 1 a step."""
    lacking = 0
    for step in range(len(times_ps)):
        for place in range(len(ranks)):
            rank = ranks[place]
            size = (context[rank] + step * sequences[rank]) / sequences[rank]
            times_ps[step, rank], knot = _look_up(known_ps, sequences[rank], size)
            if math.isnan(times_ps[step, rank]) and lacking < len(missing):
                lacking = _noted(knot, missing, lacking)
    return lacking
