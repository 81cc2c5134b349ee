"""The files of a checkpoint in transformers' format: finding, reading and replacing them."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from q7x2_jax._core.reading import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_LARGEST_INDEX = 256 * 2**20  # It names every matrix of every expert.
_LARGEST_SHARD = 4 * 2**30  # A shard's arrays are in the host's memory together.


class Stored(NamedTuple):
    """An array in a file. `dtype` is safetensors' name, such as `"BF16"`."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def find_folder(name_or_folder: Any, revision: str | None) -> Path:
    """The folder itself, or else the hub's cache of the model, after downloading what it lacks."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder must be a name or a path, got {name_or_folder!r}")
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(name_or_folder, str):
        raise ValueError(f"{folder} is not a folder. Give the one that holds config.json")
    patterns = ["config.json", "generation_config.json", INDEX, "*.safetensors"]
    try:
        return Path(snapshot_download(name_or_folder, revision=revision, allow_patterns=patterns))
    except (HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError) as error:
        raise ValueError(
            f"{name_or_folder!r} is no folder, and the hub gave no model of that name: {error}"
        ) from error


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file goes before an index."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}. Only safetensors are read")
    return _shards(folder)


def _shards(folder: Path) -> list[Path]:
    files = read_json(folder / INDEX, _LARGEST_INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(x, str) for x in files.values()):
        raise ValueError(f"{folder / INDEX} must have a weight_map, from arrays to their files")
    for name in (names := sorted({*files.values()})):
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(
                f"{folder / INDEX} must name safetensors in its own folder, got {name!r}"
            )
    return [folder / name for name in names]


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ValueError(f"{path} is missing, and the checkpoint needs it")
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None
    with file:
        yield file


def list_arrays(folder: Path) -> list[Stored]:
    """It reads only the files' headers."""
    found = []
    for path in weight_files(folder):
        with open_file(path) as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            found += [
                Stored(path, k, tuple(x.get_shape()), x.get_dtype()) for k, x in views.items()
            ]
    return found


def replace_checkpoint(
    folder: Path, arrays: Iterable[tuple[str, np.ndarray]], configs: Mapping[str, Any]
) -> None:
    """Writes everything beside the folder's checkpoint, and only then moves it into place.

    Shards get names that no older one has. So the old weights are whole until the one step that
    puts a single file or an index in charge, and the new ones from then on.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        old = {folder / SINGLE, folder / INDEX, *_shards(folder)}
    except (OSError, ValueError):
        old = {folder / SINGLE, folder / INDEX}
    with tempfile.TemporaryDirectory(prefix=".q7x2-", dir=folder) as temporary:
        draft = Path(temporary)
        shards, index = _write_shards(draft, arrays)
        texts = {**configs, INDEX: index}
        if len(shards) == 1:
            del texts[INDEX]
            (draft / shards.pop()).rename(draft / SINGLE)
        for name, values in texts.items():
            (draft / name).write_text(json.dumps(values, indent=2) + "\n")
        names = [*shards, *texts] if shards else [*texts, SINGLE]
        for name in names:
            shutil.copymode(draft / "config.json", draft / name)  # safetensors ignores the umask.
            with (draft / name).open("rb") as file:
                os.fsync(file.fileno())
        for name in names:
            (draft / name).replace(folder / name)
    for path in sorted(old - {folder / name for name in names}, key=lambda x: x.name != SINGLE):
        path.unlink(missing_ok=True)


def _write_shards(
    folder: Path, arrays: Iterable[tuple[str, np.ndarray]]
) -> tuple[list[str], dict[str, Any]]:
    """The files' names, and their index."""
    mark, shards, total = secrets.token_hex(4), [], 0
    files: dict[str, str] = {}
    for number, group in enumerate(_groups(arrays), 1):
        shards.append(f"model-{mark}-{number:05}.safetensors")
        try:
            save_file(group, folder / shards[-1], metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write a checkpoint to {folder.parent}: {error}") from None
        files |= dict.fromkeys(group, shards[-1])
        total += sum(x.nbytes for x in group.values())
        group.clear()  # Before the next one is gathered.
    return shards, {"metadata": {"total_size": total}, "weight_map": files}


def _groups(arrays: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, x in arrays:
        if group and size + x.nbytes > _LARGEST_SHARD:
            yield group
            group, size = {}, 0
        group[name], size = np.ascontiguousarray(x), size + x.nbytes
    yield group
