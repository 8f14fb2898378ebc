"""A time that is exact in a count and linear in a size between knots, for many ranks at once."""

import numpy as np

from fabricsim.loops.arrays import Floats1, Ints1

# Knots are the numbers with this many bits after their leading one, up to 2^40.
_KNOT_BITS = 4
KNOTS, _SPARE_BITS, _FIRST_KNOT = 40 << _KNOT_BITS, 52 - _KNOT_BITS, 1023 << _KNOT_BITS
UNKNOWN = -1.0


def size_of(knot: int) -> float:
    return float(np.int64((knot + _FIRST_KNOT) << _SPARE_BITS).view(np.float64))


def interpolate(known_ps: Floats1, counts: Ints1, sizes: Floats1, times_ps: Floats1, missing: Ints1) -> None:
    """`known_ps` has KNOTS entries for each count. `missing` gets how many it lacks, and then their places."""
    missing[0] = 0
    for place in range(len(sizes)):
        # A float's exponent and first bits number its knot, and the other bits say how far it is to the next.
        bits = np.float64(max(sizes[place], 1.0)).view(np.int64)
        knot = (bits >> _SPARE_BITS) - _FIRST_KNOT + counts[place] * KNOTS
        low_ps, high_ps = known_ps[knot], known_ps[knot + 1]
        times_ps[place] = low_ps + (high_ps - low_ps) * ((bits & (2**_SPARE_BITS - 1)) * 2.0**-_SPARE_BITS)
        if min(low_ps, high_ps) == UNKNOWN:
            missing[0] += 1
            missing[missing[0]] = knot
