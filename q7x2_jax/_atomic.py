"""Writes a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Leaves `path` with either its old bytes or the new ones, whenever the process ends."""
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
