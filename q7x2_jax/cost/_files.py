"""Writes traces and profiles as JSON."""

import json
import os
from pathlib import Path
from typing import Any

from q7x2_jax._atomic import replace_file


def write_json(path: str | os.PathLike[str], data: Any) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
    replace_file(path, (json.dumps(data, indent=1, allow_nan=False) + "\n").encode())
