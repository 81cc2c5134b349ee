"""Masked loads and stores for the Pallas interpreter.

Pallas's own pad and copy the whole array for each tile, which makes a kernel's time quadratic in
its size. These take the nearest window that lies inside the array, and shift the tile instead.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

_is_target = ContextVar("is_target", default=False)


@contextlib.contextmanager
def as_target() -> Iterator[None]:
    """Says that the kernels that are traced meanwhile will be interpreted."""
    token = _is_target.set(True)
    try:
        yield
    finally:
        _is_target.reset(token)


def is_target() -> bool:
    return _is_target.get()


def unfused(product: Array) -> Array:
    """Keeps XLA from fusing a product with a sum, which it does for some shapes and not others."""
    return jnp.where(jnp.isnan(product), jnp.nan, product) if is_target() else product


def load(ref: Any, index: Sequence[Any], mask: Array | None) -> Array:
    """`index` is as for `tiles.load`."""
    window, shifts = _window(ref, index)
    tile = ref[window]
    if mask is None:
        return tile
    for axis, shift in shifts.items():
        size = mask.shape[axis]
        tile = _slice(_pad(tile, axis, 0, size), axis, shift, size)
    return lax.select(mask, tile, lax.full_like(tile, 0))


def store(ref: Any, index: Sequence[Any], value: Array, mask: Array | None) -> None:
    window, shifts = _window(ref, index)
    if mask is not None and any(getattr(item, "shape", ()) for item in index):
        # Writing an old value back could undo another element's store. Past the end, it is dropped.
        window = (jnp.where(mask, window[0], ref.shape[0]), *window[1:])
    elif mask is not None:
        old = ref[window]
        for axis, shift in shifts.items():
            size = old.shape[axis]
            value, mask = (
                _slice(_pad(x, axis, size, 0), axis, size - shift, size) for x in (value, mask)
            )
        value = lax.select(mask, value, old)
    ref[window] = value


def _window(ref: Any, index: Sequence[Any]) -> tuple[tuple[Any, ...], dict[int, Any]]:
    """Returns a window that lies inside the array, and the tile's offset in it on each axis."""
    window, shifts, axis = [], {}, 0
    for item, extent in zip(index, ref.shape, strict=True):
        if isinstance(item, tuple):
            start, size, count = item
            if count is not None:
                size = min(size, extent)
                least = min if isinstance(start, int) else jnp.minimum
                start = least(start, extent - size)
                shifts[axis] = item[0] - start
            item, axis = pl.ds(start, size), axis + 1
        window.append(item)
    return tuple(window), shifts


def _pad(tile: Array, axis: int, before: int, after: int) -> Array:
    padding = [(before, after, 0) if own == axis else (0, 0, 0) for own in range(tile.ndim)]
    return lax.pad(tile, lax.full((), 0, tile.dtype), padding)


def _slice(tile: Array, axis: int, start: Any, size: int) -> Array:
    return lax.dynamic_slice_in_dim(tile, start, size, axis, allow_negative_indices=False)
