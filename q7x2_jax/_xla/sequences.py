"""Walks packed sequences in windows of a fixed size, without gathering or padding them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


def flat_bounds(offsets: Array, length: int) -> tuple[Array, Array]:
    """Each sequence's start and end, once the rows of `length` tokens are laid end to end."""
    rows = jnp.arange(offsets.shape[0], dtype=jnp.int32)[:, None]
    bounds = jnp.clip(offsets, 0, length) + rows * length
    return bounds[:, :-1].reshape(-1), bounds[:, 1:].reshape(-1)


def sequence_numbers(offsets: Array, length: int) -> Array:
    """Each token's sequence within its row: −1 before the first, and N after the last."""
    rows = jnp.arange(len(offsets))[:, None]
    starts = (
        jnp.zeros((len(offsets), length + 1), jnp.int32).at[rows, offsets.clip(0, length)].add(1)
    )
    return jnp.cumsum(starts[:, :length], axis=1) - 1


class Window(NamedTuple):
    """Consecutive tokens on axis 1 of an array, of which `inside` marks those that count."""

    start: Array
    inside: Array

    @classmethod
    def over(cls, start: Array, end: Array, size: int, length: int) -> "Window":
        """A window with the first `size` tokens of `[start, end)`, moved back to fit `length`."""
        first = jnp.minimum(start, length - size)
        positions = first + jnp.arange(size, dtype=jnp.int32)
        return cls(first, (start <= positions) & (positions < end))

    def read(self, array: Array) -> Array:
        """The window in float32, with 0 for the tokens that do not count."""
        return jnp.where(self._mask(array), self._slice(array).astype(jnp.float32), 0.0)

    def write(self, array: Array, values: Array) -> Array:
        merged = jnp.where(self._mask(array), values.astype(array.dtype), self._slice(array))
        return lax.dynamic_update_slice_in_dim(array, merged, self.start, axis=1)

    def _slice(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.start, self.inside.size, axis=1)

    def _mask(self, array: Array) -> Array:
        return self.inside.reshape(-1, *[1] * (array.ndim - 2))
