"""A line on standard error now and then, for runs that take long."""

import math
import multiprocessing
import sys

from fabricsim.rate_limiter import RateLimiter

EVERY_S = 15.0


class Progress:
    def __init__(self, requests: int) -> None:
        self.requests, self.finished = requests, 0
        # A sweep's workers share one terminal, and their parent reports for them.
        self._progress_limiter = RateLimiter(math.inf if multiprocessing.parent_process() else EVERY_S)

    def show(self, simulated_s: float) -> None:
        if self._progress_limiter.due():
            done = f"{self.finished:,} of {self.requests:,} requests"
            print(f"served {done} in {simulated_s:.3g} simulated seconds", file=sys.stderr)
