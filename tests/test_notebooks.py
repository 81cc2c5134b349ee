"""The notebooks run without a warning, and are stored with their outputs."""

import re
from importlib.util import find_spec

import pytest

pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

import nbformat
from nbclient.exceptions import CellExecutionError

from notebooks.execute import NOTEBOOKS, execute

# Python's warnings and loggers, and XLA's lines, which start with a level and a date.
WARNING = re.compile(r"(?i:warn)|^[WE]\d{4} ", re.MULTILINE)
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def warnings(notebook):
    texts = [output.text for output in outputs(notebook) if output.get("name") == "stderr"]
    return [text for text in texts if WARNING.search(text)]


def results(notebook):
    """For each cell, the kinds of what it shows apart from stderr."""
    return [
        [sorted(x.get("data", ["stdout"])) for x in cell.outputs if x.get("name") != "stderr"]
        for cell in code_cells(notebook)
    ]


def run_cells(folder, *sources):
    path, cells = folder / "cells.ipynb", [nbformat.v4.new_code_cell(x) for x in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return execute(path)


@each_notebook
def test_runs_without_warnings(path):
    stored = nbformat.read(path, as_version=4)
    for package in re.findall(r"`(matplotlib|flax|torch)`", stored.cells[0].source):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    fresh = execute(path)
    assert warnings(fresh) == []
    assert results(fresh) == results(stored)


@each_notebook
def test_is_stored_after_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
    assert not any("execution" in cell.metadata for cell in cells), "run `make notebooks`"


def test_warnings_are_noticed(tmp_path):
    python = "import warnings; warnings.warn('from Python')"
    # Another thread forwards what is written to the descriptor.
    native = "import os, time; os.write(2, b'W0101 from XLA\\n'); time.sleep(1)"
    seen = "".join(warnings(run_cells(tmp_path, python, native)))
    assert "from Python" in seen
    assert "from XLA" in seen


def test_a_false_claim_fails(tmp_path):
    with pytest.raises(CellExecutionError, match="AssertionError"):
        run_cells(tmp_path, "assert 1 > 2")
