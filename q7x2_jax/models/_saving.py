"""Saves a model as a checkpoint in transformers' format."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from safetensors import SafetensorError
from safetensors.numpy import save_file

from q7x2_jax.models import _checkpoint as files
from q7x2_jax.models._adapters import has_adapters
from q7x2_jax.models._checkpoint import CONFIG, GENERATION_CONFIG, INDEX, SINGLE, Source, some
from q7x2_jax.models._folder import commit, drafting
from q7x2_jax.models._names import by_expert, named_arrays, parts, with_progress

_LARGEST_SHARD = 4 * 2**30  # A shard's arrays are in the host's memory together.
_DRAFT_LAYERS = "mtp_num_hidden_layers", "num_nextn_predict_layers"


def save(model: Any, folder: Any, fresh: Any) -> None:
    """`fresh` is the abstract model that loading `model.config` would build."""
    if has_adapters(model):
        raise ValueError(
            "a checkpoint has no place for the model's adapters. Call save_adapter, or call "
            "merge_lora first"
        )
    _check_parameters(model, fresh)
    check_on_this_host("save_pretrained", model)
    config = {k: x for k, x in model.config.items() if k not in ("torch_dtype", files.WEIGHTS_KEY)}
    config |= {key: 0 for key in _DRAFT_LAYERS if key in config}
    folder = Path(folder).expanduser()
    with drafting(folder) as draft:
        old = _replaced_files(folder)
        shards = _write_weights(draft, model)
        write_json(draft / GENERATION_CONFIG, json.loads(model.options.settings.generation_config))
        write_json(draft / CONFIG, config | {"dtype": model.embedding.dtype.name})
        commit(draft, shards, [INDEX, SINGLE, GENERATION_CONFIG, CONFIG], old)


def _check_parameters(model: Any, fresh: Any) -> None:
    """What is written must load, and be all of the model."""
    found, wanted = named_arrays(model), named_arrays(fresh)
    faults = {"lacks": wanted.keys() - found.keys(), "has more": found.keys() - wanted.keys()}
    if listed := [f"{fault}: {some(sorted(names))}" for fault, names in faults.items() if names]:
        raise ValueError(
            "a checkpoint holds just the parameters that the config describes. The model "
            + ", and ".join(listed)
        )
    for name, x in found.items():
        if x.shape != wanted[name].shape or x.dtype.name not in ("float32", "bfloat16", "float16"):
            raise ValueError(
                f"the checkpoint would not load: {name} is {x.dtype}{list(x.shape)}, and the "
                f"config needs floats of 16 or 32 bits in shape {list(wanted[name].shape)}"
            )


def check_on_this_host(call: str, arrays: Any) -> None:
    if any(
        isinstance(x, jax.Array) and not x.is_fully_addressable for x in jax.tree.leaves(arrays)
    ):
        raise ValueError(
            f"{call} needs all of the model on this host. Save it with Orbax, and restore it on "
            "one host"
        )


def _replaced_files(folder: Path) -> list[str]:
    """The files of the folder's checkpoint, which must be known to hold only a text model."""
    if (folder / files.ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} has an adapter, which loading would add to the saved weights. Choose "
            "another folder"
        )
    source, config = Source(folder), {}
    with suppress(ValueError):  # Such a config describes nothing, and is only written over.
        config = source.json(CONFIG)
    try:
        entries = [x for x in (SINGLE, INDEX) if (folder / x).exists()]
        entries += [config[files.WEIGHTS_KEY]] if config.get(files.WEIGHTS_KEY) else []
        shards = [name for entry in entries for name in source.shards(entry)]
        # Shards that have lost their index are not deleted, but they would lose their config.
        arrays = files.list_arrays(
            {*(folder / x for x in shards), *folder.glob("model*.safetensors")}
        )
    except ValueError as error:
        raise ValueError(
            f"cannot tell what saving to {folder} would write over: {error}. Choose another "
            "folder, or delete the damaged checkpoint"
        ) from None
    lost = [x.name for x in arrays if not files.own_name(x.name).startswith(("model.", "lm_head."))]
    if "vision_config" in config:
        lost += [f"those in {x.name}" for x in folder.glob("pytorch_model*.bin")]
    if lost:
        raise ValueError(
            f"saving to {folder} would lose the arrays there that the text model does not have: "
            f"{some(sorted(lost))}. Choose another folder"
        )
    return [*entries, *shards]


def _write_weights(draft: Path, model: Any) -> list[str]:
    """Writes a single file, or an index and shards under new names, which it returns."""
    mark, shards, total = secrets.token_hex(4), [], 0
    weight_map: dict[str, str] = {}
    for number, group in enumerate(_groups(model), 1):
        shards.append(f"model-{mark}-{number:05}.safetensors")
        write_arrays(draft / shards[-1], group)
        weight_map |= dict.fromkeys(group, shards[-1])
        total += sum(x.nbytes for x in group.values())
        group.clear()  # Before the next one is gathered.
    if len(shards) == 1:
        (draft / shards.pop()).rename(draft / SINGLE)
    else:
        write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return shards


def _groups(model: Any) -> Iterator[dict[str, np.ndarray]]:
    """Each shard's arrays. An array comes to the host only when its shard is being filled."""
    are_experts_apart = model.config["model_type"] == "qwen3_next"  # As in its own checkpoints.
    group: dict[str, np.ndarray] = {}
    size = 0
    for part in with_progress("Saving", parts(model)):
        with jax.set_mesh(None):
            arrays = part.write({name: _on_one_device(x) for name, x in part.values.items()})
        for name, x in arrays.items():
            if group and size + x.nbytes > _LARGEST_SHARD:
                yield group
                group, size = {}, 0
            size += x.nbytes
            if are_experts_apart and (apart := by_expert(part.prefix + name, x.shape)):
                group |= zip(apart[0], to_host(x).reshape(-1, *apart[1]), strict=True)
            else:
                group[part.prefix + name] = to_host(x)
    yield group


def _on_one_device(x: Array) -> Array:
    """By way of the host, since a copy between devices would keep explicit mesh axes."""
    is_on_one = isinstance(x, jax.Array) and len(x.devices()) == 1
    is_there = is_on_one and not isinstance(x.sharding, jax.NamedSharding)
    return x if is_there else jax.device_put(to_host(x))


def to_host(x: Array) -> np.ndarray:
    """An array keeps its host copy for as long as it lives, so this fetches a short-lived twin."""
    if isinstance(x, jax.Array):
        x = jax.device_put(x, x.sharding, may_alias=False)
    return np.ascontiguousarray(x)


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        save_file(arrays, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot save to {path.parent.parent}: {error}") from None


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
