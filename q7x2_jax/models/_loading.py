"""Loads a model from a checkpoint in transformers' format."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from q7x2_jax.models import _checkpoint as files
from q7x2_jax.models import _peft
from q7x2_jax.models._checkpoint import Source, Stored, some
from q7x2_jax.models._end_tokens import with_end_tokens
from q7x2_jax.models._folder import locate, locked
from q7x2_jax.models._migration import migrate
from q7x2_jax.models._names import by_expert, parts, with_progress

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

Pieces = dict[str, tuple[list[Stored], tuple[int, ...]]]
"""By its name within a part, the stored arrays that make an array up, and its shape."""


def load(
    cls: Any,
    name_or_folder: Any,
    revision: str | None,
    overrides: Mapping[str, Any] | None,
    options: dict[str, Any],
) -> Any:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict of the config's settings, got {overrides!r}")
    configs = files.CONFIG, files.GENERATION_CONFIG, files.ADAPTER_CONFIG
    source = Source.find(name_or_folder, revision, *configs)
    dtype = options.pop("param_dtype", None)

    def build(config: dict[str, Any], own_dtype: Any = jnp.float32) -> Any:
        chosen = own_dtype if dtype is None else dtype
        return nnx.eval_shape(lambda: cls(config, **options, param_dtype=chosen, rngs=nnx.Rngs(0)))

    with locked(source.folder), ExitStack() as stack:
        config = migrate(source.json(files.CONFIG), overrides or {})
        if isinstance(text := config.get("text_config"), dict):
            config["text_config"] = text | dict(overrides or {})
        is_tied = build(config).head is None  # It checks the config before the weights are fetched.
        source.download("*.safetensors", "*.safetensors.index.json")
        paths = source.weight_files(config)
        stored = _text_arrays(paths)
        opened = {path: stack.enter_context(files.open_file(path)) for path in paths}

        def read(pieces: list[Stored], shape: tuple[int, ...] = ()) -> np.ndarray:
            arrays = [opened[x.path].get_tensor(x.name) for x in pieces]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays).reshape(shape)

        if is_tied and _HEAD in stored:  # transformers ties the two only if they are equal.
            head = stored[_HEAD]
            embedding = stored.setdefault(_EMBEDDING, head)
            if head is embedding or np.array_equal(read([head]), read([embedding])):
                del stored[_HEAD]
            else:
                config = config | {"tie_word_embeddings": False}
        stored_dtype = stored[_EMBEDDING].dtype if _EMBEDDING in stored else "F32"
        model = build(config, files.DTYPES[stored_dtype])
        settings = with_end_tokens(model.options.settings, source)
        model.options = replace(model.options, settings=settings)
        matched = _match(source.folder, model, stored)
        for part, pieces in zip(with_progress("Loading", parts(model)), matched, strict=True):
            arrays = part.read({name: read(*own) for name, own in pieces.items()})
            for name, parameter in part.parameters.items():
                is_cast = dtype is not None and isinstance(parameter, nnx.Param)
                _assign(parameter, arrays[name].astype(dtype) if is_cast else arrays[name])
        if locate(source.folder, files.ADAPTER_CONFIG).exists():  # transformers applies it too.
            _peft.load(model, source)
    return model


def _text_arrays(paths: Iterable[Path]) -> dict[str, Stored]:
    """The text model's arrays, under the names that it has by itself."""
    found: dict[str, Stored] = {}
    for x in files.list_arrays(paths):
        if (name := files.own_name(x.name)).startswith(files.OTHER_MODELS):
            continue
        if x.dtype not in files.DTYPES:
            raise ValueError(
                f"{x.path} has {x.name} as {x.dtype}. Only F32, BF16 and F16 are read, and no "
                "quantised weights"
            )
        if (other := found.setdefault(name, x)) != x:
            raise ValueError(f"{x.path} has {x.name}, and so has {other.path} as {other.name}")
    return found


def _match(folder: Path, model: Any, stored: dict[str, Stored]) -> list[Pieces]:
    """Finds each part's arrays, and checks all names and shapes before any data is read."""
    unused, missing, matched = dict(stored), [], []
    for part in parts(model):
        pieces: Pieces = {}
        for name, array in part.stored_shapes().items():
            shapes = _pieces(part.prefix + name, array.shape, stored)
            missing += [x for x in shapes if x not in unused]
            pieces[name] = [unused.pop(x) for x in shapes if x in unused], array.shape
            for x, shape in ((stored[x], shape) for x, shape in shapes.items() if x in stored):
                if x.shape != shape:
                    raise ValueError(
                        f"{x.path} has {x.name} in shape {list(x.shape)}, and its config needs "
                        f"{list(shape)}"
                    )
        matched.append(pieces)
    faults = {"lacks": missing, "has no use for": [x.name for x in unused.values()]}
    if listed := [f"{fault} {some(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"the model in {folder} {', and '.join(listed)}")
    return matched


def _pieces(
    name: str, shape: tuple[int, ...], stored: dict[str, Stored]
) -> dict[str, tuple[int, ...]]:
    """The arrays that make one up. Experts may be stored apart, and a convolution in three runs."""
    if (apart := by_expert(name, shape)) and apart[0][0] in stored:
        return dict.fromkeys(*apart)
    q, k, v = (name.replace(".conv1d.", f".{x}_conv1d.") for x in "qkv")
    if name not in stored and q in stored and k in stored:
        first, second = (sum(stored[x].shape[:1]) for x in (q, k))
        rows = {q: first, k: second, v: shape[0] - first - second}
        return {x: (count, *shape[1:]) for x, count in rows.items()}
    return {name: shape}


def _assign(parameter: nnx.Variable, value: np.ndarray) -> None:
    """Each device gets only its own shard, and the host waits, so that it can free the array."""
    spec = nnx.get_partition_spec(parameter).get_value()
    target = None if jax.sharding.get_abstract_mesh().empty else spec
    parameter.set_value(jax.device_put(value.reshape(parameter.shape), target).block_until_ready())
