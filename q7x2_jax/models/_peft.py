"""Reads and writes adapters in PEFT's format."""

import math
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from q7x2_jax._core.configs.config import Config
from q7x2_jax.models import _checkpoint as files
from q7x2_jax.models._adapters import Projection, check_no_adapters, projections
from q7x2_jax.models._checkpoint import ADAPTER_CONFIG, Source, Stored, some
from q7x2_jax.models._folder import commit, drafting, locate, locked
from q7x2_jax.models._saving import check_on_this_host, to_host, write_arrays, write_json

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."
_UNDERSTOOD = {  # Any other setting that is in use changes what an adapter computes.
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    # These say where adapters are, as the arrays' names do too.
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These are notes, or concern only the training, or only a setting that is refused.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # Others change the base model.
}


def save(model: Any, folder: Any, base_model: str | None) -> None:
    places = [x for x in projections(model) if x.adapter is not None]
    if not places:
        raise ValueError("the model has no adapters to save. Call add_lora first")
    check_on_this_host("save_adapter", [x.adapter for x in places])
    arrays, sizes, paths = {}, {}, {x.path for x in places}
    for place in places:
        adapter, stem = place.adapter, _PREFIX + _stored_stem(place, paths)
        assert adapter is not None
        a, b = (to_host(x.get_value()) for x in (adapter.lora_a, adapter.lora_b))
        # Experts are stacked along the rank: slowest in A, and fastest in B.
        arrays[f"{stem}.lora_A.weight"] = a.mT.reshape(-1, place.shape[-1]).copy()
        arrays[f"{stem}.lora_B.weight"] = b.T.reshape(place.shape[-2], -1).copy()
        sizes[_target(place, place.path)] = adapter.rank, adapter.alpha
    ((rank, alpha), _), *_ = Counter(sizes.values()).most_common()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if base_model is None else str(base_model),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, (x, _) in sizes.items() if x != rank},
        "alpha_pattern": {name: x for name, (_, x) in sizes.items() if x != alpha},
        "target_modules": [x.path for x in places if x.is_linear],
        "target_parameters": [_target(x, x.path) for x in places if not x.is_linear] or None,
    }
    folder = Path(folder).expanduser()
    with drafting(folder) as draft:
        _check_replaced(folder)
        write_arrays(draft / _WEIGHTS, arrays)
        write_json(draft / ADAPTER_CONFIG, config)
        commit(draft, [], [_WEIGHTS, ADAPTER_CONFIG], [])


def _check_replaced(folder: Path) -> None:
    try:
        old = files.list_arrays([folder / _WEIGHTS] if (folder / _WEIGHTS).exists() else [])
    except ValueError as error:
        raise ValueError(
            f"cannot tell what saving to {folder} would write over: {error}. Choose another "
            "folder, or delete the damaged file"
        ) from None
    is_ours = re.compile(r"model\.layers\..*\.lora_[AB]\.weight").fullmatch
    if lost := [x.name for x in old if not is_ours(_own_name(x))]:
        raise ValueError(f"saving to {folder} would lose {some(lost)}. Choose another folder")


def load(model: Any, source: Source) -> None:
    """The model changes only if all of the folder can be honoured."""
    check_no_adapters(model)
    with locked(source.folder):
        config = Config(str(source.folder / ADAPTER_CONFIG), source.json(ADAPTER_CONFIG))
        _check_honoured(config)
        source.download(_WEIGHTS)
        path = locate(source.folder, _WEIGHTS)
        stored = {_own_name(x): x for x in files.list_arrays([path])}
        stored = {k: x for k, x in stored.items() if not k.startswith(files.OTHER_MODELS)}
        matched = _match(list(projections(model)), stored, path)
        with files.open_file(path) as file:
            found = [_read(config, file, *each) for each in matched]
    for (place, _, _), (a, b, alpha) in zip(matched, found, strict=True):
        place.attach(jnp.asarray(a), jnp.asarray(b), alpha)


def _check_honoured(config: Config) -> None:
    for key, value in config.values.items():
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ()):
            raise ValueError(
                f"{config.source} sets {key} to {value!r}, and only plain LoRA is read"
            )


def _match(
    places: list[Projection], stored: dict[str, Stored], path: Path
) -> list[tuple[Projection, Stored, Stored]]:
    matched = []
    for place in places:
        for stem in _possible_stems(place):
            a, b = (stored.get(f"{stem}.lora_{x}.weight") for x in "AB")
            if a and b and (b.shape[:1] + a.shape[1:] == place.shape[-2:]):
                del stored[f"{stem}.lora_A.weight"], stored[f"{stem}.lora_B.weight"]
                matched.append((place, a, b))
                break
    if stored:
        unused = some([f"{x.name} in shape {list(x.shape)}" for x in stored.values()])
        raise ValueError(f"{path} has arrays that fit no projection of this model: {unused}")
    if not matched:
        raise ValueError(f"{path} has no adapter for the text model")
    return matched


def _read(
    config: Config, file: Any, place: Projection, a: Stored, b: Stored
) -> tuple[np.ndarray, np.ndarray, float]:
    """Our two matrices, and the alpha that gives PEFT's scale."""
    *experts, outputs, inputs = place.shape
    before = a.name.removeprefix(_PREFIX).partition("layers.")[0]
    target = _target(place, before + place.path.removeprefix("model."))
    rank = _for_target(config, "r", "rank_pattern", target).size("r", 8)
    alpha = _for_target(config, "lora_alpha", "alpha_pattern", target).positive("lora_alpha", 8)
    if experts and str(config.get("peft_version")).startswith("0.18."):
        raise ValueError(f"{config.source} is of PEFT 0.18, which transposed the experts' adapters")
    ranks = math.prod(experts) * rank
    for x, shape in (a, (ranks, inputs)), (b, (outputs, ranks)):
        if x.shape != shape or x.dtype not in files.DTYPES:
            raise ValueError(
                f"{x.path} has {x.name} as {x.dtype}{list(x.shape)}, and a rank of {rank} needs "
                f"floats in shape {list(shape)}"
            )
    down, up = (file.get_tensor(x.name).astype(np.float32) for x in (a, b))
    alpha *= math.sqrt(rank) if config.flag("use_rslora") else 1
    return down.reshape(*experts, rank, inputs).mT, up.reshape(outputs, rank, *experts).T, alpha


def _for_target(config: Config, key: str, patterns: str, target: str) -> Config:
    """The config with the value of the first pattern that matches the end of the target."""
    for pattern, value in config.section(patterns).values.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", target):
                return Config(f"{config.source}, {patterns}", {key: value})
        except re.error:
            raise config.wrong(f"each key of {patterns}", "a regular expression", pattern) from None
    return config


def _own_name(x: Stored) -> str:
    return files.own_name(x.name.removeprefix(_PREFIX))


def _target(place: Projection, path: str) -> str:
    """What PEFT's config calls it: a module, or else a parameter."""
    return f"{path}.weight" if len(place.shape) == 2 and not place.is_linear else path


def _possible_stems(place: Projection) -> list[str]:
    """PEFT wraps the experts' module once for each parameter, and for `gate_up_proj` first."""
    if len(place.shape) == 2:
        return [place.path]
    module = place.path.rpartition(".")[0]
    return [f"{module}.base_layer", module] if place.name.endswith("up_proj") else [module]


def _stored_stem(place: Projection, adapted: Collection[str]) -> str:
    stems = _possible_stems(place)
    return stems[0] if f"{stems[-1]}.down_proj" in adapted else stems[-1]
