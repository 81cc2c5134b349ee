"""Brings the weights of a layer with a decay for each channel into one form, for Flax and torch."""

from collections.abc import Callable
from typing import Any


def standardize(
    weights: dict[str, Any], prefix: str, heads: int, size: int, join: Callable[[list[Any]], Any]
) -> None:
    """Renames a checkpoint's arrays in place, to the names of transformers' `state_dict`.

    `A_log` comes out as `[heads]`. `join` concatenates arrays along their first axis.
    """
    stems = tuple(prefix + x for x in ("f_", "A_log", "dt_bias"))
    for name in [x for x in weights if x.startswith(stems)]:
        weights[f"{prefix}forget_gate.{name.removeprefix(prefix)}"] = weights.pop(name)
    taps = [f"{prefix}{x}_conv1d.weight" for x in "qkv"]
    if f"{prefix}conv1d.weight" not in weights and all(x in weights for x in taps):
        weights[f"{prefix}conv1d.weight"] = join([weights.pop(x) for x in taps])
    shape = tuple(getattr(weights.get(name := f"{prefix}forget_gate.A_log"), "shape", ()))
    if shape in ((1, 1, heads, 1), (max(heads, size),)):  # Kimi K3 pads it to a head's size.
        weights[name] = weights[name].reshape(-1)[:heads]
