"""`q7x2 profile`."""

import re
import statistics
from pathlib import Path

import jax
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from q7x2_jax._command import measure
from q7x2_jax._command.terminal import console, count, say, sure_interruption
from q7x2_jax._core.reading import has_content
from q7x2_jax._core.writing import check_writable, write_atomically
from q7x2_jax.shapes._grid_file import GridFile, format_shapes

_LONGEST_REASON = 200
_NO_MEMORY = re.compile(r"out.of.memory|RESOURCE_EXHAUSTED(?!.*shared memory)", re.IGNORECASE)


def profile_grid(source: Path, output: Path, op: str, *, repeats: int, redo: bool) -> int:
    """Measures the rows that have no durations, and gives the exit status."""
    grid = _open(source, output, op)
    destination, device = _Destination(output), jax.local_devices()[0]
    due = [row for row in grid.cases if redo or grid.has_failed(row) or not grid.is_measured(row)]
    # Failed rows go last, so that one which ends the process cannot hold up the others.
    rows = sorted(due, key=grid.has_failed)
    destination.save(grid)
    _announce(grid, rows, device)

    failed = 0
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns, console=console, transient=True, disable=not (rows and console.is_terminal)
    )
    try:
        with bar:
            for number, row in enumerate(bar.track(rows), 1):
                case = grid.cases[row]
                outcome = _run_row(grid, row, destination, device.device_kind, repeats)
                failed += grid.has_failed(row)
                say(
                    f"[{number}/{len(rows)}] row {row + 1}: {case.op} "
                    f"{format_shapes(case.input_shapes)}: {outcome}",
                    "red" if grid.has_failed(row) else None,
                )
    except KeyboardInterrupt:
        destination.save(grid)
        rest = "The others are as they were." if redo else "Run the same command to go on."
        say(f"Interrupted. The finished rows are in {output}. {rest}")
        return 130
    if rows:
        failures = f" {failed:,} failed: see the column OP State." if failed else ""
        say(f"Measured {count(len(rows) - failed, 'row')} into {output}.{failures}")
    return 1 if failed else 0


def _open(source: Path, output: Path, op: str) -> GridFile:
    """The grid to go on with, which is the output's if an earlier run has begun it."""
    grid = GridFile.read(source, op)
    if not grid.cases:
        raise ValueError(f"{source} has a header, but no rows")
    check_writable(output)
    if not has_content(output) or output.samefile(source):
        return grid
    begun = GridFile.read(output, op)
    if set(begun.cases.values()) != set(grid.cases.values()):
        raise ValueError(f"{output} holds other rows than {source}. Remove it, or choose another")
    return begun


def _announce(grid: GridFile, rows: list[int], device: jax.Device) -> None:
    if done := grid.cases.keys() - set(rows):
        devices = ", ".join(sorted({grid.device(row) for row in done} - {""}))
        origin = f" (from {devices})" if devices else ""
        say(f"Keeping the durations of {count(len(done), 'row')}{origin}; --redo renews them.")
    if rows and device.platform == "cpu":
        say("JAX finds no GPU, so these are the CPU's times.", "yellow")
    elif rows:
        say(f"Measuring {count(len(rows), 'row')} on {device.device_kind}.")


class _Destination:
    """The output file, which is not replaced once something else has changed it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = [self._contents()]

    def save(self, grid: GridFile) -> None:
        data, present = grid.to_bytes(), self._contents()
        if present not in self._known:
            raise ValueError(
                f"something else has changed {self._path}, and it is left as it now is. Run the "
                "command again to go on"
            )
        # An interruption may come before or after the file is replaced.
        self._known = [present, data]
        if data != present:
            write_atomically(self._path, data)

    def _contents(self) -> bytes | None:
        return self._path.read_bytes() if self._path.exists() else None


def _run_row(grid: GridFile, row: int, destination: _Destination, device: str, repeats: int) -> str:
    try:
        with sure_interruption():
            grid.mark(row, "the process ended during this row")
            destination.save(grid)
            outcome = _measure_row(grid, row, device, repeats)
    except KeyboardInterrupt:
        grid.mark(row, None)
        raise
    destination.save(grid)
    return outcome


def _measure_row(grid: GridFile, row: int, device: str, repeats: int) -> str:
    try:
        durations = measure.measure(grid.cases[row], repeats)
    except Exception as error:  # Whatever a row does, the rest are still worth measuring.
        reason = _reason(error)
        grid.mark(row, reason)
        return f"failed: {reason}"
    grid.record(row, device, durations)
    return f"{statistics.median(durations):,.1f} µs"


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return "out of memory"
    return text if len(text) <= _LONGEST_REASON else text[: _LONGEST_REASON - 3] + "..."
