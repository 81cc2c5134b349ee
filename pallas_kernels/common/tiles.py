"""Masked loads and stores, and index arithmetic for Triton kernels."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.runtime import interpreter
from pallas_kernels.runtime.launch import Index, Ref
from pallas_kernels.runtime.lowering import memory


class Span(NamedTuple):
    """`size` indices from `start`, of which the first `count` exist (all, if that is None)."""

    start: Index
    size: int
    count: Index | None = None  # type: ignore[assignment]

    def exists(self) -> Array:
        return iota((self.size,), 0) < (self.size if self.count is None else self.count)


def block(index: Index, size: int, extent: int) -> Span:
    """Block number `index` of an axis of `extent` elements."""
    start = index * size
    return Span(start, size, extent - start if extent % size else None)


def load(ref: Ref, *index: Span | Index, where: Array | None = None) -> Array:
    """Reads a tile. What does not exist is 0, as is everything where `where` broadcasts to false.

    The index has spans and scalars, or else scalars and tiles of positions.
    """
    mask = _mask(index, where)
    if interpreter.is_target():
        return interpreter.load(ref, index, mask)
    starts, sizes = _starts_and_sizes(index)
    return memory.load_p.bind(ref, *starts, *([] if mask is None else [mask]), sizes=sizes)


def load_float(ref: Ref, *index: Span | Index, where: Array | None = None) -> Array:
    return load(ref, *index, where=where).astype(jnp.float32)


def store(ref: Ref, *index: Span | Index, value: Array, where: Array | None = None) -> None:
    """Writes the part of a tile that exists, in the ref's dtype, if `where` broadcasts to true."""
    mask, value = _mask(index, where), value.astype(ref.dtype)
    if interpreter.is_target():
        interpreter.store(ref, index, value, mask)
    else:
        starts, sizes = _starts_and_sizes(index)
        memory.store_p.bind(ref, *starts, value, *([] if mask is None else [mask]), sizes=sizes)


def sync_threads() -> None:
    """Lets each of a program's threads read what the others have stored."""
    if not interpreter.is_target():
        memory.barrier_p.bind()


def all_of(*flags: Array | None) -> Array | None:
    """A `where` that is true if all are. None is always true."""
    given = [x for x in flags if x is not None]
    return functools.reduce(operator.and_, given) if given else None


def _mask(index: tuple[Span | Index, ...], where: Array | None) -> Array | None:
    shape = memory.tile_shape(*_starts_and_sizes(index))
    masks = [] if where is None else [jnp.broadcast_to(where, shape)]
    for axis, span in enumerate(item for item in index if isinstance(item, Span)):
        if span.count is not None:
            masks.append(iota(shape, axis) < span.count)
    return all_of(*masks)


def _starts_and_sizes(
    index: tuple[Span | Index, ...],
) -> tuple[list[Index], tuple[int | None, ...]]:
    starts = [item.start if isinstance(item, Span) else item for item in index]
    return starts, tuple(item.size if isinstance(item, Span) else None for item in index)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def div(a: Index, b: Index) -> Index:
    """`a // b` for a ≥ 0, without the instructions that round a negative quotient down."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    return lax.div(jnp.int32(a), jnp.int32(b))


def ceil_div(a: Index, b: Index) -> Index:
    return div(a + b - 1, b)


def pick(condition: Array, a: Index, b: Index) -> Array:
    """`jnp.where` for indices, which gives an int32 even for two Python ints."""
    return lax.select(condition, jnp.int32(a), jnp.int32(b))


def program_index(*extents: Index, program: Index | None = None) -> tuple[Index, ...]:
    """This program's place in a grid, fastest axis first. The last axis needs no extent."""
    rest, place = pl.program_id(0) if program is None else program, []
    for extent in extents:
        outer = div(rest, extent)
        place.append(rest - outer * extent)
        rest = outer
    return (*place, rest)


def tile_size(extent: int) -> int:
    """The smallest power of two that holds `extent` and that the tensor cores take."""
    return max(16, pl.next_power_of_2(extent))
