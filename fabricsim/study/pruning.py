"""Which of a frontier's heavy loads need not run, judging by the same layout under fewer users.

It rests on two things. More users make no user faster; and they raise the rate of a GPU at most in proportion, or
where the replica was full already, by no more than the drain at the end of the run had cost.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fabricsim.results.frontier import Design
from fabricsim.results.metrics import Run

# Another load draws other requests, so both bounds are raised by this factor and by so many standard errors.
MARGIN, STANDARD_ERRORS = 1.05, 3
# From the median to the 99th percentile of a normal distribution, in standard deviations.
_P99_DEVIATIONS = 2.33


class Found(NamedTuple):
    design: Design
    run: Run

    @property
    def _margin(self) -> float:
        figures = self.run["serving"]
        tpot_s = figures["tpot_s"]
        deviation = (tpot_s["p99"] - tpot_s["p50"]) / _P99_DEVIATIONS / tpot_s["mean"]
        return float(MARGIN + STANDARD_ERRORS * deviation / figures["completed"] ** 0.5)

    def most_per_gpu(self, users: int) -> float:
        """Of tokens/s/GPU, with these users or fewer."""
        figures, time_s, gain = self.run["serving"], self.run["time_s"], users / self.design.concurrency
        queue_s = figures["queue_s"]["p50"]
        drain_s = figures["latency_s"]["max"] - queue_s
        # It is full if the median request waited longer than it was served.
        if 2 * queue_s > figures["latency_s"]["p50"] and drain_s < time_s:
            gain = min(gain, time_s / (time_s - drain_s))
        return float(self.design.tokens_per_s_per_gpu * gain * self._margin)

    @property
    def most_per_user(self) -> float:
        return self.design.tokens_per_s_per_user * self._margin


def breaks_a_bound(layout: Sequence[Found]) -> bool:
    """Of one layout's runs, by rising load."""
    return any(
        after.design.tokens_per_s_per_user > before.most_per_user
        or after.design.tokens_per_s_per_gpu > before.most_per_gpu(after.design.concurrency)
        for before, after in pairwise(layout)
    )


def why_dropped(users: int, lighter: Sequence[Found], rivals: Sequence[Design]) -> str | None:
    """None if it may be on the frontier. `lighter` are its layout's runs, by rising load."""
    if not lighter or breaks_a_bound(lighter):
        return None
    per_user, per_gpu = lighter[-1].most_per_user, lighter[-1].most_per_gpu(users)
    for rival in rivals:
        if rival.tokens_per_s_per_user >= per_user and rival.tokens_per_s_per_gpu >= per_gpu:
            return (
                f"its run of {lighter[-1].design.concurrency:,} users bounds it by {per_user:,.1f} tokens/s/user and "
                f"{per_gpu:,.0f} tokens/s/GPU, and {rival.layout} with {rival.concurrency:,} users gives "
                f"{rival.tokens_per_s_per_user:,.1f} and {rival.tokens_per_s_per_gpu:,.0f}"
            )
    return None
