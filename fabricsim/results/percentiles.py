"""The summary of a sample that results report."""

import numpy as np
from numpy.typing import ArrayLike


def summarise(values: ArrayLike) -> dict[str, float]:
    """Mean, percentiles and maximum; zeros for an empty sample."""
    sample = np.asarray(values, dtype=np.float64)
    if not sample.size:
        sample = np.zeros(1)
    # As `np.percentile`, to the bit. That imports masked arrays, which takes a fortieth of a short run.
    ordered, places = np.sort(sample, axis=None), (sample.size - 1) * np.array([0.5, 0.9, 0.99])
    low, high, share = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)], places % 1
    p50, p90, p99 = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share)).tolist()
    return {"mean": float(sample.mean()), "p50": p50, "p90": p90, "p99": p99, "max": float(sample.max())}
