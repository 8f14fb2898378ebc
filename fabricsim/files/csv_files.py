"""CSV as people and spreadsheets save it: any delimiter, a title above the header, blank rows, decimal commas."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import TypeVar

from fabricsim.files.columns import Account, Choice, Titles, plain_title, some
from fabricsim.spec.errors import InputError

Value = TypeVar("Value")

_HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
# 1,234 and 1.234 are ambiguous: the mark separates thousands in some locales, and decimals in others.
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A comment, or the fence round a pasted table. A spreadsheet's #N/A or #DIV/0! is a cell, to be refused.
_REMARK = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")
_TOTALS = ("total", "totals", "subtotal", "grand total", "summe", "gesamt", "gesamtergebnis", "合计", "总计", "итого")
_STATISTICS = (
    "sum",
    "overall",
    "mean",
    "average",
    "avg",
    "median",
    "min",
    "max",
    "count",
    "std",
    "stdev",
    "p50",
    "p99",
)
_CASES = (str.lower, str.upper, str.title, str.capitalize)
_LABELS = {case(word) + end: word for word in (*_TOTALS, *_STATISTICS) for case in _CASES for end in ("", ":")}
_EXPONENT = re.compile(r"[eE][-+]?\d")
_DIGITS = re.compile(r"[-+]?[\d.,]*\d")
_GROUP_SPACE = re.compile(r"(?<=\d)[ \u00a0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
_GROUPED = {".": re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?"), ",": re.compile(r"[-+]?\d{1,3}(\.\d{3})+(,\d+)?")}


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The file's decimal mark, from the first number that can be read only one way."""
    for cell in cells:
        match = _DIGITS.match(cell) if "," in cell or "." in cell else None
        if match and (not _EITHER_WAY.fullmatch(match[0]) or _EXPONENT.match(cell, match.end())):
            marks = [mark for mark in match[0] if mark in ".,"]
            if marks and marks.count(marks[-1]) == 1:
                return str(marks[-1])
    return None


@dataclass
class CsvFile:
    """The cells of the columns that were asked for, stripped. Each method gives one column, a value to a row."""

    label: str
    delimiter: str
    # Each column's title, which may name a unit: the file's, or the one that the user mapped it to.
    titles: dict[str, str]
    cells: dict[str, list[str]]
    lines: list[int] = field(default_factory=list)
    # The file's own title of each column, and its titles that gave none.
    spelled: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    # Lines that look like rows and were not taken, by the reason.
    skipped: dict[str, list[int]] = field(default_factory=dict)
    advice: str = ""

    def title(self, column: str) -> str:
        return self.spelled.get(column) or self.titles.get(column, column)

    def error(self, row: int, column: str, message: str) -> InputError:
        return InputError(f"{self.label}:{self.lines[row]}: {self.title(column)}: {message}")

    def account(self, units: Mapping[str, str] | None = None, ignored: Collection[str] = ()) -> Account:
        """`units` is what the reader took some columns to be in, and `ignored` those that it had no use for."""
        name, taken = PurePath(self.label).name, []
        for column in (each for each in self.cells if each not in ignored):
            meaning = "" if plain_title(self.title(column)) == plain_title(column) else f" as {column}"
            taken.append(self.title(column) + meaning + (f" ({units[column]})" if units and column in units else ""))
        warnings = [f"{name}: left out line {some(lines)}: {reason}" for reason, lines in self.skipped.items()]
        if unused := [*self.unused, *(self.title(column) for column in self.cells if column in ignored)]:
            warnings.append(f"{name}: columns not used: {some(unused)}; {self.advice}")
        return Account([f"{name}: {len(self.lines):,} rows; {', '.join(taken)}"], warnings)

    def parse(self, column: str, parser: Callable[[str], Value]) -> list[Value]:
        """A ValueError from `parser` becomes a message with the line. An absent column is all empty cells."""
        values: list[Value] = []
        try:
            values.extend(map(parser, self.cells.get(column) or [""] * len(self.lines)))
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
    if _EXPONENT.match(rest):
        return number.replace(",", ".") + rest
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


def read_csv(label: str, text: str, required: Collection[str], known: Titles) -> CsvFile:
    """The table under the first line whose titles give every `required` column. Take `text` from `read_text`."""
    stream, nearest = io.StringIO(text), (0, 1, list(required), list[str]())
    for number, line in enumerate(islice(stream, _HEADER_WITHIN_LINES), start=1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line.lstrip("#")], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            titles = [cell.strip() for cell in cells]
            choices = known.choose(label, titles)
            missing = [name for name in required if name not in (each.column for each in choices if each)]
            if not missing:
                known.check_found(label, titles)
                table = CsvFile(label, delimiter, {}, {}, advice=known.advice)
                return _read_rows(table, stream, number, titles, choices)
            nearest = max(nearest, (len(required) - len(missing), number, missing, titles), key=lambda each: each[0])
    if nearest[0]:
        known.check_found(label, nearest[3])
    problem = f"no column '{nearest[2][0]}'" if nearest[0] else "no header found"
    fix = f"name the columns '{','.join(required)}'" + (f", or {known.advice}" if known.option else "")
    raise InputError(f"{label}:{nearest[1]}: {problem}; {fix}")


def _sums_up(row: list[str], first: list[str]) -> bool:
    """Whether it has a label such as `Total` that starts it, or that stands in a column of numbers."""
    for place, (cell, above) in enumerate(zip(row, first, strict=False)):
        if cell in _LABELS and above not in _LABELS:
            signs = not any(row[:place]), above[:1].isdigit()
            if any(signs) if _LABELS[cell] in _TOTALS else all(signs):
                return True
    return False


def _read_rows(
    table: CsvFile, stream: Iterable[str], header: int, titles: list[str], choices: list[Choice | None]
) -> CsvFile:
    label, places = table.label, dict[str, int]()
    for place, choice in enumerate(choices):
        if not choice:
            continue
        if (other := places.setdefault(choice.column, place)) != place:
            raise InputError(f"{label}:{header}: '{titles[other]}' and '{titles[place]}' are one column; keep one")
        table.titles[choice.column], table.spelled[choice.column] = choice.title, titles[place]
        table.cells[choice.column] = []
    table.unused = [title for title, choice in zip(titles, choices, strict=True) if title and not choice]
    reader, first = csv.reader(stream, delimiter=table.delimiter, skipinitialspace=True), list[str]()
    try:
        for row in reader:
            row, line = [cell.strip() for cell in row], header + reader.line_num
            # Files that were joined end to end repeat their header.
            if not any(row) or row == titles:
                continue
            if _REMARK.match(row[0]):
                if len(row) == len(titles) > 1 and any(cell[:1].isdigit() for cell in row):
                    table.skipped.setdefault("a row that starts with # is a comment", []).append(line)
                continue
            if not _LABELS.keys().isdisjoint(row) and _sums_up(row, first):
                table.skipped.setdefault("it sums up other rows", []).append(line)
                continue
            if any(row[len(titles) :]):
                raise InputError(f"{label}:{line}: has more cells than the header; remove any thousands separators")
            first = first or row
            table.lines.append(line)
            for name, place in places.items():
                table.cells[name].append(row[place] if place < len(row) else "")
    except csv.Error as error:
        raise InputError(f"{label}:{header + reader.line_num}: not valid CSV ({error})") from None
    return table
