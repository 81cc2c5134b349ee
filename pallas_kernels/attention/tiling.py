"""Where a program finds its queries and keys, and which keys it can skip."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tiles import (
    Span,
    all_of,
    block,
    ceil_div,
    div,
    iota,
    load,
    store,
    tile_size,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Ref

LARGEST_HEAD = 256
_Carry = TypeVar("_Carry")


@dataclass(frozen=True)
class Tiling:
    """A program holds `height` rows of the result, and sums over `step` of the others at a time."""

    height: int
    step: int
    warps: int
    stages: int

    @classmethod
    def of(cls, q: Array, card: Card, height: int, step: int, *, held: int) -> "Tiling":
        """At most that large, and within the shared memory.

        A program keeps `held` tiles of its own rows there, and two of the others for each stage.
        """
        row_bytes = tile_size(q.shape[4]) * q.dtype.itemsize
        if q.dtype == jnp.float32:  # Its three matmuls each want their own operands.
            return cls(16, 16, 4, 1)
        rows = card.shared_bytes // row_bytes - 4
        while held * height + 4 * step > rows:
            height, step = (height, step // 2) if 4 * step > height else (height // 2, step)
        stages = 3 if held * height + 6 * step <= rows else 2
        return cls(height, step, 8 if height == 128 else 4, stages)


class Mask(NamedTuple):
    """A launch argument.

    Attributes:
        last: `[B, T]`, or None for each query's own place.
        ends: `[B, S]`, or None if no key is hidden from a later query.
        block_ends: The largest of `ends` in each block of keys.
    """

    last: Ref | None
    ends: Ref | None
    block_ends: Ref | None

    @classmethod
    def of(cls, last: Array | None, ends: Array | None, size: int) -> "Mask":
        if ends is None:
            return cls(last, None, None)
        blocks = jnp.pad(ends, ((0, 0), (0, -ends.shape[1] % size))).reshape(len(ends), -1, size)
        return cls(last, ends, blocks.max(axis=2))


class Queries(NamedTuple):
    """A tile's rows of arrays `[B, T, Hkv, G, ...]`, for one row of the batch and one key head."""

    row: Index
    head: Index
    tokens: Array
    members: Array  # Each one's head within the group.
    exists: Array
    last: Array  # −1 for a row that does not exist.

    @classmethod
    def of(cls, q: Ref, mask: Mask, row: Index, head: Index, first: Index, size: int) -> "Queries":
        numbers, group = first + iota((size,), 0), q.shape[3]
        tokens = div(numbers, group)
        exists = tokens < q.shape[1]
        last = tokens if mask.last is None else load(mask.last, row, tokens, where=exists)
        return cls(row, head, tokens, numbers - tokens * group, exists, jnp.where(exists, last, -1))

    def load(self, ref: Ref, row: Index | None = None) -> Array:
        index, where = self._index(ref, row)
        return load(ref, *index, where=where)

    def store(self, ref: Ref, value: Array, row: Index | None = None) -> None:
        index, where = self._index(ref, row)
        store(ref, *index, value=value, where=where)

    def _index(self, ref: Ref, row: Index | None) -> tuple[list[Index], Array | None]:
        row = self.row if row is None else row
        if len(ref.shape) == 4:
            return [row, self.tokens, self.head, self.members], self.exists
        size = tile_size(ref.shape[4])
        channels = iota((1, size), 1)
        where = all_of(
            self.exists[:, None], channels < ref.shape[4] if size > ref.shape[4] else None
        )
        return [row, self.tokens[:, None], self.head, self.members[:, None], channels], where


class Keys(NamedTuple):
    """A tile's rows of arrays `[B, S, Hkv, size]`."""

    row: Index
    head: Index
    span: Span

    def load(self, ref: Ref) -> Array:
        return load(ref, self.row, self.span, self.head, channels_of(ref))

    def seen_by(self, queries: Queries, mask: Mask, axis: int) -> Array:
        """The tile of the mask, with the keys along `axis`."""
        last = jnp.expand_dims(queries.last, axis)
        seen = jnp.expand_dims(self.span.start + iota((self.span.size,), 0), 1 - axis) <= last
        if mask.ends is None:
            return seen
        return seen & (last < jnp.expand_dims(load(mask.ends, self.row, self.span), 1 - axis))


def channels_of(ref: Ref) -> Span:
    return block(0, tile_size(ref.shape[-1]), ref.shape[-1])


def log2_scale(q: Ref) -> float:
    """The scores' factor, for an exponential in base 2."""
    return math.log2(math.e) / math.sqrt(q.shape[4])


def fold_keys(
    queries: Queries,
    mask: Mask,
    size: int,
    visit: Callable[[Keys, _Carry], _Carry],
    carry: _Carry,
    split: Index = 0,
    splits: Index = 1,
) -> _Carry:
    """Visits each block of `size` keys of which the queries see one, or a split's share of those.

    The blocks lie in runs: one for a document, and one for each ancestor in a tree. A run is a
    counted loop, which Triton pipelines.
    """
    length = jnp.max(queries.last) + 1
    share = ceil_div(ceil_div(length, size), splits)
    start, stop = split * share, jnp.minimum((split + 1) * share, ceil_div(length, size))

    def step(number: Array, carry: _Carry) -> _Carry:
        span = Span(number * size, size, length - number * size)
        return visit(Keys(queries.row, queries.head, span), carry)

    if mask.block_ends is None:
        return lax.fori_loop(start, stop, step, carry)
    count, earliest = (
        mask.block_ends.shape[1],
        jnp.min(jnp.where(queries.exists, queries.last, length)),
    )

    def first_block(start: Array, is_needed: bool) -> Array:
        numbers = block(0, pl.next_power_of_2(count), count)
        fits = (load(mask.block_ends, queries.row, numbers) > earliest) == is_needed
        places = iota((numbers.size,), 0)
        return jnp.min(jnp.where(fits & (places >= start), jnp.minimum(places, stop), stop))

    def take_run(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
        end = first_block(state[0], False)
        return first_block(end, True), lax.fori_loop(state[0], end, step, state[1])

    return lax.while_loop(lambda x: x[0] < stop, take_run, (first_block(start, True), carry))[1]
