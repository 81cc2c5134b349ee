"""Turns a name or a path into a model."""

import difflib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES, family_name
from q7x2_jax._core.configs.stack import Attention, LatentAttention, LinearAttention, Stack
from q7x2_jax._core.reading import read_json
from q7x2_jax.shapes._guess import guess_attention, guess_linear_attention, guess_stack
from q7x2_jax.shapes._loose_config import language_config, loosened

ModelName = str | os.PathLike[str]

_TP_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Model:
    config: Config
    attention: Attention | LatentAttention
    linear: LinearAttention | None
    tp_sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.config.source


def built_in_models() -> list[str]:
    """The names of the models that need no `config.json`.

    Example:
        >>> "Qwen3.5-27B" in built_in_models()
        True
    """
    return list(_built_in())


def find_model(name: ModelName) -> Model:
    """The model of a `config.json` or its folder, or else the built-in one of that name."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a model must be given as a name or a path, got {name!r}")
    name = os.fspath(name)
    path = Path(os.path.expanduser(name))
    is_folder = os.path.isdir(path)
    if name and os.path.exists(file := path / "config.json" if is_folder else path):
        return model_of(language_config(str(file), read_json(file)))
    for known, entry in _built_in().items():
        if plain(name) in (plain(known), plain(entry["repository"])):
            return model_of(language_config(known, entry["config"]), entry.get("tp", _TP_SIZES))
    if name and is_folder:
        raise ValueError(f"the folder {name} has no config.json")
    spellings = {plain(known): known for known in _built_in()}
    close = difflib.get_close_matches(plain(name), spellings, n=1, cutoff=0.8)
    raise ValueError(
        f"{name!r} is neither a file nor a built-in model. "
        + (f"Did you mean {spellings[close[0]]}? " if close else "")
        + f"Give the path of a config.json, or one of {', '.join(_built_in())}"
    )


def plain(name: str) -> str:
    """A name without the case and punctuation that people vary."""
    return re.sub(r"[-_./\s]", "", name).casefold()


def model_of(config: Config, tp_sizes: Iterable[int] = _TP_SIZES) -> Model:
    """Guesses only what the family has no reader for."""
    family, loose = FAMILIES.get(family_name(config)), loosened(config)
    read = family and family.decoder and family.decoder.attention
    attention = read(config) if read else guess_attention(loose)
    linear = family.read_layer(config) if family else guess_linear_attention(loose)
    return Model(config, attention, linear, tuple(tp_sizes))


def read_stack(model: Model, tp: int) -> Stack:
    """The model's decoder on one of `tp` GPUs."""
    family = FAMILIES.get(family_name(model.config))
    if family and family.decoder and family.decoder.attention:
        whole = family.decoder.stack(model.config)
    else:
        whole = guess_stack(loosened(model.config), model.linear)
    if (stack := whole.split(tp)) is None:
        sizes = ", ".join(str(size) for size in range(1, 257) if whole.split(size))
        raise ValueError(
            f"{model.name}'s heads cannot be split over {tp} GPUs. --tp may be {sizes}"
        )
    return stack


@cache
def _built_in() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("models.json").read_bytes())
