"""HTML that stands alone: plotly's script is inside the page, and users' text is escaped."""

from collections.abc import Sequence

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from fabricsim.report.tables import Table

_TEMPLATES = Environment(loader=PackageLoader("fabricsim.report"), autoescape=True, trim_blocks=True)
_CONFIG = {"displaylogo": False}
_LEADING_ROWS = 20


def as_html(
    tables: Sequence[Table], warnings: Sequence[str] = (), headline: str = "", answer: Sequence[str] = ()
) -> str:
    return _TEMPLATES.get_template("tables.html").render(
        tables=tables, warnings=warnings, headline=headline, answer=answer
    )


def page(
    title: str,
    tables: Sequence[Table],
    warnings: Sequence[str],
    figures: Sequence[go.Figure],
    answer: Sequence[str] = (),
) -> str:
    """The answer, the first table, unless it is long, and the warnings; then the figures; then the other tables."""
    leading = int(len(tables[0].rows) <= _LEADING_ROWS)
    plots = [
        figure.to_html(full_html=False, include_plotlyjs=number == 0, div_id=f"figure-{number}", config=_CONFIG)
        for number, figure in enumerate(figures)
    ]
    return _TEMPLATES.get_template("page.html").render(
        title=title,
        subtitle="" if leading or answer else tables[0].title,
        summary=Markup(as_html(tables[:leading], warnings, answer=answer)),
        figures=map(Markup, plots),
        details=Markup(as_html(tables[leading:])),
    )
