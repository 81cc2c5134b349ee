"""`q7x2 shapes`."""

import sys
from pathlib import Path

from q7x2_jax._command.terminal import count, say
from q7x2_jax._core.reading import has_content
from q7x2_jax._core.writing import check_writable, write_atomically
from q7x2_jax.shapes._grid_file import GridFile
from q7x2_jax.shapes._grids import rows_of, why_unused
from q7x2_jax.shapes._models import built_in_models, find_model


def write_grid(op: str, names: list[str] | None, output: Path | None) -> None:
    models = [find_model(name) for name in names or built_in_models()]
    for model in models if names else ():
        if reason := why_unused(op, model):
            say(f"{model.name} has no rows of {op}: {reason}.")
    rows, grid = rows_of(op, models), GridFile()
    if output is None or str(output) == "-":
        grid.add(rows)
        sys.stdout.buffer.write(grid.to_bytes())
        sys.stdout.buffer.flush()
        return

    check_writable(output)
    if has_content(output):
        grid = GridFile.read(output, op)
    kept, added = len(grid.cases), grid.add(rows)
    if added or not kept:
        write_atomically(output, grid.to_bytes())
    if kept:
        say(f"Added {count(added, 'row')} to the {kept:,} in {output}.")
    else:
        say(f"Wrote {count(added, 'row')} to {output}.")
