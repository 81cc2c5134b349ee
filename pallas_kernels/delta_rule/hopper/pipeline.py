"""The chunks of a program, and the shared memory through which they pass."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import either
from pallas_kernels.mosaic.tiles import SIDE, columns, tiles
from pallas_kernels.runtime.launch import Index, Ref

HEAD = 128
HALVES = range(HEAD // SIDE)
WARPS = 16
KEY_SLOTS = 4  # One chunk is being scanned, two prepared and one fetched.
MATRIX_SLOTS = 3
SCANNER_REGISTERS = 176
_REGISTERS = 256  # Of a scanning and a preparing thread together. They fill the register file.

Role = Callable[[Any, Index], None]
"""Takes the shared memory, and the warpgroup's number among those of its role."""


class Vector(enum.IntEnum):
    """Per-token vectors of a chunk. The first three are those of `chunks.Factor`."""

    QUERY_READ = 0
    KEY_READ = 1  # Negated.
    KEY_WRITE = 2
    DECAY = 3  # exp(c_last), for each token alike.
    GATE = 4
    LOG2_DECAY = 5
    WEIGHT = 6  # β, over the key's norm.
    QUERY_NORM = 7  # Its inverse.
    IS_CROWDED = 8  # In its first element.


class RuleInputs(NamedTuple):
    """A launch argument. Without q there is no P. In reverse, v is dO."""

    q: Ref | None
    k: Ref
    v: Ref
    g: Ref
    beta: Ref


class ChunkPlace(NamedTuple):
    """Where a chunk starts, and where its piece starts and ends."""

    position: Index
    start: Index
    end: Index

    @property
    def tokens(self) -> Index:
        return jnp.minimum(self.end - self.position, SIDE)


class Range(NamedTuple):
    """A program's tokens `[begin, stop)`. They are whole pieces, which end at `piece_end`.

    Every warpgroup must find the same chunks in it, whatever the offsets hold, or they deadlock.
    """

    begin: Index
    stop: Index
    piece_end: Callable[[Index], Index]
    reverse: bool  # Within each piece.
    after_skips: Callable[[Index, Index], Index] = lambda position, stop: position

    @property
    def stride(self) -> int:
        return -SIDE if self.reverse else SIDE

    def piece_at(self, start: Index) -> ChunkPlace:
        """Returns the first chunk to scan of the piece at `start`: its last one, in reverse."""
        start = self.after_skips(jnp.int32(start), self.stop)
        end = lax.cond(start < self.stop, self.piece_end, lambda x: x, start)
        end = jnp.minimum(end, self.stop)
        skipped = jnp.maximum(end - start - 1, 0) & -SIDE if self.reverse else 0
        return ChunkPlace(start + skipped, start, end)

    def after(self, place: ChunkPlace) -> ChunkPlace:
        position = place.position + self.stride
        return lax.cond(
            position >= place.start if self.reverse else position < place.end,
            lambda: place._replace(position=position),
            lambda: self.piece_at(place.end),
        )

    def for_every_second(
        self, parity: Index, visit: Callable[[Index, ChunkPlace, ChunkPlace], None]
    ) -> None:
        """Calls `visit(step, place, following)` for the even steps, or for the odd ones."""

        def body(carry: tuple[Array, ChunkPlace]) -> tuple[Array, ChunkPlace]:
            step, place = carry
            following = self.after(place)
            visit(step, place, following)
            return step + 2, self.after(following)

        first = self.piece_at(self.begin)
        own = lax.cond(parity == 0, lambda: first, lambda: self.after(first))
        lax.while_loop(lambda carry: carry[1].position < self.stop, body, (parity, own))


class Shared(NamedTuple):
    """Ring buffers in shared memory, and their barriers.

    A ring of barriers has an even length, so that one preparer sees every phase of a barrier.
    """

    keys: Ref  # q and k in halves: [KEY_SLOTS, 2, 2].
    values: Ref  # What each scanner reads for a token, and then what it writes: [2, 2].
    matrices: Ref  # T and P: [MATRIX_SLOTS, 2].
    remainder: Ref  # Of a crowded chunk's T. There is room for only one.
    vectors: Ref
    keys_arrived: Ref
    values_arrived: Ref
    prepared: Ref
    consumed: Ref

    @classmethod
    def allocate(cls, inputs: RuleInputs) -> "Shared":
        return cls(
            tiles((KEY_SLOTS, 2, 2), inputs.k.dtype),
            tiles((2, 2), inputs.k.dtype),
            tiles((MATRIX_SLOTS, 2), jnp.bfloat16),
            tiles((), jnp.bfloat16),
            plgpu.SMEM((MATRIX_SLOTS, len(Vector), SIDE), jnp.float32),
            plgpu.Barrier(num_arrivals=2 if inputs.q is None else 4, num_barriers=KEY_SLOTS),
            plgpu.Barrier(num_barriers=4),
            plgpu.Barrier(num_barriers=KEY_SLOTS),
            plgpu.Barrier(num_arrivals=2, num_barriers=KEY_SLOTS),
        )

    def vector(self, step: Index, which: Vector) -> Ref:
        return self.vectors.at[lax.rem(step, MATRIX_SLOTS), int(which)]

    def columns(self, step: Index, which: Vector) -> Array:
        """A vector as a tile, with a token in each column."""
        return columns(self.vector(step, which))

    def is_crowded(self, step: Index) -> Array:
        return self.vector(step, Vector.IS_CROWDED)[0] != 0

    def key_tile(self, step: Index, half: int, *, query: bool = False) -> Ref:
        return self.keys.at[lax.rem(step, KEY_SLOTS), int(query), half]

    def matrix(self, step: Index, *, scores: bool) -> Ref:
        return self.matrices.at[lax.rem(step, MATRIX_SLOTS), int(scores)]


def window(ref: Ref, position: Index, head: Index, half: Index) -> Ref:
    """A tile of `[tokens, heads, size]`, for a copy. What lies outside the array reads as 0."""
    first = half * SIDE
    if ref.shape[2] % SIDE:  # Pallas refuses a slice that it can see leave the array.
        first += position >> 31
    return ref.at[pl.ds(position, SIDE), head, pl.ds(first, SIDE)]


def barrier(ring: Ref, step: Index) -> Ref:
    return ring.at[lax.rem(step, KEY_SLOTS)]


def run_roles(
    memory: Any, scan: Role, prepare: Role, scanner_registers: int = SCANNER_REGISTERS
) -> None:
    """Runs `scan` and `prepare` in two warpgroups each. The second gets the other registers."""
    warpgroup = lax.axis_index("warpgroup")

    def run(shared: Any) -> None:
        def scanner() -> None:
            plgpu.set_max_registers(scanner_registers, action="increase")
            scan(shared, warpgroup)

        def preparer() -> None:
            plgpu.set_max_registers(_REGISTERS - scanner_registers, action="decrease")
            prepare(shared, warpgroup - 2)

        either(warpgroup < 2, scanner, preparer)

    pl.run_scoped(run, memory, collective_axes="warpgroup")
