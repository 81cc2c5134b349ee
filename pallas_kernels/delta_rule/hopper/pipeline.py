"""The chunks of a program, and the shared memory through which they pass."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.launch import Index, Ref
from pallas_kernels.warpgroup import COLUMNS, SIDE, by_column, copied_tiles, tiles

HEAD = 128
HALVES = range(HEAD // SIDE)
WARPS = 16
KEY_SLOTS = 4  # One is scanned, two are prepared and one is on its way.
MATRIX_SLOTS = 3
_SCANNER_REGISTERS, _PREPARER_REGISTERS = 168, 88  # For each thread; together they are all.


class Vector(enum.IntEnum):
    """A chunk's numbers for each token. The first three are those of `chunks.Factor`."""

    QUERY_READ = 0
    KEY_READ = 1  # Negated.
    KEY_WRITE = 2
    DECAY = 3  # exp(c_last), for each token alike.
    GATE = 4
    LOG2_DECAY = 5
    WEIGHT = 6  # β, over the key's norm.


class Inputs(NamedTuple):
    """A launch argument. Without q there is no output, and so no P."""

    q: Ref | None
    k: Ref
    v: Ref
    g: Ref
    beta: Ref


class Place(NamedTuple):
    """Where a chunk starts, and where its piece ends."""

    position: Index
    end: Index

    @property
    def tokens(self) -> Index:
        return jnp.minimum(self.end - self.position, SIDE)


class Range(NamedTuple):
    """A program's tokens `[begin, stop)`: whole pieces, which `piece_end` tells apart.

    Every warpgroup must find the same chunks in it, whatever the offsets hold, or they deadlock.
    """

    begin: Index
    stop: Index
    piece_end: Callable[[Index], Index]

    def piece_at(self, position: Index) -> Place:
        position = jnp.int32(position)
        end = lax.cond(position < self.stop, self.piece_end, lambda x: x, position)
        return Place(position, jnp.minimum(end, self.stop))

    def after(self, place: Place) -> Place:
        inner = Place(place.position + SIDE, place.end)
        return lax.cond(inner.position < place.end, lambda: inner, lambda: self.piece_at(place.end))


class Shared(NamedTuple):
    """Rings of slots. A barrier's ring has an even length, so one preparer meets all its phases."""

    keys: Ref  # q and k in halves: [KEY_SLOTS, 2, 2], for products and for copies.
    values: Ref  # v, and then o, for each scanner: [2, 2], likewise.
    matrices: Ref  # T and P: [MATRIX_SLOTS, 2]; and as float16 while T is found.
    vectors: Ref
    keys_arrived: Ref
    values_arrived: Ref
    prepared: Ref
    consumed: Ref

    def vector(self, step: Index, which: Vector) -> Ref:
        return self.vectors.at[lax.rem(step, MATRIX_SLOTS), int(which)]

    def columns(self, step: Index, which: Vector) -> Array:
        """A vector as a tile, with a token in each column."""
        return by_column(compat.mosaic_load(self.vector(step, which), COLUMNS, optimized=False))

    def key_tile(self, step: Index, half: int, *, query: bool = False) -> Ref:
        return self.keys[0].at[lax.rem(step, KEY_SLOTS), int(query), half]

    def matrix(self, step: Index, *, scores: bool, as_float16: bool = False) -> Ref:
        return self.matrices[as_float16].at[lax.rem(step, MATRIX_SLOTS), int(scores)]


def barrier(ring: Ref, step: Index) -> Ref:
    return ring.at[lax.rem(step, KEY_SLOTS)]


def run_roles(
    inputs: Inputs, scan: Callable[[Shared, Index], None], prepare: Callable[[Shared, Index], None]
) -> None:
    """Runs each role in two warpgroups, which it tells apart by 0 and 1."""
    dtype, warpgroup = inputs.k.dtype, lax.axis_index("warpgroup")

    def run(shared: Any) -> None:
        def scanner() -> None:
            plgpu.set_max_registers(_SCANNER_REGISTERS, action="increase")
            scan(shared, warpgroup)

        def preparer() -> None:
            plgpu.set_max_registers(_PREPARER_REGISTERS, action="decrease")
            prepare(shared, warpgroup - 2)

        lax.cond(warpgroup < 2, scanner, preparer)

    memory = Shared(
        copied_tiles((KEY_SLOTS, 2, 2), dtype),
        copied_tiles((2, 2), dtype),
        plgpu.RefUnion(tiles((MATRIX_SLOTS, 2), dtype), tiles((MATRIX_SLOTS, 2), jnp.float16)),
        plgpu.SMEM((MATRIX_SLOTS, len(Vector), SIDE), jnp.float32),
        plgpu.Barrier(num_arrivals=2 if inputs.q is None else 4, num_barriers=KEY_SLOTS),
        plgpu.Barrier(num_barriers=4),
        plgpu.Barrier(num_barriers=KEY_SLOTS),
        plgpu.Barrier(num_arrivals=2, num_barriers=KEY_SLOTS),
    )
    pl.run_scoped(run, memory, collective_axes="warpgroup")
