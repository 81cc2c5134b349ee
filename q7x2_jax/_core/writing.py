"""Writes grids, traces and profiles, each file whole or not at all."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any


def check_writable(path: Path) -> None:
    """Raises if `write_atomically` would refuse the path, so that long work need not begin."""
    target = Path(os.path.realpath(path))
    if path.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    # Renaming over a read-only file would succeed.
    for place in (target, target.parent):
        if place.exists() and not os.access(place, os.W_OK):
            raise ValueError(f"cannot write {path}: {place} is read-only")


def write_atomically(path: Path, data: bytes) -> None:
    """Leaves `path` with either its old bytes or the new ones, whenever the process ends."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".q7x2-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, (json.dumps(data, indent=1, allow_nan=False) + "\n").encode())
