"""Results as tables of text, for the terminal and for HTML alike."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fabricsim.report.units import time_unit, unit_of
from fabricsim.results.comparison import Comparison
from fabricsim.results.metrics import metrics_of
from fabricsim.results.result import Result
from fabricsim.spec.units import PS_PER_S, format_bytes, format_decimal_bytes, format_time

_SERVING_ROWS = [
    *("output_tokens_per_s", "output_tokens_per_s_per_gpu", "output_tokens_per_s_per_user"),
    *(f"{time}_s.{part}" for time in ("ttft", "tpot", "latency") for part in ("p50", "p99")),
    "completed",
]
# Shown only where they differ from these values.
_RARE_ROWS = {"rejected": 0, "preemptions": 0, "goodput.share": 1}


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
    ]
    for name in ("p50", "p99") if all("messages" in run.sections for run in runs) else ():
        times_s = [run.sections["messages"]["completion_s"][name] for run in runs]
        rows.append([f"{name} completion", *(format_time(time_s * PS_PER_S, 5) for time_s in times_s)])
    return Table("Network", ["", *(run.topology for run in runs)], rows)


def serving_table(runs: Sequence[Result]) -> Table:
    metrics = [metrics_of(run.sections["serving"]) for run in runs]
    names = [
        *_SERVING_ROWS,
        *(name for name, usual in _RARE_ROWS.items() if any(m.get(name, usual) != usual for m in metrics)),
    ]
    rows = []
    for name in names:
        unit = unit_of(name, min(values[name] for values in metrics))
        rows.append([unit.title, *(unit.text(values[name]) for values in metrics)])
    return Table("Serving", ["", *(run.topology for run in runs)], rows)


def audit_table(topology: str, audit: dict[str, Any]) -> Table:
    rows = [
        [
            *(row["op"], row["algorithm"], str(row["ranks"]), format_bytes(row["bytes"], 4)),
            *(f"{row['fast_s'] * 1e6:.3f}", f"{row['packet_s'] * 1e6:.3f}", f"{row['error']:+.1%}"),
        ]
        for row in audit["operations"]
    ]
    header = ["operation", "algorithm", "ranks", "size", "fast (us)", "packet (us)", "error"]
    return Table(f"Audit of {topology}", header, rows)


def run_tables(runs: Sequence[Result], ratios: Sequence[float] = ()) -> list[Table]:
    serving = [serving_table(runs)] if "serving" in runs[0].sections else []
    audits = [audit_table(run.topology, run.sections["audit"]) for run in runs if "audit" in run.sections]
    return [*serving, time_table(runs, ratios), network_table(runs), *audits]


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
