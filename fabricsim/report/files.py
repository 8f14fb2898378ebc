"""JSON, CSV and Parquet for results."""

import csv
import io
import json
from typing import Any

from fabricsim.results.header import FORMAT
from fabricsim.results.result import Columns


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2, allow_nan=False)


def as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def as_csv(columns: Columns) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(as_text, columns))
    cells = [map(as_text, c.tolist()) if c.dtype.kind in "OU" else c.tolist() for c in columns.values()]
    writer.writerows(zip(*cells, strict=True))
    return output.getvalue()


def as_parquet(columns: Columns) -> bytes:
    """What a result is loaded from: unlike CSV, it keeps types and leaves text as it is."""
    import pyarrow as pa
    from pyarrow import parquet

    output = io.BytesIO()
    table = pa.table(columns, metadata={"format": str(FORMAT)})
    parquet.write_table(table, output, compression="zstd")
    return output.getvalue()
