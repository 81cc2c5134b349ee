"""The files of a checkpoint in transformers' format: finding them, and reading their headers."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError, safe_open

from q7x2_jax._core.reading import read_json
from q7x2_jax.models._folder import is_file_name, locate

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
OTHER_MODELS = "visual.", "mtp."  # A vision tower, and draft layers.
WEIGHTS_KEY = "transformers_weights"
"""In a config, it names the single file or the index, in place of the usual names."""

# Kimi Linear's and OLMo-Hybrid's files name some arrays otherwise than transformers' modules do.
_RENAMED = {
    r"(?<=\d\.)block_sparse_moe\.": "mlp.",
    r"(mlp\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(mlp\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(mlp\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    r"self_attn\.(?=f_[ab]_proj|dt_bias|A_log)": "self_attn.forget_gate.",
    r"(?<=\d\.)attention_layer_norm\.": "input_layernorm.",
    r"(?<=\d\.)feedforward_layer_norm\.": "post_attention_layernorm.",
}
_LARGEST_JSON = 256 * 2**20  # An index names every matrix of every expert.


class Stored(NamedTuple):
    """An array in a file. `dtype` is safetensors' name, such as `"BF16"`."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Source(NamedTuple):
    """A folder, which is the hub's cache of `repository` if there is one."""

    folder: Path
    repository: str | None = None

    @classmethod
    def find(cls, name_or_folder: Any, revision: str | None, *names: str) -> "Source":
        """From the hub, it downloads only the files `names`."""
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"name_or_folder must be a name or a path, got {name_or_folder!r}")
        folder = Path(name_or_folder).expanduser()
        if folder.is_dir():
            return cls(folder)
        if folder.exists() or not isinstance(name_or_folder, str):
            raise ValueError(f"{folder} is not a folder. Give the one that holds {names[0]}")
        try:
            cache = snapshot_download(name_or_folder, revision=revision, allow_patterns=[*names])
        except (HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError) as error:
            raise ValueError(
                f"{name_or_folder!r} is no folder, and the hub gave no model of that name: {error}"
            ) from error
        return cls(Path(cache), name_or_folder)

    def download(self, *patterns: str) -> None:
        """A snapshot is named after its commit, so all files come from the same one."""
        if self.repository:
            snapshot_download(
                self.repository, revision=self.folder.name, allow_patterns=[*patterns]
            )

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        if (path := locate(self.folder, name)).is_file():
            return read_json(path, min(path.stat().st_size, _LARGEST_JSON))
        if required:
            raise ValueError(f"{self.folder} has no {name}")
        return {}

    def weight_files(self, config: Mapping[str, Any]) -> list[Path]:
        """As in transformers, the config's own name goes first, and then a single file."""
        if (entry := config.get(WEIGHTS_KEY)) is None:
            entry = next((x for x in (SINGLE, INDEX) if locate(self.folder, x).exists()), None)
        if entry is None:
            raise ValueError(
                f"{self.folder} has neither {SINGLE} nor {INDEX}. Only safetensors are read"
            )
        return [locate(self.folder, name) for name in self.shards(entry)]

    def shards(self, entry: Any) -> list[str]:
        """The names of the files that an index lists, or that of a single file."""
        names, owner = [entry], self.folder / CONFIG
        if is_file_name(entry) and entry.endswith(".json"):
            files, owner = self.json(entry).get("weight_map"), self.folder / entry
            if not isinstance(files, dict):
                raise ValueError(f"{owner} must have a weight_map, from arrays to their files")
            names = list(files.values())
        for name in names:
            if not is_file_name(name) or not name.endswith(".safetensors"):
                raise ValueError(f"{owner} must name safetensors in its own folder, got {name!r}")
        return sorted(set(names))


def open_file(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing, and the checkpoint needs it")
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None


def list_arrays(paths: Iterable[Path]) -> list[Stored]:
    """It reads only the files' headers."""
    found = []
    for path in paths:
        with open_file(path) as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                found.append(Stored(path, name, tuple(view.get_shape()), view.get_dtype()))
    return found


def own_name(name: str) -> str:
    """An array's name in a text model by itself. Each class that wraps one adds a prefix."""
    name = re.sub(r"^((model|language_model)\.)*", "", name)
    for pattern, renamed in _RENAMED.items():
        name = re.sub(pattern, renamed, name)
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
