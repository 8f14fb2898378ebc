"""A sample too large to keep, in logarithmic bins. Its mean and maximum are exact, and its percentiles within 0.1%."""

import numpy as np
from numpy.typing import NDArray

_BINS_PER_E, _BINS = 1000, 44_000
_WAITING = 512


class Histogram:
    """Of values from 0 to 2^63. Those below 1 share the first bin."""

    def __init__(self) -> None:
        self._waiting: list[tuple[NDArray[np.number], int]] = []
        self._counts, self._sums, self._most = np.zeros(_BINS), np.zeros(_BINS), 0.0

    def add(self, values: NDArray[np.number], count: int) -> None:
        """Each of them `count` times."""
        if len(values):
            self._waiting.append((values, count))
        if len(self._waiting) > _WAITING:
            self._sort_in()

    def _sort_in(self) -> None:
        if not self._waiting:
            return
        values = np.concatenate([each for each, _ in self._waiting]).astype(np.float64)
        counts = np.repeat([count for _, count in self._waiting], [len(each) for each, _ in self._waiting])
        places = (np.log(np.maximum(1, values)) * _BINS_PER_E).astype(np.intp)
        np.add.at(self._counts, places, counts.astype(np.float64))
        np.add.at(self._sums, places, counts * values)
        self._most, self._waiting = max(self._most, float(values.max())), []

    def bins(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Those that are not empty: each one's mean, and its count."""
        self._sort_in()
        used = np.flatnonzero(self._counts != 0)
        return self._sums[used] / self._counts[used], self._counts[used].astype(np.int64)

    def summary(self, unit: float = 1.0) -> dict[str, float]:
        """As `percentiles.summarise`, in multiples of `unit`."""
        means, counts = self.bins()
        if not len(means):
            return dict.fromkeys(("mean", "p50", "p90", "p99", "max"), 0.0)
        p50, p90, p99 = means[np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 0.99]) * counts.sum())].tolist()
        found = {"mean": float(means @ counts / counts.sum()), "p50": p50, "p90": p90, "p99": p99, "max": self._most}
        return {name: min(value, self._most) / unit for name, value in found.items()}
