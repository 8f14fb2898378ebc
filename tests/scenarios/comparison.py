"""Whether the fast fidelity tells the truth about a scenario, with the packet fidelity as the judge."""

import functools
import math
import tempfile
from dataclasses import dataclass

import numpy as np
from scipy import stats

from scenarios.runs import FAST_MODES, HANG_CPU_S, Run, run

TOLERANCE = 0.1
SEEDS = 48
# Over a thousand scenarios, chance alone should seldom make one offence.
SIGNIFICANCE = 0.002
_FIRST_SEEDS = 12
_ENDED = ("ok", "stalled")


@dataclass(frozen=True)
class Verdict:
    """On one fast mode. The runs are those of the scenario's own seed."""

    packet: Run
    fast: Run
    # By kind, what is wrong at `fast` or between the two.
    offences: dict
    # The same for the packet runs alone.
    packet_offences: dict
    # The largest of the metrics' gaps, as a share of the packet fidelity's mean. None if no seed ended well at both.
    gap: float | None
    seeds: int
    # The means are further apart than the tolerance, or one stalls more often, but chance may explain that.
    undecided: bool


def compare(case, seeds=SEEDS, hang_cpu_s=HANG_CPU_S):
    """A verdict for each fast mode. Only the first seed starts with a cold cache."""
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def run_at(mode, offset):
            return run(case._replace(seed=case.seed + offset), mode, f"{folder}/{mode}", hang_cpu_s)

        def pairs(mode):
            return ((run_at("packet", offset), run_at(mode, offset)) for offset in range(seeds))

        return {mode: judge(pairs(mode), case.has_random_loss) for mode in FAST_MODES}


def judge(pairs, random_loss):
    """`pairs` yields a packet run and a fast run, seed by seed. No more are taken than are needed."""
    taken = []
    for pair in pairs:
        taken.append(pair)
        if not random_loss or any(map(offences_of, pair)) or _settled(taken):
            break
    packet_offences, offences = {}, {}
    for offset, pair in enumerate(taken):
        for found, each in zip((packet_offences, offences), pair, strict=True):
            where = f"at the seed + {offset}: " if offset else ""
            found |= {kind: where + text for kind, text in offences_of(each).items()}

    packet, fast = taken[0]
    if _statuses_differ(taken) and (not random_loss or _status_chance(taken) < SIGNIFICANCE):
        stalls = [sum(each.status == "stalled" for each in side) for side in zip(*taken, strict=True)]
        offences["status mismatch"] = f"of {len(taken)} seeds, {stalls[0]} stall at packet and {stalls[1]} at fast"
    gaps = _gaps(taken)
    wide = {name: chance for name, (gap, chance) in gaps.items() if abs(gap) > TOLERANCE and not fast.warned}
    proven = [name for name, chance in wide.items() if not random_loss or chance < SIGNIFICANCE]
    if proven:
        figures = ", ".join(f"{name} {gaps[name][0]:+.1%}" for name in proven)
        offences["unwarned gap"] = figures + (f" over {len(taken)} seeds" if random_loss else "")
    gap = max((gap for gap, _ in gaps.values()), key=abs, default=None)
    undecided = bool(wide or _statuses_differ(taken)) and not offences
    return Verdict(packet, fast, offences, packet_offences, gap, len(taken), undecided)


def offences_of(run):
    """What is wrong with a run whatever the other fidelity says."""
    if run.status not in _ENDED:
        return {"invalid input" if run.status == "invalid" else run.status: run.message}
    if run.status == "stalled":
        return {}
    found = {"lost bytes": f"{run.lost_bytes} B"} if run.lost_bytes else {}
    time_s, parts_s = run.metrics["time_s"], run.breakdown_s.values()
    if not math.isclose(sum(parts_s), time_s, rel_tol=1e-6) or min(parts_s) < -1e-9 * time_s:
        found["bad breakdown"] = f"{run.breakdown_s} of {time_s} s"
    if not all(0 <= value < math.inf for value in run.metrics.values()):
        found["bad figure"] = str(run.metrics)
    return found


def _settled(pairs):
    """Whether more seeds are needless: the first agreed, or enough of them clearly agree or clearly do not."""
    if len(pairs) > 1 and len(pairs) % _FIRST_SEEDS:
        return False
    # The seeds are looked at several times, so stopping early asks for stronger evidence.
    chances = [chance for gap, chance in _gaps(pairs).values() if abs(gap) > TOLERANCE and not pairs[0][1].warned]
    if _statuses_differ(pairs):
        chances.append(_status_chance(pairs))
    return not chances or min(chances) < SIGNIFICANCE / 4


def _stalls_alone(pairs):
    """How often only the packet run stalled, and how often only the fast one."""
    statuses = [(packet.status, fast.status) for packet, fast in pairs]
    return statuses.count(("stalled", "ok")), statuses.count(("ok", "stalled"))


def _statuses_differ(pairs):
    at_packet, at_fast = _stalls_alone(pairs)
    return at_packet != at_fast


def _status_chance(pairs):
    """Of so lopsided a count if both stall equally often: McNemar's exact test."""
    at_packet, at_fast = _stalls_alone(pairs)
    return stats.binomtest(at_packet, at_packet + at_fast).pvalue


def _gaps(pairs):
    """For each metric, the gap between the means and the chance of one so large if they are equal.

    A seed also draws the requests and the routing, so the t-test is paired.
    """
    finished = [(packet.metrics, fast.metrics) for packet, fast in pairs if packet.status == fast.status == "ok"]
    gaps = {}
    for name in finished[0][0] if finished else ():
        packet, fast = np.array([[metrics[name] for metrics in pair] for pair in finished]).T
        differences, count = fast - packet, len(finished)
        if not differences.any():
            gaps[name] = (0.0, 1.0)
            continue
        with np.errstate(divide="ignore", invalid="ignore"):
            gap = float(differences.mean() / packet.mean())
            t = abs(differences.mean()) / differences.std(ddof=1) * math.sqrt(count) if count > 1 else 0
        gaps[name] = (gap, 2 * stats.t.sf(t, count - 1) if count > 1 else 1.0)
    return gaps
