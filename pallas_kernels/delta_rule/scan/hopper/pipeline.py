"""The chunks of a program, and the warpgroups through which they pass."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tiles import pick
from pallas_kernels.delta_rule.scan.chunks import Chunk, States
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.runtime.launch import Index, Ref
from pallas_kernels.runtime.mosaic import either

HEAD = 128
HALVES = range(HEAD // SIDE)
WARPS = 16
KEY_STAGES = 4  # One chunk is being scanned, two prepared and one fetched.
CONSUMER_REGISTERS = 176
_REGISTERS = 256  # Of a consumer's and a producer's thread together. They fill the register file.

_Memory = TypeVar("_Memory")
Role = Callable[[_Memory, Index], None]
"""Takes the shared memory, and the warpgroup's number among those of its role."""


class ChunkPlace(NamedTuple):
    """Where a chunk starts, and where its split starts and ends."""

    position: Index
    start: Index
    end: Index

    @property
    def tokens(self) -> Index:
        return jnp.minimum(self.end - self.position, SIDE)


class TokenRange(NamedTuple):
    """A program's tokens `[begin, stop)`. They are whole splits, which end at `split_end`.

    Every warpgroup must find the same chunks in it, whatever the offsets hold, or they deadlock.
    """

    begin: Index
    stop: Index
    split_end: Callable[[Index], Index]
    reverse: bool  # Within each split.
    after_skips: Callable[[Index, Index], Index] = lambda position, stop: position

    @property
    def stride(self) -> int:
        return -SIDE if self.reverse else SIDE

    def split_at(self, start: Index) -> ChunkPlace:
        """Returns the first chunk to scan of the split at `start`: its last one, in reverse."""
        start = self.after_skips(jnp.int32(start), self.stop)
        end = lax.cond(start < self.stop, self.split_end, lambda x: x, start)
        end = jnp.minimum(end, self.stop)
        skipped = jnp.maximum(end - start - 1, 0) & -SIDE if self.reverse else 0
        return ChunkPlace(start + skipped, start, end)

    def after(self, place: ChunkPlace) -> ChunkPlace:
        position = place.position + self.stride
        return lax.cond(
            position >= place.start if self.reverse else position < place.end,
            lambda: place._replace(position=position),
            lambda: self.split_at(place.end),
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

        first = self.split_at(self.begin)
        own = lax.cond(parity == 0, lambda: first, lambda: self.after(first))
        lax.while_loop(lambda carry: carry[1].position < self.stop, body, (parity, own))


def window(ref: Ref, position: Index, head: Index, half: Index) -> Ref:
    """A tile of `[tokens, heads, size]`, for a copy. What lies outside the array reads as 0."""
    first = half * SIDE
    if ref.shape[2] % SIDE:  # Pallas refuses a slice that it can see leave the array.
        first += position >> 31
    return ref.at[pl.ds(position, SIDE), head, pl.ds(first, SIDE)]


def state_window(
    states: States, chunk: Chunk, head: Index, rows: Index, half: Index, *, reverse: bool
) -> Ref:
    """A tile of the chunk's Sᵀ or dS'ᵀ. One that was not kept is read from outside, as 0."""
    entry, kept = states.place(chunk, reverse=reverse)
    first = rows * SIDE + (chunk.position >> 31)
    first = first if kept is None else pick(kept, first, states.ref.shape[2])
    return states.ref.at[entry, head, pl.ds(first, SIDE), pl.ds(half * SIDE, SIDE)]


def barrier(ring: Ref, step: Index) -> Ref:
    return ring.at[lax.rem(step, KEY_STAGES)]


def run_roles(
    memory: _Memory,
    scan: Role[_Memory],
    prepare: Role[_Memory],
    consumer_registers: int = CONSUMER_REGISTERS,
) -> None:
    """Runs `scan` and `prepare` in two warpgroups each. The second gets the other registers."""
    warpgroup = lax.axis_index("warpgroup")

    def run(shared: _Memory) -> None:
        def consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            scan(shared, warpgroup)

        def producer() -> None:
            plgpu.set_max_registers(_REGISTERS - consumer_registers, action="decrease")
            prepare(shared, warpgroup - 2)

        either(warpgroup < 2, consumer, producer)

    pl.run_scoped(run, memory, collective_axes="warpgroup")
