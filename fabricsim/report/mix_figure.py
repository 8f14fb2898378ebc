"""What sharing the fabric costs each job of a mix."""

from collections.abc import Sequence

import plotly.graph_objects as go

from fabricsim.report.style import fabric_colours, label, new_figure
from fabricsim.results.result import Result


def slowdown_figure(runs: Sequence[Result]) -> go.Figure:
    figure = new_figure(f"Slowdown against running alone: {runs[0].workload}", "job", "times its own figure alone")
    for run, colour in zip(runs, fabric_colours([run.topology for run in runs]), strict=True):
        jobs = run.sections["jobs"]
        figure.add_bar(
            x=list(map(label, jobs)),
            y=[job["slowdown"] for job in jobs.values()],
            name=label(run.topology),
            marker_color=colour,
            texttemplate="%{y:.2f}x",
            textposition="outside",
            cliponaxis=False,
        )
    figure.add_hline(1, line={"color": "#999999", "dash": "dot", "width": 1})
    return figure.update_layout(showlegend=True).update_xaxes(type="category")
