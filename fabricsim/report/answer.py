"""The answer that leads a comparison's report: who wins, by how much in tokens, how sure, and why."""

from collections.abc import Sequence
from typing import Any

from fabricsim.report.units import unit_of
from fabricsim.results.comparison import Comparison
from fabricsim.results.metrics import higher_is_better, measure
from fabricsim.results.result import Result
from fabricsim.results.sweep import as_numbers
from fabricsim.results.uncertainty import Driver, Gap
from fabricsim.spec.units import PS_PER_S, format_time

_METRICS = {"serving.tpot_s.mean": "mean time per output token", "serving.ttft_s.mean": "mean time to first token"}
_PARTS = {
    "compute": "computing",
    "library": "in the communication library and endpoints",
    "wire": "on the wire",
    "waiting": "waiting for the slowest rank",
    "host": "waiting for the host",
}
# Delays that may lie behind a gap in communication, and what to call a shorter one.
_DELAYS = {
    "fabric.endpoint.latency": "faster endpoints",
    "fabric.switch.latency": "faster switches",
    "fabric.link.latency": "shorter links",
}
# A difference in payload share smaller than this is not worth a mention.
_NOTABLE_SHARE = 0.02


def percent(share: float | None, sign: str = "") -> str:
    """To two digits or more, so that a small gap does not read as none."""
    if share is None:
        return "no limit"
    is_small = 0 < abs(share) < 0.001
    return f"{100 * share:{sign}.2g}%" if is_small else f"{share:{sign}z,.{2 if 0 < abs(share) < 0.01 else 1}%}"


def metric_words(metric: str) -> str:
    if metric.startswith("jobs."):
        _, job, own = metric.split(".", 2)
        return f"{job}'s {metric_words(own)}"
    return _METRICS.get(metric) or unit_of(metric, 1.0).title.partition(" (")[0]


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _judged(run: Result, metric: str) -> dict[str, Any]:
    """The run's JSON, or that of the job of a mix which the metric is about."""
    data = run.to_dict()
    return dict(data["jobs"].get(metric.split(".")[1], data)) if metric.startswith("jobs.") else data


def _amounts(runs: Sequence[Result], metric: str) -> str:
    """What the first of two runs gives against the second."""
    values = [measure(run.to_dict(), metric) for run in runs]
    serving = [_judged(run, metric).get("serving", {}) for run in runs]
    amounts = []
    if not metric.endswith(("serving.tpot_s.mean", "output_tokens_per_s_per_user", "output_tokens_per_s_per_gpu")):
        unit = unit_of(metric, min(values))
        name = unit.title.partition(" (")[2].removesuffix(")")
        amounts.append(f"{unit.text(values[0])} against {unit.text(values[1])} {name}".rstrip())
    if serving[0] and serving[1]:
        for key, name in (("output_tokens_per_s_per_user", "user"), ("output_tokens_per_s_per_gpu", "GPU")):
            steady = [(each.get("steady") or {}).get(key, 0) for each in serving]
            rates = steady if all(steady) else [each[key] for each in serving]
            if all(rates):
                unit = unit_of(key, float(min(rates)))
                amounts.append(f"{unit.text(rates[0])} against {unit.text(rates[1])} tokens/s per {name}")
    elif metric == "time_s" and runs[0].breakdown_s.get("compute") and 0 < values[0] < values[1]:
        # A replay does the same work on each, so its tokens come as much faster as it ends sooner.
        amounts.append(f"so {percent(values[1] / values[0] - 1)} more tokens a second")
    return listed(amounts)


def largest_difference(ahead: dict[str, float], behind: dict[str, float]) -> tuple[str, float] | None:
    """Of two breakdowns: the part in which the first saves most, and how many seconds. Idling is no cost."""
    saved_s = {part: time_s - ahead.get(part, 0.0) for part, time_s in behind.items() if part != "idle"}
    part = max(saved_s, key=saved_s.__getitem__, default=None)
    return (part, saved_s[part]) if part and saved_s[part] > 0 else None


def time_words(part: str, time_s: float, more: str) -> str:
    return f"{format_time(time_s * PS_PER_S, 3)} {more} {_PARTS.get(part, f'in {part}')}"


def _advantages(comparison: Comparison, ahead: int, behind: int) -> list[str]:
    """What the fabric that is ahead has and the other lacks. `explain` tells what each is worth."""
    found = []
    for key, words in _DELAYS.items():
        texts = (
            [comparison.differences[key][place] for place in (ahead, behind)] if key in comparison.differences else []
        )
        numbers, _ = as_numbers(texts) or ([], "")
        if numbers and numbers[0] < numbers[1]:
            found.append(f"{words} ({texts[0]} against {texts[1]})")
    ours, theirs = (comparison.runs[place].network for place in (ahead, behind))
    if ours.payload_share and theirs.payload_share and ours.payload_share > theirs.payload_share + _NOTABLE_SHARE:
        found.append(f"more payload in its bytes ({ours.payload_share:.0%} against {theirs.payload_share:.0%})")
    if ours.retransmits < theirs.retransmits:
        found.append(f"fewer packets sent again ({ours.retransmits:,} against {theirs.retransmits:,})")
    return found


