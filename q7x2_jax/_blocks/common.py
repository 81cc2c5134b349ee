"""What the blocks share."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Arrays = Mapping[str, Array]


class Axis(NamedTuple):
    """An axis of a weight that a mesh may cut. `role` is a key of a model's `sharding`."""

    size: int
    role: str


Shape = tuple[int | Axis, ...]


def sizes(shape: Shape) -> tuple[int, ...]:
    return tuple(x.size if isinstance(x, Axis) else x for x in shape)


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """Scales by `1 + weight`, in float32."""
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * (1 + weight.astype(jnp.float32))).astype(x.dtype)


def project(formula: str, x: Array, kernel: Array) -> Array:
    return jnp.einsum(formula, x, kernel.astype(x.dtype))


def rows_at(table: Array, indices: Array) -> Array:
    """`table[indices]`, for indices that are known to be in range."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def padded(x: Array, multiple: int, fill: int = 0) -> Array:
    """`[B, T, ...]` with T rounded up to a multiple."""
    widths = [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x, widths, constant_values=fill)


def in_blocks(x: Array, size: int, fill: int = 0) -> Array:
    """`[B, T, ...]` as `[blocks, B, size, ...]`, for a scan."""
    return padded(x, size, fill).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)
