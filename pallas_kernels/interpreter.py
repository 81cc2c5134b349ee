"""A masked store for the Pallas interpreter.

The interpreter's own pads and copies the whole array for each tile, which makes a kernel's time
quadratic in its size. This one moves the tile inside the array, and updates it in place.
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
def target(is_interpreter: bool) -> Iterator[None]:
    """Says what the kernels that are traced meanwhile will run on."""
    token = _is_target.set(is_interpreter)
    try:
        yield
    finally:
        _is_target.reset(token)


def is_target() -> bool:
    return _is_target.get()


def store(ref: Any, index: Sequence[Any], value: Array, mask: Array | None) -> None:
    """`index` holds scalars and slices. Those of a masked tile may run past the array's end."""
    if mask is None:
        ref[tuple(index)] = value
        return
    window, axis = [], 0
    for item, extent in zip(index, ref.shape, strict=True):
        if isinstance(item, pl.Slice):
            size = min(int(item.size), extent)
            start = lax.min(item.start, jnp.int32(extent - size))
            value, mask = (_delay(x, item.start - start, size, axis) for x in (value, mask))
            item, axis = pl.ds(start, size), axis + 1
        window.append(item)
    ref[tuple(window)] = lax.select(mask, value, ref[tuple(window)])


def _delay(tile: Array, shift: Array, size: int, axis: int) -> Array:
    """`size` elements along `axis`: `shift` zeros, and then the start of the tile."""
    padding = [(size * (own == axis), 0, 0) for own in range(tile.ndim)]
    padded = lax.pad(tile, jnp.zeros((), tile.dtype), padding)
    return lax.dynamic_slice_in_dim(padded, size - shift, size, axis, allow_negative_indices=False)
