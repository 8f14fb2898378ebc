"""Results as tables of text, for the terminal and for HTML alike."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from textwrap import wrap
from typing import Any

from fabricsim.report.gaps import leading_gaps
from fabricsim.report.units import time_unit, unit_of
from fabricsim.results.comparison import Comparison
from fabricsim.results.metrics import metrics_of
from fabricsim.results.mix import BASELINES, each_job
from fabricsim.results.result import Result
from fabricsim.spec.ranks import format_runs
from fabricsim.spec.units import PS_PER_S, format_bytes, format_decimal_bytes, format_time

_SERVING_ROWS = [
    *("output_tokens_per_s", "output_tokens_per_s_per_gpu", "output_tokens_per_s_per_user"),
    *("ttft_s.p50", "ttft_s.p99", "tpot_s.p50", "tpot_s.p99", "itl_s.p50", "itl_s.p99", "itl_s.max"),
    *("latency_s.p50", "latency_s.p99", "completed"),
]
# Shown only where they differ from these values.
_RARE_ROWS = {"rejected": 0, "failed": 0, "retried": 0, "preemptions": 0, "goodput.share": 1}
_RARE_ROWS |= {"expert_imbalance.mean": 1, "expert_imbalance.p99": 1}
_LONGEST_GAPS, _FIRST_OUTAGES = 3, 8
_JUDGED_BY = {"serving.tpot_s.mean": "mean TPOT", "serving.ttft_s.mean": "mean TTFT"}
_JUDGED_BY["messages.completion_s.mean"] = "mean flow"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    # Columns after the first hold figures, and so align to the right.
    numeric: bool = True


def parts_of(runs: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(part for run in runs for part in run.breakdown_s))


def time_table(runs: Sequence[Result], ratios: Sequence[float] = ()) -> Table:
    unit, scale = time_unit(min(run.time_s for run in runs))
    decimals = 1 if min(run.time_s for run in runs) * scale >= 100 else 3
    parts = parts_of(runs)
    rows = []
    for number, run in enumerate(runs):
        times_s = [run.time_s, *(run.breakdown_s.get(part, 0.0) for part in parts)]
        share = run.network.payload_share
        row = [run.topology, *(f"{time_s * scale:.{decimals}f}" for time_s in times_s)]
        rows.append(
            [*row, "-" if share is None else f"{share:.1%}", *(f"{r:.3f}x" for r in ratios[number : number + 1])]
        )
    header = ["topology", *(f"{name} ({unit})" for name in ["time", *parts]), "payload share"]
    if ratios:
        header.append("ratio to best")
    return Table(f"{runs[0].workload}, {runs[0].fidelity} fidelity", header, rows)


def network_table(runs: Sequence[Result]) -> Table:
    totals = [asdict(run.network) for run in runs]
    rows = [
        [
            key.removesuffix("_bytes").replace("_", " "),
            *(format_decimal_bytes(of[key], 4) if key.endswith("_bytes") else f"{of[key]:,}" for of in totals),
        ]
        for key in totals[0]
        if not key.startswith("packed")
    ]
    if any(run.network.packed_frames for run in runs):
        rows.append(["stores a frame", *(f"{run.network.stores_per_frame:.1f}" for run in runs)])
    for name in ("p50", "p99") if all("messages" in run.sections for run in runs) else ():
        times_s = [run.sections["messages"]["completion_s"][name] for run in runs]
        rows.append([f"{name} completion", *(format_time(time_s * PS_PER_S, 5) for time_s in times_s)])
    if all("fast" in run.sections for run in runs):
        rows.append(["timed from", *(str(run.sections["fast"]["method"]) for run in runs)])
    return Table("Network", ["", *(run.topology for run in runs)], rows)


def _steady_rows(states: Sequence[Any]) -> list[list[str]]:
    """Older results have no steady state."""
    if not all(states):
        return []
    verdicts = [
        "settled" if each["settled"] else "none: too short" if each["end_s"] is None else "rough: too short"
        for each in states
    ]
    rows = [] if set(verdicts) == {"settled"} else [["steady state", *verdicts]]
    if known := [each["output_tokens_per_s_per_gpu"] for each in states if each["end_s"] is not None]:
        unit = unit_of("steady.output_tokens_per_s_per_gpu", min(known))
        cells = [
            "-"
            if each["end_s"] is None
            else f"{unit.text(each['output_tokens_per_s_per_gpu'])} ± {each['ci95_share']:.1%}"
            for each in states
        ]
        rows.insert(0, [unit.title, *cells])
    return rows


def serving_table(runs: Sequence[Result]) -> Table:
    metrics = [metrics_of(run.sections["serving"]) for run in runs]
    # Older results have no gaps between tokens, and nor have runs whose answers are one token long.
    has_gaps = all(values.get("itl_s.max") for values in metrics)
    names = [
        *(name for name in _SERVING_ROWS if has_gaps or not name.startswith("itl_s")),
        *(name for name, usual in _RARE_ROWS.items() if any(m.get(name, usual) != usual for m in metrics)),
    ]
    rows = _steady_rows([run.sections["serving"].get("steady") for run in runs])
    for name in names:
        unit = unit_of(name, min(values[name] for values in metrics))
        rows.append([unit.title, *(unit.text(values[name]) for values in metrics)])
        if name == "itl_s.max":
            rows.append(["ITL max cause", *(str(run.sections["serving"]["itl_max_cause"]) for run in runs)])
    return Table("Serving", ["", *(run.topology for run in runs)], rows)


def gaps_table(runs: Sequence[Result]) -> Table:
    """One run shows its longest gaps. Every run shows the longest of each cause."""
    gaps = [(run, gap) for run in runs for gap in leading_gaps(run, _LONGEST_GAPS if len(runs) == 1 else 0)]
    unit = unit_of("gap_s", min((gap.gap_s for _, gap in gaps), default=0.0))
    rows = [
        [
            *(run.topology, unit.text(gap.gap_s), gap.cause, f"{gap.cause_s / (gap.gap_s or 1):.0%}"),
            *(f"{gap.start_s:,.3f}", str(gap.replica), f"{gap.sequences:,}"),
        ]
        for run, gap in gaps
    ]
    header = ["topology", unit.title, "cause", "explains", "at (s)", "replica", "sequences"]
    return Table("Worst gaps between tokens", header, rows)


def outages_table(runs: Sequence[Result]) -> Table:
    rows = [
        [
            *(run.topology, each["replica"], f"{each['start_s']:,.3f}"),
            "never" if each["end_s"] is None else f"{each['end_s']:,.3f}",
            *(
                f"{len(each['failed']):,}",
                f"{len(each['retried']):,}",
                format_runs(each["spares"]) or "-",
                each["cause"],
            ),
        ]
        for run in runs
        for each in run.sections.get("outages", [])[:_FIRST_OUTAGES]
    ]
    is_cut = any(len(run.sections.get("outages", [])) > _FIRST_OUTAGES for run in runs)
    header = ["topology", "replica", "at (s)", "back (s)", "failed", "retried", "spares", "cause"]
    return Table(f"The first {_FIRST_OUTAGES} outages" if is_cut else "Outages", header, rows, numeric=False)


def audit_steps_table(topology: str, audit: dict[str, Any]) -> Table:
    steps = audit.get("steps", [])
    unit, scale = time_unit(min((row["packet_s"] for row in steps), default=0.0), 1)
    rows = [
        [
            *(row["kind"], f"{row['start_s']:,.3f}", "all" if row["whole"] else "fewer", str(row["seeds"])),
            *(f"{row['fast_s'] * scale:.3f}", f"{row['packet_s'] * scale:.3f}", f"{row['error']:+z.1%}"),
        ]
        for row in steps
    ]
    header = ["step", "at (s)", "layers", "seeds", f"fast ({unit})", f"packet ({unit})", "error"]
    return Table(f"Audit of {topology}: steps, with their overlap, losses and faults", header, rows)


def audit_table(topology: str, audit: dict[str, Any]) -> Table:
    rows = [
        [
            *(row["op"], row["algorithm"], str(row["ranks"]), format_bytes(row["bytes"], 4)),
            *(f"{row['fast_s'] * 1e6:.3f}", f"{row['packet_s'] * 1e6:.3f}", f"{row['error']:+z.1%}"),
        ]
        for row in audit["operations"]
    ]
    header = ["operation", "algorithm", "ranks", "size", "fast (us)", "packet (us)", "error"]
    return Table(f"Audit of {topology}: operations, each alone and without faults", header, rows)


def jobs_table(jobs: dict[str, list[Result]]) -> Table:
    def time(time_s: float | None) -> str:
        return "-" if time_s is None else format_time(time_s * PS_PER_S, 4)

    rows, several = [], len(next(iter(jobs.values()))) > 1
    for name, job in ((name, job) for name, runs in jobs.items() for job in runs):
        own = job.sections
        metric, slowdown = own["slowdown_of"], own["slowdown"]
        alone_s = own["alone"].get(next(short for short, key in BASELINES.items() if key == metric))
        row = [name, job.topology] if several else [name]
        row += [own["gpus"], time(own["start_s"]), time(job.time_s), _JUDGED_BY.get(metric, "time")]
        row += [time(metrics_of(job.to_dict())[metric]), time(alone_s), "-" if slowdown is None else f"{slowdown:.3f}x"]
        rows.append(row)
    header = ["job", "topology"] if several else ["job"]
    return Table("Jobs", [*header, "GPUs", "start", "time", "judged by", "here", "alone", "slowdown"], rows)


def read_as_table(notes: Sequence[str]) -> Table:
    """What the readers took the user's files to mean."""
    return Table("Files", ["read as"], [[line] for note in notes for line in wrap(note, 110)], numeric=False)


