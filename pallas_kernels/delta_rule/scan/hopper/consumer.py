"""The consumers: their loop over the chunks, with its loads and stores."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tiles import ceil_div, div, pick
from pallas_kernels.delta_rule.common.states import StateIO, StateOrder
from pallas_kernels.delta_rule.scan.hopper.errors import Errors, visit_head
from pallas_kernels.delta_rule.scan.hopper.pipeline import (
    HALVES,
    HEAD,
    ChunkPlace,
    TokenRange,
    barrier,
    window,
)
from pallas_kernels.delta_rule.scan.hopper.steps import Recurrence, State
from pallas_kernels.delta_rule.scan.job import ScanMode
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import Window, clear_rows, copy_rows, store_tile, sync
from pallas_kernels.mosaic.permuted import store_permuted
from pallas_kernels.mosaic.registers import unhoisted
from pallas_kernels.mosaic.tiles import zeros
from pallas_kernels.runtime.launch import Index, Ref


class Snapshot(NamedTuple):
    """Hands the state that enters the chunk at `position` to `save`."""

    position: Index
    save: Callable[[State], None]


class _Walk(NamedTuple):
    first: Index  # The number of the split's first step.
    split: ChunkPlace
    following: Index  # The position of the next split's first step.
    taken: Index  # Of the split's steps.
    state: list[Array]
    snapshot: Snapshot | None


def _steps(split: ChunkPlace) -> Index:
    return ceil_div(split.end - split.start, SIDE)


class Consumer(NamedTuple):
    settings: Settings
    recurrence: Recurrence
    tokens: TokenRange
    head: Index
    half: Index  # The warpgroup's number.
    tile: Index  # Its place among the tiles of value columns.
    has_values: Array | bool = True  # If not, they are 0.
    mode: ScanMode | None = None
    destination: Ref | Errors = None  # Gets each step's result.
    states_ref: Ref | None = None  # Gets the states at the boundaries inside splits.

    def run(
        self,
        enter: Callable[[ChunkPlace], State],
        leave: Callable[[ChunkPlace, State], None],
        find_snapshot: Callable[[ChunkPlace], Snapshot] | None = None,
    ) -> None:
        """Scans each split from the state that `enter` gives, and hands its last one to `leave`.

        A plain loop runs until it meets an ill-conditioned chunk, and a compensated one takes the
        rest of the split. In one loop, its steps would take registers from the plain ones.
        """

        def plain_steps(first: Index, split: ChunkPlace, following: Index) -> _Walk:
            snapshot = find_snapshot and find_snapshot(split)

            def may_go_on(taken: Index) -> Array:
                def look() -> Array:
                    self._await_prepared(first + taken)
                    return (~self.recurrence.ring.ill_conditioned(first + taken)).astype(jnp.int32)

                return lax.cond(taken < _steps(split), look, lambda: jnp.int32(0))

            def body(carry: tuple[Array, list[Array], Array]) -> tuple[Array, list[Array], Array]:
                taken, state, _ = carry
                walk = _Walk(first, split, following, taken, state, snapshot)
                return taken + 1, self._step(walk, compensated=False), may_go_on(taken + 1)

            start = jnp.int32(0), list(enter(split)), may_go_on(jnp.int32(0))
            taken, state, _ = lax.while_loop(lambda x: x[2] != 0, body, start)
            return _Walk(first, split, following, taken, state, snapshot)

        def compensated_steps(walk: _Walk) -> list[Array]:
            def body(taken: Array, state: list[Array]) -> list[Array]:
                pl.when(taken > walk.taken)(lambda: self._await_prepared(walk.first + taken))
                return self._step(walk._replace(taken=taken, state=state), compensated=True)

            return lax.fori_loop(walk.taken, _steps(walk.split), body, walk.state)

        def scan_split(carry: tuple[Array, ChunkPlace]) -> tuple[Array, ChunkPlace]:
            first, split = carry
            following = self.tokens.split_at(split.end)  # In a step, this search would spill.
            walk = plain_steps(first, split, following.position)
            lax.cond(
                walk.taken < _steps(split),
                lambda: unhoisted(lambda: leave(split, compensated_steps(walk))),
                lambda: leave(split, walk.state),
            )
            return first + _steps(split), following

        if self.has_values is not True:
            for step in range(2):
                clear_rows(self._values(step), 0)
            sync(fence=True)
        split = self.tokens.split_at(self.tokens.begin)
        self._fetch(jnp.int32(0), split.position)
        lax.while_loop(
            lambda x: x[1].position < self.tokens.stop, scan_split, (jnp.int32(0), split)
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def keep(self, state: State, entry: Index) -> None:
        """Writes a state for the gradient kernel, with its keys permuted, as bfloat16's bits."""
        assert self.states_ref is not None
        first, size = self.tile * SIDE, self.settings.value_size
        for half, tile in zip(HALVES, state, strict=True):
            corner = entry, self.head, first, half * SIDE
            bits = lax.bitcast_convert_type(tile, self.states_ref.dtype)
            store_permuted(bits, self.states_ref, corner, 2, size - first if size % HEAD else None)

    def transposed(self, ref: Ref, index: Index) -> list[Window]:
        """This warpgroup's tiles of Sᵀ in an array `[.., Hv, V, K]`."""

        def tile(half: int) -> Window:
            corner = index, self.head, self.tile * SIDE, half * SIDE
            return Window(ref, corner, (2, 3), sizes=self._sizes(ref.shape[2], half))

        return list(map(tile, HALVES))

    def buffers(self, order: StateOrder, ref: Ref, index: Index) -> list[Window]:
        """The same in an array of `StateBuffers`."""
        heads, keys, values = order.strides
        first = self.head * heads + self.tile * SIDE * values

        def tile(half: int) -> Window:
            corner = index, first + half * SIDE * keys
            return Window(ref, corner, (1, 1), (values, keys), self._sizes(order.value_size, half))

        return list(map(tile, HALVES))

    def _sizes(self, columns: int, half: int) -> tuple[Index, Index] | None:
        if not (columns % HEAD or self.settings.key_size % HEAD):
            return None
        return columns - self.tile * SIDE, self.settings.key_size - half * SIDE

    def first_state(self, state_io: StateIO, number: Index) -> State:
        """The state that the caller gave for a sequence."""

        def blank() -> State:
            return [zeros() for _ in HALVES]

        if state_io.buffers.source is None:
            return blank()
        slot = state_io.slots.find(number)
        read = partial(
            self.read, self.buffers(state_io.order, state_io.buffers.source, slot.source)
        )
        return read() if slot.reads is None else lax.cond(slot.reads, read, blank)

    def read(self, tiles: list[Window]) -> State:
        return [tile.read().astype(jnp.float32) for tile in tiles]

    def write(self, tiles: list[Window], state: State) -> None:
        for tile, values in zip(tiles, state, strict=True):
            tile.write(values)

    def _await_prepared(self, number: Index) -> None:
        plgpu.barrier_wait(barrier(self.recurrence.ring.prepared, number))

    def _step(self, walk: _Walk, *, compensated: bool) -> list[Array]:
        number = walk.first + walk.taken
        state: State = walk.state
        place = walk.split._replace(position=walk.split.position + walk.taken * self.tokens.stride)

        def fetch_next() -> None:
            # The other buffer has been written out.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            stays = walk.taken + 1 < _steps(place)
            self._fetch(
                number + 1, pick(stays, place.position + self.tokens.stride, walk.following)
            )

        if (snapshot := walk.snapshot) is not None:
            pl.when(place.position == snapshot.position)(
                lambda: unhoisted(lambda: snapshot.save(state))
            )
        ill_conditioned = None
        if compensated:
            ill_conditioned = self.recurrence.ring.ill_conditioned(number)
            pl.when(ill_conditioned)(lambda: self.recurrence.refine(number))
        rounded = [x.astype(jnp.bfloat16) for x in state]
        if self.states_ref is not None:
            boundary, stride = place.position + SIDE * self.tokens.reverse, self.settings.stride
            is_kept = (walk.taken > 0) & ((boundary - place.start) & (stride - 1) == 0)
            pl.when(is_kept)(lambda: self.keep(rounded, div(boundary, stride)))
        pl.when(self.has_values)(lambda: self._await_values(number, place))
        values = self._values(number)
        store = partial(self._store_result, number, place)
        step = self.recurrence.step(
            number, place, state, rounded, values, fetch_next, store, ill_conditioned
        )
        forward = partial(step.forward_step, with_output=self.mode is ScanMode.OUTPUT)
        state, result = step.backward_step() if self.tokens.reverse else forward()
        plgpu.barrier_arrive(barrier(self.recurrence.ring.consumed, number))
        if self.mode is not None and result is not None:
            store(result)
        return list(state)

    def _await_values(self, number: Index, place: ChunkPlace) -> None:
        plgpu.barrier_wait(self._arrival(number))

        @pl.when(place.tokens < SIDE)
        def _() -> None:
            clear_rows(self._values(number), place.tokens)
            sync()

    def _store_result(self, number: Index, place: ChunkPlace, result: Array) -> None:
        """Writes the result through v's buffer. A warp overwrites only columns that it has read."""
        tile = self._values(number)
        result = result if self.mode is ScanMode.ERRORS else result.astype(tile.dtype)
        store_tile(tile, result, transpose=True)
        sync(fence=True)

        def copy(ref: Ref, head: Index) -> None:
            lax.cond(
                place.tokens == SIDE,
                lambda: plgpu.copy_smem_to_gmem(tile, window(ref, place.position, head, self.tile)),
                lambda: copy_rows(
                    tile, ref, (place.position, head, self.tile * SIDE), place.tokens
                ),
            )

        visit_head(self.destination, self.settings.group, self.head, copy)

    def _fetch(self, number: Index, position: Index) -> None:
        @pl.when(self.has_values & (position < self.tokens.stop))
        def _() -> None:
            source = window(self.recurrence.values, position, self.head, self.tile)
            plgpu.copy_gmem_to_smem(source, self._values(number), self._arrival(number))

    def _values(self, number: Index) -> Ref:
        return self.recurrence.ring.values.at[self.half, number & 1]

    def _arrival(self, number: Index) -> Ref:
        return self.recurrence.ring.values_arrived.at[2 * self.half + (number & 1)]
