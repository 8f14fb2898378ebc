"""Tables as text. Users' names stay text: nothing is read as markup."""

import io
import shutil
import sys
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from fabricsim.report.tables import Table


def _grid(table: Table, columns: Sequence[int], widths: Sequence[int] | None = None, padding: int = 1) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, padding, 0, 0))
    for column in columns:
        grid.add_column(
            Text(table.header[column]),
            justify="right" if column and table.numeric else "left",
            overflow="fold",
            width=widths[column] if widths else None,
        )
    for row in table.rows:
        grid.add_row(*(Text(row[column]) for column in columns))
    return grid


def _grids(table: Table, width: int) -> list[RichTable]:
    """Names and figures stay whole: headers wrap first, then columns close up, and then they go on below."""

    def fits(widths: Sequence[int], gap: int) -> bool:
        return sum(widths) + gap * (len(widths) - 1) <= width

    columns = range(len(table.header))
    cells = [max((cell_len(row[column]) for row in table.rows), default=0) for column in columns]
    whole = [max(cell, cell_len(title)) for cell, title in zip(cells, table.header, strict=True)]
    least = [max([cell, *map(cell_len, title.split())]) for cell, title in zip(cells, table.header, strict=True)]
    # Prose, and cells too long for any layout, are wrapped.
    if not table.numeric or fits(whole, 2) or not fits([least[0], max(least[1:], default=0)], 2):
        return [_grid(table, columns)]
    if fits(least, 1):
        return [_grid(table, columns, least, padding=int(fits(least, 2)))]
    blocks = [[0]]
    for column in columns[1:]:
        if not fits([least[each] for each in (*blocks[-1], column)], 2):
            blocks.append([0])
        blocks[-1].append(column)
    return [_grid(table, block, least) for block in blocks]


def as_text(
    tables: Sequence[Table], warnings: Sequence[str] = (), headline: str = "", answer: Sequence[str] = ()
) -> str:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    output = io.StringIO()
    console = Console(file=output, width=width, color_system=None, force_jupyter=False)
    for paragraph in answer:
        # The terminal wraps it, so that a line of options can be copied whole.
        console.print(Text(paragraph), end="\n\n", soft_wrap=True)
    if headline:
        console.print(Text(headline), end="\n\n")
    for table in tables:
        if table.title:
            console.print(Text(table.title))
        for grid in _grids(table, width):
            console.print(grid)
            console.print()
    lines = [line.rstrip() for line in output.getvalue().splitlines()] + [f"warning: {w}" for w in warnings]
    return "\n".join(lines).rstrip()
