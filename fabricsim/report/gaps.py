"""Which of a run's longest gaps between tokens a table, a figure or a timeline shows."""

from typing import NamedTuple

from fabricsim.results.result import Result

# The cause of a gap that is no longer than its step would be anyway.
ORDINARY = "decode"


class Gap(NamedTuple):
    """A row of `worst_gaps`."""

    replica: int
    start_s: float
    gap_s: float
    sequences: int
    cause: str
    cause_s: float


def notable_gaps(run: Result) -> list[Gap]:
    """The longest first. Of the ordinary ones, only the longest: the others are like it."""
    if not (table := run.tables.get("worst_gaps")):
        return []
    gaps = list(map(Gap._make, zip(*(table[name].tolist() for name in Gap._fields), strict=True)))
    ordinary = next((gap for gap in gaps if gap.cause == ORDINARY), None)
    return [gap for gap in gaps if gap.cause != ORDINARY or gap is ordinary]


def leading_gaps(run: Result, longest: int = 0) -> list[Gap]:
    """So many of the longest, and the longest of each other cause."""
    gaps = notable_gaps(run)
    causes = [gap.cause for gap in gaps]
    return [gap for place, gap in enumerate(gaps) if place < longest or gap.cause not in causes[:place]]
