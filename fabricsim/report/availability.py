"""Availability as tables and figures."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fabricsim.report.tables import Table, read_as_table
from fabricsim.results.availability import Availability

if TYPE_CHECKING:
    import plotly.graph_objects as go


def span(time_s: float) -> str:
    units = (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))
    name, scale = next(((name, scale) for name, scale in units if time_s >= 2 * scale), units[-1])
    return f"{_figure(time_s / scale)} {name}" if time_s else "-"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rate(tokens_per_s: float) -> str:
    """Four digits, so that rounding does not look like a loss."""
    return _figure(tokens_per_s) if tokens_per_s >= 1000 else f"{tokens_per_s:.4g}"


def _interval(row: dict[str, Any], sign: str = "") -> str:
    return "-" if row["low"] is None else f"{row['low']:{sign}z.3%} to {row['high']:{sign}z.3%}"


def _column(fabric: dict[str, Any]) -> dict[str, str]:
    return {
        "availability": f"{fabric['availability']:.3%}",
        "95% interval": _interval(fabric),
        "worst seed": f"{fabric['worst']:.3%}",
        "replica uptime": f"{fabric['uptime']:.3%}",
        "goodput without failures (tokens/s)": _rate(fabric["fault_free_tokens_per_s"]),
        "goodput delivered (tokens/s)": _rate(fabric["tokens_per_s"]),
        "GPUs serving + spare": f"{fabric['ranks']:,} + {fabric['spares']:,}",
        **{f"{kind.replace('gpu', 'GPU')} failures": _figure(count) for kind, count in fabric["events"].items()},
        "replica outages": _figure(fabric["outages"]),
        **{f"outage {name}": span(fabric["outage_s"][name]) for name in ("p50", "p99", "max")},
        "time with nothing served": span(fabric["blackout_s"]),
    }


def _of_one_event(row: dict[str, Any]) -> list[str]:
    """Nothing is known of a cause that never struck."""
    shares = f"{row['disruptive_share']:.0%}", f"{row['data_loss_chance']:.0%}"
    return [*shares, _figure(row["gpus_stopped"]), _figure(row["gpus_slowed"])] if row["events"] else ["-"] * 4


def _causes_table(result: Availability) -> Table:
    rows = [
        [
            *(f"{fabric['topology']}: {row['cause']}" if result.gaps else row["cause"], _figure(row["events"])),
            *_of_one_event(row),
            span(row["outage_s"]["mean"]),
            f"{row['goodput_lost']:.4%}",
        ]
        for fabric in result.fabrics
        for row in fabric["causes"]
    ]
    header = ["cause", "events", "stop a replica", "chance of data loss", "GPUs stopped", "GPUs slowed", "mean outage"]
    return Table("What each failure takes with it", [*header, "goodput lost"], rows)


def _verdict(gap: dict[str, Any]) -> str:
    if gap["low"] is None:
        return "unknown from one seed"
    return "a tie" if gap["low"] <= 0 <= gap["high"] else "more available" if gap["gap"] > 0 else "less available"


def availability_tables(result: Availability) -> list[Table]:
    columns = list(map(_column, result.fabrics))
    title = f"{result.workload} over {span(result.over_s)}: means of {result.seeds} seeds, {result.fidelity} fidelity"
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    gaps = [[gap["against"], f"{gap['gap']:+z.3%}", _interval(gap, "+"), _verdict(gap)] for gap in result.gaps]
    tables = [
        Table(title, ["", *(fabric["topology"] for fabric in result.fabrics)], rows),
        _causes_table(result),
        Table(f"{result.fabrics[0]['topology']}, seed by seed", ["against", "gap", "95% interval", "it is"], gaps),
        read_as_table(result.read_as),
    ]
    return [table for table in tables if table.rows]


def _loss_figure(result: Availability) -> "go.Figure":
    from fabricsim.report.style import OTHERS, label, new_figure

    fabrics = result.fabrics
    names = [label(fabric["topology"]) for fabric in fabrics]
    figure = new_figure("Goodput lost, by cause", "% of the fault-free goodput", height=200 + 50 * len(names))
    for number, cause in enumerate(dict.fromkeys(row["cause"] for fabric in fabrics for row in fabric["causes"])):
        lost = [100 * sum(row["goodput_lost"] for row in each["causes"] if row["cause"] == cause) for each in fabrics]
        figure.add_bar(x=lost, y=names, name=label(cause), orientation="h", marker_color=OTHERS[number % len(OTHERS)])
    above, below = (
        [100 * abs((f[end] or f["availability"]) - f["availability"]) for f in fabrics] for end in ("low", "high")
    )
    totals, errors = [100 * (1 - each["availability"]) for each in fabrics], {"array": above, "arrayminus": below}
    figure.add_scatter(x=totals, y=names, mode="markers", marker_color="black", name="95% interval", error_x=errors)
    return figure.update_layout(barmode="stack", yaxis_autorange="reversed", legend_traceorder="normal")


def availability_figures(result: Availability) -> "list[go.Figure]":
    from fabricsim.report.style import fabric_colours, label, line_widths, new_figure, wide_axis

    if not {"goodput", "outages"} <= result.tables.keys():
        return [_loss_figure(result)]
    goodput, outages, names = (
        result.tables["goodput"],
        result.tables["outages"],
        [f["topology"] for f in result.fabrics],
    )
    title = f"Goodput that the running replicas can give, seed {result.seed}: means over {span(goodput['start_s'][1])}"
    timeline = new_figure(title, "hours", "% of fault-free")
    # The axis spans 1% at least, so that a dip of a millionth does not look like an outage.
    depth = max(1.0, 100 * (1 - float(goodput["share"].min())))
    timeline.update_yaxes(range=[100 - 1.05 * depth, 100 + 0.05 * depth])
    lengths = new_figure(f"Lengths of outages, seed {result.seed}", "seconds", "outages at least this long")
    for name, colour, width in zip(names, fabric_colours(names), line_widths(len(names)), strict=True):
        own, style = goodput["topology"] == name, {"name": label(name), "line": {"color": colour, "width": width / 2}}
        timeline.add_scatter(x=goodput["start_s"][own] / 3600, y=100 * goodput["share"][own], line_shape="hv", **style)
        lengths_s, counts = np.unique(outages["length_s"][outages["topology"] == name].round(3), return_counts=True)
        lengths.add_scatter(x=lengths_s, y=counts[::-1].cumsum()[::-1], line_shape="vh", mode="lines+markers", **style)
    lengths.update_xaxes(wide_axis(outages["length_s"].tolist())).update_yaxes(wide_axis([1, len(outages["length_s"])]))
    return [_loss_figure(result), timeline, *([lengths] if len(outages["length_s"]) else [])]
