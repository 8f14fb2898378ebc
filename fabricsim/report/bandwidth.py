"""A collective's times as nccl-tests would print them, and its bus bandwidth against size."""

from typing import TYPE_CHECKING

from fabricsim.report.tables import Table
from fabricsim.results.bandwidth import Bandwidth
from fabricsim.spec.units import ceil_div, format_bytes

if TYPE_CHECKING:
    import plotly.graph_objects as go


def title_of(result: Bandwidth) -> str:
    gpus = "1 GPU" if result.ranks == 1 else f"{result.ranks} GPUs"
    return f"{result.op} on {gpus} of {result.topology}, library {result.library}"


def bandwidth_table(result: Bandwidth) -> Table:
    experts = result.rows[0].tokens is not None
    header = ["size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "in library (us)", "algorithm", "protocol"]
    width = len(str(max(row.bytes for row in result.rows)))
    rows = [
        [
            *([str(row.tokens)] if experts else []),
            str(row.bytes).rjust(width),
            *(
                f"{value:.2f}"
                for value in (row.time_s * 1e6, row.algbw_Bps / 1e9, row.busbw_Bps / 1e9, row.library_s * 1e6)
            ),
            row.algorithm,
            row.protocol or "-",
        ]
        for row in result.rows
    ]
    return Table(f"{title_of(result)}, {result.fidelity} fidelity", ["tokens", *header] if experts else header, rows)


def bandwidth_figures(result: Bandwidth) -> "list[go.Figure]":
    from fabricsim.report.style import fabric_colours, label, new_figure, wide_axis

    rows = sorted(result.rows, key=lambda row: row.bytes)
    sizes, ticks = [row.bytes for row in rows], [row.bytes for row in rows[:: ceil_div(len(rows), 11)]]
    kernels = [label(f"{row.algorithm} {row.protocol}") for row in rows]
    curves = {
        ("bus bandwidth (GB/s)", "linear"): [row.busbw_Bps / 1e9 for row in rows],
        ("time (us)", "log"): [row.time_s * 1e6 for row in rows],
    }
    figures = []
    for (y_title, scale), values in curves.items():
        figure = new_figure(title_of(result), "size", y_title)
        colour = fabric_colours([result.topology])[0]
        figure.add_scatter(
            x=sizes, y=values, text=kernels, name=label(result.topology), mode="lines+markers", line_color=colour
        )
        figure.update_xaxes(type="log", tickvals=ticks, ticktext=[format_bytes(size, 3) for size in ticks])
        figures.append(figure.update_yaxes(wide_axis(values) if scale == "log" else {"rangemode": "tozero"}))
    return figures
