"""A CSV file as a spreadsheet may have saved it, which is written back in the same dialect."""

import contextlib
import csv
import io
import itertools
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from q7x2_jax._core.reading import LARGEST_FILE, encode, read_text

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 100
_MOST_COLUMNS = 1000
# A spreadsheet's own limit. It may save that many empty ones.
_MOST_ROWS = 2**20
# A spreadsheet that expects another delimiter cuts a cell there, so a formula may start inside one.
_FORMULA = re.compile(
    r"""(^\s*|[,;\t|\r\n][^\S\t\r\n]*)  # It may trim the spaces that a cell starts with.
        (?=("+[^\S\t\r\n]*)?[=+\-@＝＋－＠])
        (?![+-](\d+([.,]\d+)?([eE][+-]?\d+)?%?)?$)  # A whole cell's number or dash is harmless.
    """,
    re.VERBOSE,
)


@dataclass
class Sheet:
    """Every row of a file, as text: titles, the header, and the rest, empty ones included."""

    rows: list[list[str]]
    header_row: int = 0
    delimiter: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    _columns: dict[str, list[int]] = field(init=False, default_factory=dict)
    # A long grid is saved after each of its rows, so lines are formatted only when they change.
    _lines: dict[int, str] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for index, title in enumerate(self.header):
            self._columns.setdefault(column_key(title), []).append(index)

    @property
    def header(self) -> list[str]:
        return self.rows[self.header_row]

    def count(self, column: str) -> int:
        return len(self._columns.get(column_key(column), ()))

    def get(self, row: int, column: str) -> str:
        """A cell's text, which is empty if the file lacks that column."""
        cells = self.rows[row]
        index = self._columns.get(column_key(column), [len(cells)])[0]
        return cells[index].strip() if index < len(cells) else ""

    def set(self, row: int, column: str, text: str) -> None:
        """Sets a cell, and adds its column if need be."""
        if not self.count(column):
            self._columns[column_key(column)] = [len(self.header)]
            self.header.append(column)
            self._lines.clear()
        self._lines.pop(row, None)
        cells = self.rows[row]
        cells.extend([""] * (len(self.header) - len(cells)))
        cells[self._columns[column_key(column)][0]] = text

    def to_bytes(self) -> bytes:
        for row in range(len(self.rows)):
            if row not in self._lines:
                self._lines[row] = self._line(row)
        return encode("".join(self._lines[row] for row in range(len(self.rows))), self.encoding)

    def _line(self, row: int) -> str:
        cells = [defuse(cell) for cell in self.rows[row]]
        if cells and row > self.header_row:
            cells += [""] * (len(self.header) - len(cells))
        # Older Pythons quote only the line breaks that are in the terminator.
        line = io.StringIO()
        csv.writer(line, delimiter=self.delimiter, lineterminator="\r\n").writerow(cells)
        return line.getvalue().removesuffix("\r\n") + self.newline


def defuse(cell: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet could run as a formula."""
    return _FORMULA.sub(r"\1'", cell)


@lru_cache(maxsize=256)
def column_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold().replace("μ", "u"))


def read_sheet(path: Path, landmark: str) -> Sheet:
    """Reads a file whose header is the first row that has a column named `landmark`."""
    text, encoding = read_text(path)
    header_row, delimiter, spaced = _find_header(path, text, landmark)
    rows = _rows(path, text, delimiter, spaced)
    header = rows[header_row]
    if len(header) > _MOST_COLUMNS or len(header) * len(rows) > LARGEST_FILE:
        raise ValueError(f"{path} has too many cells: {len(rows)} rows of {len(header)} columns")
    for number, cells in enumerate(rows[header_row:], header_row + 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, row {number}: it has {len(cells)} cells, and the header {len(header)}. "
                f"A cell that holds {delimiter!r} needs quotes around it"
            )
        del cells[len(header) :]
    newline = re.search(r"\r\n|\r|\n", text)
    return Sheet(rows, header_row, delimiter, newline[0] if newline else "\n", encoding)


def _find_header(path: Path, text: str, landmark: str) -> tuple[int, str, bool]:
    """The header's row, the delimiter, and whether a space follows each delimiter."""
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        with contextlib.suppress(csv.Error):
            for row, cells in enumerate(itertools.islice(reader, _MOST_TITLE_ROWS + 1)):
                keys = map(column_key, cells[:_MOST_COLUMNS])
                if len(cells) > 1 and column_key(landmark) in keys:
                    found.append((row, delimiter, all(cell[:1] == " " for cell in cells[1:3])))
                    break
    if not found:
        raise ValueError(f"{path} is not a shape grid: it has no header with {landmark!r}")
    return min(found)


def _rows(path: Path, text: str, delimiter: str, spaced: bool) -> list[list[str]]:
    # A quote that is never closed swallows the rows after it, and so this last one too.
    text += "\0" if text.endswith(("\r", "\n")) else "\n\0"
    rows: list[list[str]] = []
    try:
        lines = io.StringIO(text, newline="")
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced):
            rows.append(cells)
            if len(rows) > _MOST_ROWS + 1:
                raise ValueError(f"{path} has more than the limit of {_MOST_ROWS:,} rows")
    except csv.Error:
        raise ValueError(
            f"{path}, row {len(rows) + 1}: a quote is not closed, or a cell has more than "
            f"{csv.field_size_limit()} characters"
        ) from None
    if rows[-1] != ["\0"]:
        raise ValueError(f"{path}, row {len(rows)}: a quote is not closed. Is the file cut short?")
    return rows[:-1]
