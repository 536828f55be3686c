"""Reads and writes CSV, including the dialects that spreadsheets produce."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

from histotune.core.errors import InputError

type Cell = str | int | float | None
type HeaderTest = Callable[[list[str]], bool]

# On a tie the first wins: commas also occur inside numbers and titles, and the others rarely do.
_DELIMITERS = "\t;,"
_SNIFFED_ROW_COUNT = 50
# Apostrophes count too, so that text which already starts with one survives a round trip.
_FORMULA = re.compile(r"['\s]*[=+\-@\t\r]")
_NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+))(?:[eE]([+-]?\d{1,3}))?\s*(%?)")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def parse_number(text: str) -> float | None:
    """Return 0.5 for `0.5`, `0,5` or `50%`, and None for anything but a finite number."""
    match = _NUMBER.fullmatch(text.replace("−", "-"))
    if not match:
        return None
    digits, exponent, percent = match.groups()
    # Moving the exponent, unlike dividing by 100, gives 99.81% the very float that 0.9981 has.
    value = float(f"{digits.replace(',', '.')}e{int(exponent or 0) - 2 * len(percent)}")
    return value if math.isfinite(value) else None


def normalize_column_name(name: str) -> str:
    """Return `name` without case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name)).casefold()


@dataclass(frozen=True)
class CsvTable:
    """A parsed table. `source_name` identifies it in error messages."""

    source_name: str
    header: list[str]
    rows: list[list[str]]
    """Stripped text, as wide as the header. Empty rows are omitted."""
    line_numbers: list[int]
    """The line of the file on which each row starts, from 1."""
    delimiter: str = ","

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of `names` in the header, ignoring case, spaces and punctuation."""
        keys = [normalize_column_name(name) for name in self.header]
        for name in names:
            if keys.count(normalize_column_name(name)) > 1:
                raise InputError(f"{self.source_name} has more than one column named {name!r}. Rename or remove one.")
            if normalize_column_name(name) in keys:
                return keys.index(normalize_column_name(name))
        return None

    def get_column(self, column: int) -> list[str]:
        """Return the cells of `column`, one per row."""
        return [row[column] for row in self.rows]

    def describe_cell(self, row: int, column: int) -> str:
        """Return the file, line and column of a cell, for an error message."""
        return f"{self.source_name}, line {self.line_numbers[row]}, column {self.header[column] or column + 1!r}"

    def parse_numbers(self, columns: Sequence[int]) -> list[list[float]]:
        """Return `columns` of every row as finite numbers on one scale. A percentage becomes a fraction."""
        values = [[self._parse_cell(row, column) for column in columns] for row in range(len(self.rows))]
        marks = set("".join(row[column] for row in self.rows for column in columns))
        if marks & {",", "%"}:
            self._reject_ambiguous(columns, values, marks)
        return values

    def _parse_cell(self, row: int, column: int) -> float:
        text = self.rows[row][column]
        value = parse_number(text)
        if value is None:
            problem = f"holds {text[:60]!r}" if text else "is empty"
            raise InputError(
                f"{self.describe_cell(row, column)} must be a number, but {problem}. "
                "Correct it, or remove its row or column."
            )
        return value

    def _reject_ambiguous(self, columns: Sequence[int], values: list[list[float]], marks: set[str]) -> None:
        unambiguous = [row[c] for row in self.rows for c in columns if not _MAYBE_THOUSANDS.fullmatch(row[c])]
        decimal = set("".join(unambiguous)) & {".", ","} or {"," if self.delimiter == ";" and "," in marks else "."}
        for row, numbers in enumerate(values):
            for column, value in zip(columns, numbers, strict=True):
                text = self.rows[row][column]
                if _MAYBE_THOUSANDS.fullmatch(text) and decimal != {text[-4]}:
                    raise InputError(
                        f"{self.describe_cell(row, column)} holds {text!r}, which may be a decimal or thousands. "
                        "Use one decimal mark throughout, and no thousands separator."
                    )
                if "%" in marks and "%" not in text and abs(value) > 1:
                    raise InputError(
                        f"{self.describe_cell(row, column)} holds {text!r}, but other cells are percentages. "
                        "Give every cell a percent sign, or none."
                    )


def _unescape_cell(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2:  # Exports keep leading zeros this way.
        return cell[2:-1].strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def _iterate_records(text: str, delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the cells of each non-empty row."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [_unescape_cell(cell) for cell in raw]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _count_cells(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _score_delimiter(text: str, delimiter: str, is_header: HeaderTest | None) -> tuple[tuple[bool, bool, int], int]:
    """Return a score for how well `delimiter` fits the first rows, and the index of the header among them."""
    try:
        rows = [cells for _, cells in islice(_iterate_records(text, delimiter), _SNIFFED_ROW_COUNT)]
    except csv.Error:
        rows = []
    if not rows:
        return (False, False, 0), 0
    header_index = next((index for index, cells in enumerate(rows) if is_header and is_header(cells)), None)
    # Titles are narrower than the table under them. Later rows win a tie, because titles come first.
    modal_width = Counter(_count_cells(cells) for cells in reversed(rows)).most_common(1)[0][0]
    wide = [index for index, cells in enumerate(rows) if _count_cells(cells) >= modal_width]
    filled = next((index for index in wide if sum(map(bool, rows[index])) >= min(modal_width, 2)), wide[0])
    start = filled if header_index is None else header_index
    width = _count_cells(rows[start])
    fitting = sum(_count_cells(cells) <= width <= len(cells) for cells in rows[start:])
    return (header_index is not None, width > 1, fitting), start


def _lacks_row_name_header(text: str) -> bool:
    """Return whether `text` is from R's `write.table`, whose tab-separated header has no cell for the row names."""
    try:
        header, *rows = [cells for _, cells in islice(_iterate_records(text, "\t"), _SNIFFED_ROW_COUNT)] or [[]]
    except csv.Error:
        return False
    if len(header) < 2 or len(rows) < 2 or any(not len(row) == _count_cells(row) == len(header) + 1 for row in rows):
        return False
    are_numbered = len({row[0] for row in rows if row[0].isdecimal()}) == len(rows)
    return are_numbered or all(parse_number(cell) is not None for row in rows for cell in row[1:])


