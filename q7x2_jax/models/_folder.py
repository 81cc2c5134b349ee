"""Replaces several files of a folder as one step, even if the process is killed.

A save writes its files to a hidden draft folder. It commits by adding a plan there, which names the
files to move out and those to delete. From then on `locate` gives the new files wherever they are,
and the next save would carry out what is left of the plan. A draft without a plan is discarded.

Other programs know nothing of drafts. Where they could see new files beside old ones, the config is
a notice in plain text until the last step, so that they fail to load it.
"""

import fcntl
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from q7x2_jax._core.reading import read_json

_DRAFT, _PLAN, _NOTICE = ".q7x2-", "plan.json", "notice"
_NOTICE_TEXT = (
    "A save to this folder has not finished. Nothing is lost: load it with q7x2's CausalLM, and "
    "save it again.\n"
)


@contextmanager
def locked(folder: Path, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Loads wait for a save, and a save for all others. A process's locks end with it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, operation)
        yield
    finally:
        with suppress(OSError):  # A forked child would otherwise keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def locate(folder: Path, name: str) -> Path:
    """Where a file is as of the last commit. The path does not exist if there is no such file."""
    for draft in _committed(folder):
        if (draft / name).exists() or name in _read_plan(draft)[1]:
            return draft / name
    return folder / name


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty draft to fill and `commit`, once earlier saves have been finished or discarded."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"cannot save to {folder}: it is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX):
        _settle(folder)
        try:
            draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder))
            shutil.copymode(folder, draft)  # Whoever reads the folder may have to read the draft.
            yield draft
            _settle(folder)
        except BaseException:  # After Ctrl-C, too, the folder is left with the old or the new.
            _settle(folder)
            raise


def commit(draft: Path, shards: Sequence[str], entries: Sequence[str], old: Iterable[str]) -> None:
    """Makes the draft's files the folder's.

    Args:
        draft: From `drafting`, which moves the files when its block ends.
        shards: Files under new names, which a loader finds only through an entry.
        entries: The files that a loader looks for, the config last. Those that the draft lacks are
            deleted from the folder.
        old: Other files to delete.
    """
    folder = draft.parent
    move = [*shards, *(x for x in entries if (draft / x).exists())]
    delete = [x for x in (*entries, *old) if x not in move]
    if sum(_differ(draft / x, folder / x) for x in entries) > 1:
        (draft / _NOTICE).write_text(_NOTICE_TEXT)
    plan = draft / f"{_PLAN}.part"
    plan.write_text(json.dumps({"move": move, "delete": delete}))
    for name in move:
        shutil.copymode(plan, draft / name)  # safetensors ignores the umask.
    _sync(*draft.iterdir(), draft)
    plan.replace(draft / _PLAN)


def _differ(new: Path, old: Path) -> bool:
    if new.exists() and old.exists():
        filecmp.clear_cache()
        return not filecmp.cmp(new, old, shallow=False)
    return new.exists() or old.exists()


def _committed(folder: Path) -> list[Path]:
    return [x.parent for x in folder.glob(f"{_DRAFT}*/{_PLAN}") if not x.parent.is_symlink()]


def _read_plan(draft: Path) -> tuple[list[str], list[str]]:
    plan = read_json(draft / _PLAN)
    move, delete = plan.get("move"), plan.get("delete")
    if not (
        move and all(isinstance(x, list) and all(map(is_file_name, x)) for x in (move, delete))
    ):
        raise ValueError(f"{draft / _PLAN} must name files of {draft.parent} to move and to delete")
    return move, delete or []


def _settle(folder: Path) -> None:
    """Each step may have been taken already, by a save that was killed."""
    for draft in _committed(folder):
        (*files, config), delete = _read_plan(draft)
        _sync(draft, folder)
        _move(draft / _NOTICE, folder / config)
        for name in files:
            _move(draft / name, folder / name)
        for name in delete:
            (folder / name).unlink(missing_ok=True)
        _move(draft / config, folder / config)
    for draft in folder.glob(f"{_DRAFT}*"):
        if draft.is_dir() and not draft.is_symlink():
            shutil.rmtree(draft)


def _move(source: Path, target: Path) -> None:
    if source.exists():
        source.replace(target)
        _sync(target.parent)


def _sync(*paths: Path) -> None:
    """Puts them on the disk, so that a power cut keeps the order of the steps."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Some file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)
