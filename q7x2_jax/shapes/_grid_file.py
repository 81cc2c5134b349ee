"""The stored format of a grid: TensorCast's CSV columns, then `Op` and `Parameters`."""

import re
import reprlib
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from q7x2_jax._core.reading import LARGEST_FILE
from q7x2_jax.shapes._grids import GRIDS, ROPE, Shape, ShapeRow
from q7x2_jax.shapes._models import plain
from q7x2_jax.shapes._sheet import Sheet, column_key, read_sheet

_STATE, _DEVICE = "OP State", "Accelerator Core"
_CALL = (
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
)
_DURATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "Average Duration(us)": statistics.fmean,
    "Profiling Average Duration(us)": statistics.fmean,
    "Profiling Median Duration(us)": statistics.median,
    "Profiling Std Duration(us)": statistics.pstdev,
}
HEADER = (_STATE, _DEVICE, *_CALL, *_DURATIONS, "Op", "Parameters")

_FAILURE = re.compile(r"(^|;\s+)failed:\s.*", re.DOTALL | re.IGNORECASE)
_QUOTES = "\"'“”„‘’ \t"
_NO_NUMBER = {"", "-", "–", "—", "n/a", "#n/a", "na", "nan", "null", "none"}
_NUMBER = re.compile(
    r"\+?(?P<digits>\d+([.,'’ ]\d{3})*([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE
)
_WORDS = {"true": 1, "false": 0}


@dataclass(frozen=True)
class Case:
    """What a row asks to be run. Rows with equal cases are the same measurement."""

    op: str
    input_shapes: tuple[Shape, ...]
    input_types: tuple[str, ...]
    output_shapes: tuple[Shape, ...]
    parameters: tuple[tuple[str, int], ...]


class GridFile:
    """A grid's rows. `cases` maps the index of each row that is no title or note to its case."""

    def __init__(self, sheet: Sheet | None = None, source: str = "", op: str = ROPE) -> None:
        self._sheet, self._op = sheet or Sheet([list(HEADER)]), op
        self._source = source
        self._check_header()
        rows = range(self._sheet.header_row + 1, len(self._sheet.rows))
        self.cases = {row: self._read(row) for row in rows if not self._is_note(row)}
        self._decimal_mark = self._find_decimal_mark()

    @classmethod
    def read(cls, path: Path, op: str = ROPE) -> "GridFile":
        """Reads a grid. Rows that name no op get `op`."""
        return cls(read_sheet(path, "Input Shapes"), str(path), op)

    def to_bytes(self) -> bytes:
        data = self._sheet.to_bytes()
        if len(data) > LARGEST_FILE:
            raise ValueError(
                f"{self._source or 'the grid'} would outgrow the limit of {LARGEST_FILE >> 20} "
                "MiB. Split it into several files"
            )
        return data

    def add(self, rows: Iterable[ShapeRow]) -> int:
        """Appends the rows that the grid lacks, and counts them."""
        known, before = set(self.cases.values()), len(self.cases)
        for row in rows:
            cells = row.extra_values | {
                "Input Shapes": format_shapes(row.input_shapes, '"'),
                "Output Shapes": format_shapes(row.output_shapes, '"'),
                "Op": row.op,
                "Parameters": ";".join(f"{name}={x}" for name, x in row.parameters.items()),
            }
            if (case := _case(cells, self._op)) not in known:
                known.add(case)
                index = len(self._sheet.rows)
                self._sheet.rows.append([])
                for column, text in cells.items():
                    self._sheet.set(index, column, text)
                self.cases[index] = case
        return len(self.cases) - before

    def is_measured(self, row: int) -> bool:
        """Whether an average or the median is above 0. TensorCast writes 0 for none."""
        return any(_is_positive(self._cell(row, column)) for column in list(_DURATIONS)[:3])

    def has_failed(self, row: int) -> bool:
        return _FAILURE.search(self._sheet.get(row, _STATE)) is not None

    def device(self, row: int) -> str:
        return self._sheet.get(row, _DEVICE)

    def record(self, row: int, device: str, durations_us: Sequence[float]) -> None:
        self.mark(row, None)
        self._sheet.set(row, _DEVICE, device)
        for column, summary in _DURATIONS.items():
            text = f"{summary(durations_us):.4f}"  # Three decimals would read as thousands.
            self._sheet.set(row, column, text.replace(".", self._decimal_mark))

    def mark(self, row: int, failure: str | None) -> None:
        """Appends to a row's state the reason why it was not measured, or removes that reason."""
        kept = _FAILURE.sub("", self._sheet.get(row, _STATE))
        self._sheet.set(
            row, _STATE, "; ".join(filter(None, [kept, failure and f"failed: {failure}"]))
        )

    def _cell(self, row: int, column: str) -> str:
        """A cell to interpret, with full-width digits and punctuation made plain."""
        return unicodedata.normalize("NFKC", self._sheet.get(row, column))

    def _check_header(self) -> None:
        place = f"{self._source}, row {self._sheet.header_row + 1}"
        for column in HEADER:
            if self._sheet.count(column) > 1:
                raise ValueError(f"{place}: the header has {column!r} more than once")
        if not self._sheet.count("Output Shapes"):
            raise ValueError(f"{place}: the header lacks 'Output Shapes'")

    def _is_note(self, row: int) -> bool:
        """Whether the row describes no call, or repeats the header as in joined files."""
        if column_key(self._sheet.get(row, "Input Shapes")) == column_key("Input Shapes"):
            return True
        return not any(self._sheet.get(row, column) for column in (*_CALL, "Op", "Parameters"))

    def _read(self, row: int) -> Case:
        cells = {column: self._cell(row, column) for column in HEADER}
        try:
            for column in _DURATIONS:
                cell = cells[column]
                if cell.casefold() not in _NO_NUMBER and not _NUMBER.fullmatch(cell):
                    raise _wrong(column, "a number of microseconds, or empty", cell)
            return _case(cells, self._op)
        except ValueError as error:
            raise ValueError(f"{self._source}, row {row + 1}: {error}") from None

    def _find_decimal_mark(self) -> str:
        for row in self.cases:
            for column in _DURATIONS:
                # A lone mark before three digits may group thousands, so it decides nothing.
                text = self._cell(row, column)
                if found := re.search(r"([.,])(\d{1,2}|\d{4,})(e[+-]?\d+)?$", text, re.IGNORECASE):
                    return found[1]
                if found := re.fullmatch(r"(?:0|\d{4,}|\d+[.,]\d{3})([.,])\d{3}", text):
                    return found[1]
        return "," if self._sheet.delimiter == ";" else "."


