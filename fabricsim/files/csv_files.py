"""CSV as people and spreadsheets save it: any delimiter, a title above the header, blank rows, decimal commas."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TypeVar

from fabricsim.spec.errors import InputError

Value = TypeVar("Value")

_HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
# 1,234 and 1.234 are ambiguous: the mark separates thousands in some locales, and decimals in others.
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A comment, or the fence round a pasted table. A spreadsheet's #N/A or #DIV/0! is a cell, to be refused.
_REMARK = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")
_DIGITS = re.compile(r"[-+]?[\d.,]*\d")
_GROUP_SPACE = re.compile(r"(?<=\d)[ \u00a0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
_GROUPED = {".": re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?"), ",": re.compile(r"[-+]?\d{1,3}(\.\d{3})+(,\d+)?")}


def plain_title(title: str) -> str:
    """'Context Tokens', 'context_tokens' and 'ContextTokens' are all 'contexttokens'."""
    return "".join(filter(str.isalnum, title.lower()))


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The file's decimal mark, from the first number that can be read only one way."""
    for cell in cells:
        match = _DIGITS.match(cell) if "," in cell or "." in cell else None
        if match and not _EITHER_WAY.fullmatch(match[0]):
            marks = [mark for mark in match[0] if mark in ".,"]
            if marks and marks.count(marks[-1]) == 1:
                return str(marks[-1])
    return None


@dataclass
class CsvFile:
    """The cells of the columns that were asked for, stripped. Each method gives one column, a value to a row."""

    label: str
    delimiter: str
    # Each column's title as the file spells it, which may name a unit.
    titles: dict[str, str]
    cells: dict[str, list[str]]
    lines: list[int] = field(default_factory=list)

    def error(self, row: int, column: str, message: str) -> InputError:
        return InputError(f"{self.label}:{self.lines[row]}: {self.titles.get(column, column)}: {message}")

    def parse(self, column: str, parser: Callable[[str], Value]) -> list[Value]:
        """A ValueError from `parser` becomes a message with the line. An absent column is all empty cells."""
        values: list[Value] = []
        try:
            for cell in self.cells.get(column) or [""] * len(self.lines):
                values.append(parser(cell))
        except ValueError as error:
            raise self.error(len(values), column, str(error)) from None
        return values

    def quantities(self, column: str, parser: Callable[[str], Value], whole: bool = False) -> list[Value]:
        """As `parse`, once the number that starts each cell has a decimal point and no thousands separators."""
        mark = _decimal_mark(self.cells.get(column, ())) or (None if whole else self._file_mark)
        return self.parse(column, lambda cell: parser(cell if cell.isdigit() else _respell(cell, mark, whole)))

    def numbers(self, column: str) -> list[float]:
        """A column of finite numbers that are not negative."""
        return self.quantities(column, parse_number)

    def counts(self, column: str) -> list[int]:
        """A column of whole numbers that are not negative."""
        return self.quantities(column, _count, whole=True)

    @cached_property
    def _file_mark(self) -> str | None:
        if self.delimiter == ",":
            return "."
        return _decimal_mark(cell for cells in self.cells.values() for cell in cells)


def _respell(cell: str, mark: str | None, whole: bool) -> str:
    cell = _GROUP_SPACE.sub("", cell)
    match = _DIGITS.match(cell)
    if match is None:
        return cell
    number, rest = match[0], cell[match.end() :]
    if mark is None and _EITHER_WAY.fullmatch(number):
        digits = re.sub(r"[.,]", "", number)
        if not whole:
            raise ValueError(f"'{cell}' is ambiguous; write {digits}, or {number.replace(',', '.')}0 for a fraction")
        # A count has no fraction. Only '1.000' could still be one, written with decimals.
        if number.endswith(".000"):
            raise ValueError(f"'{cell}' is ambiguous; write {digits} or {number[:-4]}")
        return digits + rest
    mark = mark or ("," if number.count(".") > 1 else ".")
    if _GROUPED[mark].fullmatch(number):
        number = number.replace("," if mark == "." else ".", "")
    return number.replace(",", ".") + rest


def parse_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"'{text[:40]}' is not a number" if text else "empty; give a number") from None
    if not math.isfinite(value) or value < 0:
        raise ValueError(f"'{text[:40]}' is out of range; give a finite number from 0 up")
    return value


def _count(text: str) -> int:
    value = parse_number(text)
    if not value.is_integer() or value > 2**53:
        raise ValueError(f"'{text[:40]}' is not a count; give a whole number")
    return int(value)


def read_csv(
    label: str, text: str, required: Collection[str], column_of: Callable[[str], str | None] = plain_title
) -> CsvFile:
    """The table under the first line whose titles give every `required` column. Take `text` from `read_text`.

    `column_of` turns a title into the caller's name for that column, or None for one that it does not want.
    """
    stream, nearest = io.StringIO(text), (0, 1, list(required))
    for number, line in enumerate(islice(stream, _HEADER_WITHIN_LINES), start=1):
        for delimiter in _DELIMITERS:
            try:
                titles = next(csv.reader([line.lstrip("#")], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [column_of(title.strip()) if title.strip() else None for title in titles]
            missing = [name for name in required if name not in names]
            if not missing:
                return _read_rows(label, stream, number, delimiter, [title.strip() for title in titles], names)
            nearest = max(nearest, (len(required) - len(missing), number, missing), key=lambda found: found[0])
    problem = f"no column '{nearest[2][0]}'" if nearest[0] else "no header found"
    raise InputError(f"{label}:{nearest[1]}: {problem}; name the columns '{','.join(required)}'")


def _read_rows(
    label: str, stream: Iterable[str], header: int, delimiter: str, titles: list[str], names: list[str | None]
) -> CsvFile:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if name and places.setdefault(name, place) != place:
            raise InputError(
                f"{label}:{header}: '{titles[places[name]]}' and '{titles[place]}' are one column; keep one"
            )
    table = CsvFile(label, delimiter, {name: titles[place] for name, place in places.items()}, {n: [] for n in places})
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            row = [cell.strip() for cell in row]
            # Files that were joined end to end repeat their header.
            if not any(row) or _REMARK.match(row[0]) or row == titles:
                continue
            if any(row[len(titles) :]):
                problem = "has more cells than the header; remove any thousands separators"
                raise InputError(f"{label}:{header + reader.line_num}: {problem}")
            table.lines.append(header + reader.line_num)
            for name, place in places.items():
                table.cells[name].append(row[place] if place < len(row) else "")
    except csv.Error as error:
        raise InputError(f"{label}:{header + reader.line_num}: not valid CSV ({error})") from None
    return table
