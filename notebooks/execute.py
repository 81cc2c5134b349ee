"""Runs the notebooks, or those that are named, and stores their outputs in place.

Unlike `jupyter execute`, it uses this interpreter and this checkout whatever kernels are installed,
and writes no timestamps, so a file changes only if its outputs do.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs. A cell that fails raises `CellExecutionError`."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
    # The first would stop ipykernel from catching what XLA logs, and the second would hide plots.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTEST_CURRENT_TEST", "MPLBACKEND")
    }
    with tempfile.TemporaryDirectory() as folder:
        # With no folders to search, the only kernel is ipykernel in this interpreter.
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            connection_file=f"{folder}/kernel.json",
        )
        client = NotebookClient(notebook, manager, record_timing=False, coalesce_streams=True)
        client.execute(cwd=FOLDER.parent, env=environment | {"IPYTHONDIR": folder}, cleanup_kc=True)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        print(path.name, flush=True)
        nbformat.write(execute(path), path)