def _own_tables(runs: Sequence[Result]) -> tuple[list[Table], list[Table]]:
    """Those that come first, and those that come last."""
    serving = [serving_table(runs), gaps_table(runs), outages_table(runs)] if "serving" in runs[0].sections else []
    audits = [
        table_of(run.topology, run.sections["audit"])
        for run in runs
        if "audit" in run.sections
        for table_of in (audit_steps_table, audit_table)
    ]
    return serving, [*audits, read_as_table(runs[0].sections.get("read_as", []))]


def run_tables(runs: Sequence[Result], ratios: Sequence[float] = ()) -> list[Table]:
    first, last = _own_tables(runs)
    if jobs := each_job(runs):
        first.append(jobs_table(jobs))
    for name, own in jobs.items():
        for tables, more in zip((first, last), _own_tables(own), strict=True):
            tables += [replace(table, title=f"{name}: {table.title}") for table in more]
    return [table for table in (*first, time_table(runs, ratios), network_table(runs), *last) if table.rows]


def comparison_tables(comparison: Comparison) -> list[Table]:
    runs = comparison.runs
    differences = [[key, *values] for key, values in comparison.differences.items()]
    tables = run_tables(runs, comparison.ratios)
    if differences:
        tables.append(Table("What differs", ["setting", *(run.topology for run in runs)], differences))
    return tables


def comparison_warnings(comparison: Comparison) -> list[str]:
    """A warning that every run shares is given once."""
    runs = comparison.runs
    shared = [warning for warning in runs[0].warnings if all(warning in run.warnings for run in runs)]
    own = [f"{run.topology}: {warning}" for run in runs for warning in run.warnings if warning not in shared]
    return comparison.warnings + shared + own
