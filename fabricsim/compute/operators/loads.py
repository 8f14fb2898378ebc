"""The rows, and the experts that get any, on the GPU that a table of expert kernels timed."""

import re
from functools import cache

import numpy as np

_DRAWS = 32


def power_law(exponent: float, tokens: int, top_k: int, experts: int) -> np.ndarray:
    """[draws, experts]. Popularity runs from 1 to 80% of the tokens, or from 0.01 to 2 if most experts get none."""
    least, most = (1, 0.8 * tokens) if tokens * top_k > experts else (0.01, 2)
    shares, power = np.random.default_rng(0).random((_DRAWS, experts)), (1 - exponent) or 1e-6
    popularity = -np.sort(-((least**power + shares * (most**power - least**power)) ** (1 / power)))
    rows = np.round(popularity / popularity.sum(axis=1, keepdims=True) * tokens * top_k)
    # The most popular experts make up for the rounding.
    short = tokens * top_k - rows.sum(axis=1, keepdims=True)
    rows += np.sign(short) * (np.arange(experts) < abs(short))
    return np.random.default_rng(1).permuted(rows.clip(0, tokens), axis=1)


@cache
def busiest_load(distribution: str, tokens: int, top_k: int, experts: int, ep: int) -> tuple[int, int]:
    """Experts read and rows. Raises ValueError for a distribution that it does not know."""
    held, rows = max(1, experts // ep), max(1, round(tokens * top_k / ep))
    if distribution in ("balanced", "uniform"):
        return min(held, rows), rows
    if distribution in ("", "random"):
        return min(rows, max(1, round(held * (1 - (1 - top_k / experts) ** tokens)))), rows
    if not (match := re.fullmatch(r"power_law_(\d(?:\.\d+)?)", distribution)):
        raise ValueError(f"'{distribution[:40]}' is not random, balanced or such as power_law_1.01")
    ranks = power_law(float(match[1]), tokens, top_k, experts)[:, : experts // held * held].reshape(_DRAWS, -1, held)
    busiest = ranks[np.arange(_DRAWS), ranks.sum(axis=2).argmax(axis=1)]
    return max(1, round((busiest > 0).sum(axis=1).mean())), max(1, round(busiest.sum(axis=1).mean()))