def _why(comparison: Comparison, ahead: int, behind: int) -> tuple[str, str]:
    """The end of the first sentence, and a sentence of its own."""
    breakdowns = [_judged(comparison.runs[place], comparison.judged_by)["breakdown_s"] for place in (ahead, behind)]
    if (found := largest_difference(*breakdowns)) is None:
        return "", ""
    advantages = [] if found[0] in ("compute", "host") else _advantages(comparison, ahead, behind)
    has = f"It has {listed(advantages)}; " if advantages else ""
    reason = f", above all because it spends {time_words(*found, 'less')}"
    return reason, f"{has}`fabricsim explain` splits the gap among the fabrics' differences."


def _bar(gap: Gap, is_ahead: bool) -> str:
    """As the lead of the one that is ahead."""
    ends = [None if end is None else -end for end in (gap.high, gap.low)] if is_ahead else [gap.low, gap.high]
    sign = "+" if gap.tie else ""
    low = percent(ends[0], sign) if ends[0] is not None else "a stall"
    high = percent(ends[1], sign) if ends[1] is not None else "a stall of the other"
    return f"{low} to {high} over {gap.draws} draws of the assumed inputs"


def _lead(comparison: Comparison, best: int, second: int) -> list[str]:
    # The later topology is the reference, as in the table of gaps.
    gap, runs = comparison.gap(min(best, second), max(best, second)), [comparison.runs[best], comparison.runs[second]]
    winner, other = (run.topology for run in runs)
    metric, amounts = metric_words(gap.metric), _amounts(runs, gap.metric)
    has_bar = gap.tie is not None and bool(comparison.uncertainty and comparison.uncertainty.drawn)
    bar = _bar(gap, best < second) if has_bar else ""
    if gap.gap == 0:
        return [f"{winner} and {other} tie, with the same {metric}{f' ({bar})' if bar else ''}: {amounts}."]
    by = f"in {metric}" if gap.gap is None else f"by {percent(abs(gap.gap))} in {metric}"
    if gap.tie:
        ahead = gap.better if best < second else gap.worse
        return [
            f"{winner} and {other} tie: {winner} is ahead {by} ({amounts}), but that lead runs from {bar}.",
            f"It is ahead in {ahead} of them.",
        ]
    reason, detail = _why(comparison, best, second)
    return [f"{winner} wins: it beats {other} {by} ({bar or 'no error bar'}), at {amounts}{reason}.", detail]


def _driver_words(driver: Driver, gap: Gap) -> str:
    owners = [name for name in (gap.topology, gap.against) if name in driver.of]
    return f"{driver.key} of {'both' if len(owners) > 1 else owners[0]} ({driver.share:.0%})"


def _spread(gap: Gap, several: bool) -> str:
    which = f"The spread of {gap.topology} against {gap.against}" if several else "The spread"
    if gap.tie is None:
        return f"{gap.topology} against {gap.against} has no error bar, since {gap.draws} of the draws ran on both."
    if gap.low == gap.high:
        return f"No drawn input moves the gap of {gap.topology} to {gap.against}."
    if not gap.drivers:
        return f"{which} has no one cause that {gap.draws} draws can show."
    drivers = listed([_driver_words(driver, gap) for driver in gap.drivers[:3]])
    if all(driver.sure for driver in gap.drivers[:3]):
        return f"{which} comes from {drivers}."
    return f"{which} seems to come from {drivers}, but more draws are needed to be sure."


def _unequal_work(comparison: Comparison) -> list[str]:
    completed = [_judged(run, comparison.judged_by).get("serving", {}).get("completed") for run in comparison.runs]
    if len(set(completed)) < 2:
        return []
    counts = [f"{count:,} on {run.topology}" for run, count in zip(comparison.runs, completed, strict=True)]
    return [f"But they did not do the same work: the requests completed are {listed(counts)}."]


def comparison_answer(comparison: Comparison) -> list[str]:
    """Paragraphs, of which the first is the answer."""
    if len(comparison.runs) < 2:
        return []
    metric, values = comparison.judged_by, comparison.measured
    best, second, *rest = sorted(range(len(values)), key=values.__getitem__, reverse=higher_is_better(metric))
    first, *details = _lead(comparison, best, second)
    others = []
    for place in rest:
        gap = comparison.gap(place, best)
        others.append(f"{gap.topology} is {percent(gap.gap)} worse{', also a tie' if gap.tie else ''}")
    if others:
        details.append(f"Against {comparison.runs[best].topology}, {listed(others)}.")
    if comparison.uncertainty:
        sureness = " ".join(_spread(gap, bool(rest)) for gap in comparison.gaps)
    else:
        sureness = (
            "This gap has no error bar, and may be a tie. For one, add --uncertainty 40 (Python: uncertainty=40)."
        )
    paragraphs = [" ".join([first, *_unequal_work(comparison)]), " ".join(filter(None, details)), sureness]
    return [paragraph for paragraph in paragraphs if paragraph]
