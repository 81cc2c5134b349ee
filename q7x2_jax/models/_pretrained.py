"""Loads a model from a checkpoint in transformers' format, and saves one."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub.utils import tqdm

from q7x2_jax._core.reading import read_json
from q7x2_jax.models import _checkpoint as files
from q7x2_jax.models._checkpoint import Stored
from q7x2_jax.models._names import Part, by_expert, parts
from q7x2_jax.models._settings import read_settings

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_OTHER_MODELS = "model.visual.", "visual.", "mtp."  # A vision tower, and draft layers.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

Sources = dict[str, tuple[list[Stored], tuple[int, ...]]]
"""By its name within a part, an array's shape and the stored ones that make it up."""


def load(cls: Any, name_or_folder: Any, revision: str | None, options: dict[str, Any]) -> Any:
    folder = files.find_folder(name_or_folder, revision)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json")
    config = read_json(folder / "config.json")
    read_settings(config)  # Its errors say more than those about arrays would.
    stored = _text_arrays(folder)
    dtype = options.pop("param_dtype", None)
    own_dtype = _DTYPES[stored[_EMBEDDING].dtype] if _EMBEDDING in stored else jnp.float32
    model = nnx.eval_shape(
        lambda: cls(
            config, **options, param_dtype=own_dtype if dtype is None else dtype, rngs=nnx.Rngs(0)
        )
    )
    if (path := folder / "generation_config.json").exists():
        settings = model.options.settings.with_generation_config(read_json(path), str(path))
        model.options = replace(model.options, settings=settings)

    with ExitStack() as stack:
        opened = {
            x: stack.enter_context(files.open_file(x)) for x in {x.path for x in stored.values()}
        }

        def read(pieces: list[Stored], shape: tuple[int, ...]) -> np.ndarray:
            arrays = [opened[x.path].get_tensor(x.name) for x in pieces]
            return arrays[0] if len(arrays) == 1 else np.stack(arrays).reshape(shape)

        head = stored.pop(_HEAD, None) if model.head is None else None
        matched = _match(folder, model, stored)
        if head and not np.array_equal(read([head], ()), read([stored[_EMBEDDING]], ())):
            raise ValueError(
                f"{folder} has an {_HEAD} that differs from the embedding, and its config sets "
                "tie_word_embeddings"
            )
        for part, sources in _with_progress("Loading", matched):
            arrays = part.read({name: read(*source) for name, source in sources.items()})
            for name, value in arrays.items():
                _assign(getattr(part.module, name), value if dtype is None else value.astype(dtype))
    return model


def _text_arrays(folder: Path) -> dict[str, Stored]:
    """The text model's arrays, under the names that it has by itself."""
    found: dict[str, Stored] = {}
    for x in files.list_arrays(folder):
        if x.name.startswith(_OTHER_MODELS):
            continue
        if x.dtype not in _DTYPES:
            raise ValueError(
                f"{x.path} has {x.name} as {x.dtype}. Only F32, BF16 and F16 are read, and no "
                "quantised weights"
            )
        if (other := found.setdefault(x.name.replace("model.language_model.", "model."), x)) != x:
            raise ValueError(f"{x.path} has {x.name}, and so has {other.path} as {other.name}")
    return found


def _match(folder: Path, model: Any, stored: dict[str, Stored]) -> list[tuple[Part, Sources]]:
    """Finds each part's arrays, and checks all names and shapes before any data is read."""
    unused, missing, matched = dict(stored), [], []
    for part in parts(model):
        sources: Sources = {}
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in part.values.items()}
        for name, array in jax.eval_shape(part.write, shapes).items():
            names, shape = [part.prefix + name], array.shape
            if (apart := by_expert(names[0], shape)) and apart[0][0] in stored:
                names, shape = apart
            missing += [x for x in names if x not in unused]
            sources[name] = [unused.pop(x) for x in names if x in unused], array.shape
            for x in sources[name][0]:
                if x.shape != shape:
                    raise ValueError(
                        f"{x.path} has {x.name} in shape {list(x.shape)}, and its config needs "
                        f"{list(shape)}"
                    )
        matched.append((part, sources))
    faults = {"lacks": missing, "has no use for": [x.name for x in unused.values()]}
    if listed := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"the model in {folder} {', and '.join(listed)}")
    return matched


def _assign(parameter: nnx.Param, value: np.ndarray) -> None:
    """Each device gets only its own shard, and the host waits, so that it can free the array."""
    spec = nnx.get_partition_spec(parameter).get_value()
    target = None if jax.sharding.get_abstract_mesh().empty else spec
    parameter.set_value(jax.device_put(value.reshape(parameter.shape), target).block_until_ready())


def save(model: Any, folder: Any) -> None:
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"cannot write a checkpoint to {folder}: it is not a folder")
    for x in jax.tree.leaves(model):
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            raise ValueError(
                "save_pretrained needs all of the model on this host. Save it with Orbax, and "
                "restore it on one host"
            )
    others = []
    with suppress(ValueError):  # There is no checkpoint yet, or none that can be read.
        others = [x.name for x in files.list_arrays(folder) if x.name.startswith(_OTHER_MODELS)]
    if others:
        raise ValueError(
            f"saving to {folder} would lose the arrays there that the text model does not have: "
            f"{_some(others)}. Choose another folder"
        )
    config = {key: x for key, x in model.config.items() if key != "torch_dtype"}
    configs = {
        "generation_config.json": json.loads(model.options.settings.generation_config),
        "config.json": config | {"dtype": model.embedding.dtype.name},
    }
    files.replace_checkpoint(folder, _stored_arrays(model), configs)


def _stored_arrays(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    are_experts_apart = model.config["model_type"] == "qwen3_next"  # As in its own checkpoints.
    for part, values in _with_progress("Saving", [(x, x.values) for x in parts(model)]):
        values = jax.device_get(values)  # A copy between devices would keep explicit mesh axes.
        with jax.set_mesh(None):
            arrays = jax.device_get(part.write(jax.device_put(values)))
        for name, x in arrays.items():
            if are_experts_apart and (apart := by_expert(part.prefix + name, x.shape)):
                yield from zip(apart[0], x.reshape(-1, *apart[1]), strict=True)
            else:
                yield part.prefix + name, x


def _with_progress(title: str, pairs: list[tuple[Part, Any]]) -> Iterator[tuple[Part, Any]]:
    sizes = [sum(math.prod(x.shape) for x in part.values.values()) for part, _ in pairs]
    with tqdm(desc=title, total=sum(sizes), unit=" weights", unit_scale=True) as bar:
        for pair, size in zip(pairs, sizes, strict=True):
            yield pair
            bar.update(size)


def _some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
