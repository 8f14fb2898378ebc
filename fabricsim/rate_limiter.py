"""Limits how often long work prints its progress."""

import time


class RateLimiter:
    def __init__(self, period_s: float) -> None:
        self._period_s, self._last_s = period_s, time.monotonic()

    def due(self) -> bool:
        """True once a period, by the wall clock."""
        if (now_s := time.monotonic()) <= self._last_s + self._period_s:
            return False
        self._last_s = now_s
        return True
