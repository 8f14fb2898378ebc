"""Totals over the draws of a Program that ran."""

from fabricsim.loops.arrays import Floats1, Floats2, Floats3, Ints1
from fabricsim.loops.kernels import EXPERTS, OWN, STRAGGLERS


def sum_rows(values: Floats2, draws: int, totals: Floats1) -> None:
    """Adds the first rows to `totals`. One row stands for all."""
    for draw in range(min(draws, len(values))):
        for column in range(len(totals)):
            totals[column] += values[draw, column] * (draws if len(values) == 1 else 1)


def sum_timings(
    counts: list[Floats2],
    loads: list[Floats3],
    uncertain_ps: list[Floats1],
    timings: int,
    draws: int,
    all_counts: Floats1,
    all_loads: Floats2,
) -> float:
    """The same for the totals of some timings. Returns the sum of `uncertain_ps`."""
    total_ps = 0.0
    for timing in range(timings):
        sum_rows(counts[timing], draws, all_counts)
        own, own_ps = loads[timing], uncertain_ps[timing]
        for draw in range(min(draws, len(own))):
            for row in range(len(all_loads)):
                for group in range(all_loads.shape[1]):
                    all_loads[row, group] += own[draw, row, group] * (draws if len(own) == 1 else 1)
        for draw in range(min(draws, len(own_ps))):
            total_ps += own_ps[draw] * (draws if len(own_ps) == 1 else 1)
    return total_ps


def add_where(amount: float, load: Floats1, totals: Floats1) -> None:
    """To the link groups that have some load."""
    for group in range(len(load)):
        totals[group] += amount if load[group] > 0 else 0.0


def split_steps(
    start_ps: int, ends_ps: Ints1, parts_ps: Floats2, host_ps: float, network_ps: Floats1, totals_ps: Floats1
) -> None:
    """Fills what each step took beyond its parts and the host, from 0 up; and the first parts' totals."""
    totals_ps.fill(0)
    for step in range(len(ends_ps)):
        local_ps = parts_ps[OWN, step] + parts_ps[EXPERTS, step] + host_ps
        network_ps[step] = max(0.0, ends_ps[step] - start_ps - local_ps - parts_ps[STRAGGLERS, step])
        start_ps = ends_ps[step]
        for part in range(len(totals_ps)):
            totals_ps[part] += parts_ps[part, step]