def format_shapes(shapes: Iterable[Shape], quote: str = "") -> str:
    return quote + ";".join(",".join(map(str, shape)) for shape in shapes) + quote


def find_op(name: str) -> str:
    """Finds an op by name, ignoring case and punctuation. An unknown name is returned as it is."""
    return next((op for op in GRIDS if plain(op) == plain(name)), name)


def _case(cells: dict[str, str], default_op: str) -> Case:
    inputs, outputs = (
        _shapes(column, cells[column]) for column in ("Input Shapes", "Output Shapes")
    )
    text = cells["Input Data Types"]
    types = [word.upper().removeprefix("DT_") for word in _entries(text)] or ["BF16"] * len(inputs)
    if len(types) != len(inputs):
        raise _wrong("Input Data Types", f"a type for each of the {len(inputs)} inputs", text)
    op, parameters = find_op(cells["Op"] or default_op), _parameters(cells["Parameters"])
    if op == ROPE and len(inputs) > 1 and len(inputs[1]) == 1:
        parameters.setdefault("head_dim", inputs[1][0])
    return Case(op, inputs, tuple(types), outputs, tuple(sorted(parameters.items())))


def _entries(cell: str) -> list[str]:
    cell = cell.strip(_QUOTES + ";")
    return [entry.strip() for entry in cell.split(";")] if cell else []


def _shapes(column: str, cell: str) -> tuple[Shape, ...]:
    entries = _entries(cell)
    sizes = [entry.split(",") if entry else [] for entry in entries]
    if not entries or not all(re.fullmatch(r"\s*\d{1,12}\s*", x) for row in sizes for x in row):
        raise _wrong(column, "whole numbers, as in 1,10240;128", cell)
    return tuple(tuple(int(size.strip()) for size in shape) for shape in sizes)


def _parameters(cell: str) -> dict[str, int]:
    parameters: dict[str, int] = {}
    text = "" if cell.casefold() in _NO_NUMBER else cell.strip(_QUOTES).lower()
    for entry in re.findall(r"[^;,\s]+", "=".join(part.strip() for part in text.split("="))):
        found = re.fullmatch(r"(\w+)=(\d{1,12}|true|false)", entry)
        if not found or found[1] in parameters:
            raise _wrong("Parameters", "names with one whole number each, as in head_dim=256", cell)
        parameters[found[1]] = int(_WORDS.get(found[2], found[2]))
    return parameters


def _is_positive(cell: str) -> bool:
    found = _NUMBER.fullmatch(cell)
    return found is not None and re.search(r"[1-9]", found["digits"]) is not None


def _wrong(column: str, expected: str, cell: str) -> ValueError:
    return ValueError(f"{column} must be {expected}, got {reprlib.repr(cell)}")
