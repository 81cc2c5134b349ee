"""Python imports this at its start if the folder is on `PYTHONPATH`.

It calls `torch_bridge.fla.install()` once FLA has been imported, so that a process that never uses
FLA pays nothing.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _AfterFla:
    """A finder that lets the others find FLA, and then stands in for its loader."""

    _is_finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "fla" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            importlib.import_module("torch_bridge.fla").install()
        except Exception as error:  # Trainers take any error here to mean that FLA is missing.
            raise SystemExit(f"cannot run FLA on q7x2: {error}") from error


def _run_hidden_namesake() -> None:
    """Runs the `sitecustomize` that Python would have imported without this one."""
    others = [x for x in sys.path if os.path.abspath(x) != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec(__name__, others)) and spec.loader:
        module: ModuleType = importlib.util.module_from_spec(spec)
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterFla())
    _run_hidden_namesake()
