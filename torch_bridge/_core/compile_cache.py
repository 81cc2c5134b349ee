"""Keeps `torch.compile` from serving an op's outdated graph from its cache on disk.

The cache's key holds a call of the public op as the program wrote it. What the call turns into
depends on more: the op's defaults, its results' shapes, and this package's code.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from torch_bridge._core import torch_internals as internals

_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")


def note_call(call: Any, results: Any) -> None:
    """Puts a traced call, with every option, and the specs of its results into the key."""
    if internals.is_being_compiled():
        internals.add_to_compile_cache_key(f"q7x2 {call}", f"{results} {source_hash(_PACKAGE)}")


@cache
def source_hash(init: str) -> str:
    """Of a package, by the path of its `__init__.py`."""
    sources = sorted(Path(init).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
