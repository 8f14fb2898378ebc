"""A column of dates: in ISO or local order, or with the names of months."""

import re
import warnings

import numpy as np

from fabricsim.files.csv_files import CsvFile

_LOCAL_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{4}\b")
DATE = re.compile(rf"\d{{4}}[./-]\d\d?[./-]\d|{_LOCAL_DATE.pattern}|(\d\d?[ -])?[A-Za-z]{{3,9}}[ -](\d\d?,? )?\d{{4}}")


def dates_s(table: CsvFile, *columns: str) -> tuple[np.ndarray, str]:
    """For each column, seconds from the first cell, with NaN for an empty one; and the order that they were read in."""
    import pandas as pd

    cells, rows = [cell for column in columns for cell in table.cells[column]], len(table.lines)
    local = {match.groups() for cell in cells if (match := _LOCAL_DATE.match(cell))}
    day_first = bool(local) and all(int(second) <= 12 for _, _, second in local)
    # Within one day, the order changes no gap between times.
    if day_first and len(local) > 1 and not any(int(first) > 12 or mark == "." for first, mark, _ in local):
        raise table.error(0, columns[0], "day and month cannot be told apart; write dates as in 2024-02-01 18:15:46")

    def usable(cell: str) -> str:
        """pandas would take `now` for a time, and swap a day and month that cannot be in the file's order."""
        match = _LOCAL_DATE.match(cell) if local else None
        if not DATE.match(cell) or (match and not day_first and int(match[1]) > 12):
            return ""
        # The order is written out, or pandas would put the day first in a date of ISO's order too.
        if match and day_first:
            cell = f"{match[3]}/{match[1]}/{cell[match.end() - 4 :]}"
        # pandas 2 drops a fraction of a second that follows a comma.
        return re.sub(r"(?<=:\d\d),(?=\d)", ".", cell) if "," in cell else cell

    with warnings.catch_warnings(action="ignore"):
        moments = pd.to_datetime(list(map(usable, cells)), format="mixed", utc=True, errors="coerce")
    for place in (place for place in np.flatnonzero(moments.isna()).tolist() if cells[place] or not place):
        problem = f"'{cells[place][:40]}' is not a time; write it as in 2024-02-01 18:15:46.68"
        raise table.error(place % rows, columns[place // rows], problem)
    order = "dates" + (", day first" if day_first else ", month first" if local else "")
    return np.array((moments - moments[0]).total_seconds()).reshape(len(columns), rows), order
