"""Plausible values for a case's arguments, made without compiling anything."""

import math
from typing import Any

import jax
import numpy as np

from q7x2_jax._core.cost.work import size
from q7x2_jax.cost._calibration.gates import trained_rates

_PERIOD = 1_000_003  # A prime, so that no two rows of an array are the same.


class RandomInputs:
    """Cuts arrays from long runs of random numbers on the host."""

    def __init__(self) -> None:
        self._normal = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
        self._runs: dict[Any, np.ndarray] = {}

    def make(self, shapes: dict[str, Any]) -> dict[str, Any]:
        leaves, tree = jax.tree.flatten_with_path(shapes)
        values = (self._values(path[0].key, x, i, shapes) for i, (path, x) in enumerate(leaves))
        return jax.block_until_ready(jax.tree.unflatten(tree, map(jax.device_put, values)))

    def _values(self, name: str, like: Any, index: int, shapes: dict[str, Any]) -> np.ndarray:
        if name == "attention_mask":
            return np.ones(like.shape, like.dtype)
        if name == "positions":
            return np.arange(size(like), dtype=like.dtype)
        if name == "lengths":
            return np.full(like.shape, len(shapes["x"]) // size(like), like.dtype)
        start = 64 * index  # Else q would equal k.
        stop = start + size(like)
        key = name if name in ("g", "beta", "parameters") else "", like.dtype
        if len(self._runs.get(key, ())) < stop:
            period = self._spread(name).astype(like.dtype)
            self._runs[key] = np.tile(period, 2 ** (stop // _PERIOD).bit_length())
        values = self._runs[key][start:stop].reshape(like.shape)
        if name == "g":  # A rate for each head, or for each of its channels.
            values = values * trained_rates(math.prod(like.shape[2:])).reshape(like.shape[2:])
        return values

    def _spread(self, name: str) -> np.ndarray:
        x = self._normal
        if name == "g":
            return -np.exp(x - 0.5)
        if name == "beta":
            return 1 / (1 + np.exp(x))
        return x / 50 if name == "parameters" else x
