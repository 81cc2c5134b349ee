"""Walks packed sequences in windows of a fixed size, without gathering or padding them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_QUEUED_LAUNCHES = 1024  # About as many as CUDA takes before it blocks the host.


def sequence_numbers(offsets: Array, length: int) -> Array:
    """Each token's sequence within its row: −1 before the first, and N after the last."""
    rows = jnp.arange(len(offsets))[:, None]
    starts = jnp.zeros((len(offsets), length + 1), jnp.int32).at[rows, offsets].add(1)
    return jnp.cumsum(starts[:, :length], axis=1) - 1


class TokenWindow(NamedTuple):
    """Consecutive tokens on axis 1 of an array, of which `inside` marks those that count."""

    start: Array
    inside: Array

    @classmethod
    def over(cls, start: Array, end: Array, size: int, length: int) -> "TokenWindow":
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


class Chunks(NamedTuple):
    """The chunks of all sequences in order, on rows that lie end to end if they are packed.

    There are as many as the offsets could make at most. Those left over are empty, and belong to
    the last sequence that has any.
    """

    numbers: Array  # Each chunk's sequence.
    starts: Array
    ends: Array  # Of its sequence.
    steps: Any  # How many a loop takes.
    size: int
    tokens: int
    is_packed: bool

    @classmethod
    def of(cls, offsets: Array | None, length: int, size: int) -> "Chunks":
        if offsets is None:
            starts = jnp.arange(0, length, size, dtype=jnp.int32)
            ends = jnp.full_like(starts, length)
            return cls(jnp.zeros_like(starts), starts, ends, len(starts), size, length, False)
        rows = jnp.arange(len(offsets), dtype=jnp.int32)[:, None]
        bounds, tokens = offsets + rows * length, len(offsets) * length
        starts, ends = bounds[:, :-1].reshape(-1), bounds[:, 1:].reshape(-1)
        most = min(tokens // size + len(starts), tokens)
        counts = (ends - starts + size - 1) // size
        passed = jnp.cumsum(counts, dtype=jnp.int32)
        index = jnp.arange(most, dtype=jnp.int32)
        numbers = jnp.searchsorted(passed, jnp.minimum(index, passed[-1] - 1), side="right")
        starts = starts[numbers] + (index - (passed - counts)[numbers]) * size
        steps = jnp.minimum(passed[-1], most)
        # On a GPU the host has to wait for a loop whose length is data. It waits for a loop that
        # overfills the launch queue too, and that one may as well skip its empty chunks.
        if size == 1 or most <= _QUEUED_LAUNCHES:
            steps = lax.platform_dependent(
                steps, cpu=lambda x: x, default=lambda _: jnp.int32(most)
            )
        return cls(
            numbers, jnp.minimum(starts, ends[numbers]), ends[numbers], steps, size, tokens, True
        )

    def window(self, index: Array) -> TokenWindow:
        return TokenWindow.over(self.starts[index], self.ends[index], self.size, self.tokens)

    def is_edge(self, index: Array, *, last: bool) -> Array:
        """Whether a chunk is the first of its sequence, or the last that a loop takes."""
        at_end = index == (self.steps - 1 if last else 0)
        return at_end | (self.numbers[index + (1 if last else -1)] != self.numbers[index])

    @property
    def slots(self) -> int:
        return self.tokens // self.size + 1

    def slot(self, index: Array) -> Array:
        """An index for the chunk's state. Empty chunks and a sequence's first share index 0."""
        is_inner = ~self.is_edge(index, last=False) & (self.starts[index] < self.ends[index])
        return jnp.where(is_inner, self.starts[index] // self.size, 0)
