"""Writes `torch_bridge/_ops.pyi`: the torch ops' signatures, for editors and type checkers."""

import re
import subprocess
import sys
from pathlib import Path

from q7x2_jax._core.declaration import DECLARATIONS

PATH = Path(__file__).parents[2] / "torch_bridge/_ops.pyi"


def _one_tensor(match):
    return "Tensor | None" if match[1] else "Tensor"


def stubs():
    public = [name for name, x in DECLARATIONS.items() if not x.is_private]
    lines = [
        "# Written by `make stubs`, from the signatures of the JAX ops.",
        "from typing import Literal\n\nfrom torch import Tensor\n",
        f"__all__ = {sorted(public)}",
    ]
    for name, declaration in sorted(x for x in DECLARATIONS.items() if x[1].in_torch):
        text = str(declaration.signature).replace("typing.", "")
        text = re.sub(r"[\w.]+\[[\w.]*Array, '.*?'\]", "Tensor", text)
        text = re.sub(r"Union\[Tensor, Tensor(, NoneType)?\]", _one_tensor, text)
        text = text.replace("Tensor | Tensor", "Tensor")
        text = re.sub(r"Optional\[(Tensor|Literal\[.*?\])\]", r"\1 | None", text)
        lines.append(f"def {name}{text}: ...")
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", PATH]
    done = subprocess.run(ruff, input="\n".join(lines), text=True, capture_output=True, check=True)
    return done.stdout


if __name__ == "__main__":
    PATH.write_text(stubs())