def has_columns(cells: list[str], columns: Iterable[Iterable[str]], source_name: str) -> bool:
    """Return whether the header `cells` has each of `columns` under one of its names."""
    header = CsvTable(source_name, cells, [], [])
    return all(header.find_column(*names) is not None for names in columns)


def read_csv(content: bytes, source_name: str, *, is_header: HeaderTest | None = None) -> CsvTable:
    """Parse a table that is separated by commas, semicolons or tabs.

    The header is the first row that `is_header` accepts. Otherwise it is the first row of the most common width, so
    that the caller can report the missing column. Rows above the header are skipped as titles.
    """
    encoding_message = f"{source_name} is not a CSV file in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'."
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(encoding_message) from None
    if "\0" in text:
        raise InputError(encoding_message)
    if _lacks_row_name_header(text):
        text = "\t" + text
    layouts = {delimiter: _score_delimiter(text, delimiter, is_header) for delimiter in _DELIMITERS}
    delimiter = max(layouts, key=lambda candidate: layouts[candidate][0])
    try:
        records = list(_iterate_records(text, delimiter))[layouts[delimiter][1] :]
        # A stray quote swallows the rows after it. The strict reader sees that, but also refuses `"a" ,b`.
        if '"' in text and any("\n" in cell or "\r" in cell for _, cells in records for cell in cells):
            list(_iterate_records(text, delimiter, strict=True))
    except csv.Error as error:
        raise InputError(
            f"{source_name}, line {error}: a cell does not end. Close or remove its quotation mark."
        ) from None
    if not records or not text.strip(_DELIMITERS + " \r\n"):
        raise InputError(f"{source_name} is empty. It needs a header row, and rows under it.")
    width = _count_cells(records[0][1])
    for line, cells in records:
        if any(cells[width:]):
            raise InputError(
                f"{source_name}, line {line} has {_count_cells(cells)} cells, but the header has {width}. "
                f"Name every column, and put quotes around any cell that holds {delimiter!r}."
            )
    margin = min(next(index for index, cell in enumerate(cells) if cell) for _, cells in records)
    header, *rows = ((cells + [""] * (width - len(cells)))[margin:width] for _, cells in records)
    return CsvTable(source_name, header, rows, [line for line, _ in records[1:]], delimiter)


def encode_rows(rows: Iterable[Sequence[Cell]]) -> bytes:
    """Encode `rows` as UTF-8 CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    # writerow returns what `write` does. It ends lines with CRLF, so that it also quotes a lone CR.
    line = csv.writer(SimpleNamespace(write=lambda text: text.removesuffix("\r\n") + "\n")).writerow
    text = "".join(
        line([f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]) for row in rows
    )
    # File names that are not valid UTF-8 reach Python as lone surrogates.
    return text.encode(errors="backslashreplace")


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """Encode `header` and `rows` as `encode_rows` does."""
    return encode_rows([header]) + encode_rows(rows)
