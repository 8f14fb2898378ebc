"""Which inputs drive the spread of an outcome: forward selection on its ranks.

There are often more inputs than draws, so a fit of them all would explain anything. An input is sure only if it
explains more than the luckiest of so many idle ones would. Ranks keep a stall or one wild draw from deciding.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The chance, at each step, of naming an input that has no effect.
FALSE_ALARM = 0.05
# An input that accounts for less of the variance is not worth naming, if it is sure and if it is not.
LEAST_SHARE, LEAST_UNSURE_SHARE = 0.02, 0.15

Floats = NDArray[np.float64]


def _ranks(values: Sequence[float]) -> Floats:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[which], dtype=float)


def _fit(columns: Floats, outcome: Floats) -> tuple[float, int]:
    """The sum of squares that is left, and how many columns were of use."""
    weights, _, rank, _ = np.linalg.lstsq(columns, outcome)
    return float(np.sum((outcome - columns @ weights) ** 2)), int(rank)


def variance_shares(inputs: Sequence[Floats], outcomes: Sequence[float]) -> dict[int, tuple[float, bool]]:
    """By each input's place, the largest first, with whether it is sure. An input has a column for each term."""
    from scipy.special import fdtrc

    if len(set(outcomes)) < 2:
        return {}
    ranks, model = _ranks(outcomes), np.ones((len(outcomes), 1))
    left, used = _fit(model, ranks)
    total, shares = left, dict[int, tuple[float, bool]]()
    # Few draws fall into the same order as an idle input often, however well it then fits.
    log_orders = math.lgamma(len(ranks) + 1) - sum(math.lgamma(count + 1) for count in Counter(outcomes).values())
    while left > LEAST_SHARE * total:
        trials = []
        for place in sorted(set(range(len(inputs))) - shares.keys()):
            now_left, now_used = _fit(np.hstack([model, inputs[place]]), ranks)
            added, free = now_used - used, len(ranks) - now_used
            if added > 0 and free > 0 and left - now_left >= LEAST_SHARE * total:
                ratio = (left - now_left) / added / (max(now_left, 1e-12 * total) / free)
                least_chance = 2 * math.exp(-min(log_orders, math.lgamma(free + added + 2)))
                trials.append((max(fdtrc(added, free, ratio), least_chance), place, now_left, now_used))
        if not trials:
            break
        chance, place, now_left, used = min(trials)
        share, is_sure = (left - now_left) / total, bool(chance * len(inputs) <= FALSE_ALARM)
        if not is_sure and (chance > FALSE_ALARM or share < LEAST_UNSURE_SHARE):
            break
        shares[place], left, model = (round(share, 3), is_sure), now_left, np.hstack([model, inputs[place]])
    return dict(sorted(shares.items(), key=lambda item: -item[1][0]))
