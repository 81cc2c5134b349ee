"""Keeps `torch.compile` from serving an op's outdated graph from its cache on disk.

The cache's key holds a call of the public op as the program wrote it. What the call turns into
depends on more: the op's defaults, its results' shapes, and this package's code.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from torch_bridge._core import torch_internals as internals


def note_call(call: Any, results: Any) -> None:
    """Puts a traced call, with every option, and the specs of its results into the key."""
    if internals.is_being_compiled():
        internals.add_to_compile_cache_key(f"q7x2 {call}", f"{results} {_source_hash()}")


@cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
