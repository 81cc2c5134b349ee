"""The scanning warpgroups: their loop over the chunks, with its loads and stores."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tiles import ceil_div, div, pick
from pallas_kernels.delta_rule.common.edges import Edges, StateOrder
from pallas_kernels.delta_rule.common.settings import Settings
from pallas_kernels.delta_rule.hopper.crowded import refine
from pallas_kernels.delta_rule.hopper.errors import Destination
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    HEAD,
    ChunkPlace,
    Range,
    RuleInputs,
    barrier,
    window,
)
from pallas_kernels.delta_rule.hopper.steps import ScannerStep, State
from pallas_kernels.delta_rule.triton.scan import Yield
from pallas_kernels.mosaic.moves import (
    Window,
    clear_rows,
    copy_rows,
    store_tile,
    sync,
    sync_first_two,
)
from pallas_kernels.mosaic.tiles import SIDE, unhoisted, zeros
from pallas_kernels.mosaic.woven import store_woven
from pallas_kernels.runtime.launch import Index, Ref


class Pause(NamedTuple):
    """Hands the state that enters the chunk at `position` to `save`."""

    position: Index
    save: Callable[[State], None]


class _Walk(NamedTuple):
    first: Index  # The number of the piece's first step.
    piece: ChunkPlace
    following: Index  # The position of the next piece's first step.
    taken: Index  # Of the piece's steps.
    state: list[Array]
    pause: Pause | None


def _steps(piece: ChunkPlace) -> Index:
    return ceil_div(piece.end - piece.start, SIDE)


class Scanner(NamedTuple):
    settings: Settings
    shared: Any  # `Shared`, or its like for a gate per channel.
    tokens: Range
    head: Index
    half: Index  # The warpgroup's number.
    tile: Index  # Its place among the tiles of value columns.
    inputs: RuleInputs
    has_values: Array | bool = True  # If not, they are 0.
    what: Yield | None = None
    destination: Destination | None = None  # Finds the array that the step's result goes to.
    states_ref: Ref | None = None  # Gets the states at the boundaries inside pieces.

    def run(
        self,
        enter: Callable[[ChunkPlace], State],
        leave: Callable[[ChunkPlace, State], None],
        find_pause: Callable[[ChunkPlace], Pause] | None = None,
    ) -> None:
        """Scans each piece from the state that `enter` gives, and hands its last one to `leave`.

        A plain loop runs until it meets a crowded chunk, and a careful one takes the rest of the
        piece. In one loop, the careful steps would take registers from the plain ones.
        """

        def plain_steps(first: Index, piece: ChunkPlace, following: Index) -> _Walk:
            pause = find_pause and find_pause(piece)

            def may_go_on(taken: Index) -> Array:
                def look() -> Array:
                    self._await_prepared(first + taken)
                    return (~self.shared.is_crowded(first + taken)).astype(jnp.int32)

                return lax.cond(taken < _steps(piece), look, lambda: jnp.int32(0))

            def body(carry: Any) -> Any:
                taken, state, _ = carry
                walk = _Walk(first, piece, following, taken, state, pause)
                return taken + 1, self._step(walk, is_careful=False), may_go_on(taken + 1)

            start = jnp.int32(0), list(enter(piece)), may_go_on(jnp.int32(0))
            taken, state, _ = lax.while_loop(lambda x: x[2] != 0, body, start)
            return _Walk(first, piece, following, taken, state, pause)

        def careful_steps(walk: _Walk) -> list[Array]:
            def body(taken: Array, state: list[Array]) -> list[Array]:
                pl.when(taken > walk.taken)(lambda: self._await_prepared(walk.first + taken))
                return self._step(walk._replace(taken=taken, state=state), is_careful=True)

            return lax.fori_loop(walk.taken, _steps(walk.piece), body, walk.state)

        def scan_piece(carry: tuple[Array, ChunkPlace]) -> tuple[Array, ChunkPlace]:
            first, piece = carry
            following = self.tokens.piece_at(piece.end)  # In a step, this search would spill.
            walk = plain_steps(first, piece, following.position)
            lax.cond(
                walk.taken < _steps(piece),
                lambda: unhoisted(lambda: leave(piece, careful_steps(walk))),
                lambda: leave(piece, walk.state),
            )
            return first + _steps(piece), following

        if self.has_values is not True:
            for step in range(2):
                clear_rows(self._values(step), 0)
            sync(fence=True)
        piece = self.tokens.piece_at(self.tokens.begin)
        self._fetch(jnp.int32(0), piece.position)
        lax.while_loop(
            lambda x: x[1].position < self.tokens.stop, scan_piece, (jnp.int32(0), piece)
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def keep(self, state: State, slot: Index) -> None:
        """Writes a state for the gradient kernel, with its keys woven."""
        assert self.states_ref is not None
        first, size = self.tile * SIDE, self.settings.value_size
        for half, tile in zip(HALVES, state, strict=True):
            corner = slot, self.head, first, half * SIDE
            store_woven(tile, self.states_ref, corner, 2, size - first if size % HEAD else None)

    def transposed(self, ref: Ref, index: Index) -> list[Window]:
        """This warpgroup's tiles of Sᵀ in an array `[.., Hv, V, K]`."""
        return [
            Window(
                ref,
                (index, self.head, self.tile * SIDE, i * SIDE),
                (2, 3),
                sizes=self._sizes(ref.shape[2], i),
            )
            for i in HALVES
        ]

    def stored(self, order: StateOrder, ref: Ref, index: Index) -> list[Window]:
        """The same in an array of `Stored`."""
        heads, keys, values = order.strides
        first = self.head * heads + self.tile * SIDE * values
        return [
            Window(
                ref,
                (index, first + i * SIDE * keys),
                (1, 1),
                (values, keys),
                self._sizes(order.value_size, i),
            )
            for i in HALVES
        ]

    def _sizes(self, columns: int, half: int) -> tuple[Index, Index] | None:
        if not (columns % HEAD or self.settings.key_size % HEAD):
            return None
        return columns - self.tile * SIDE, self.settings.key_size - half * SIDE

    def first_state(self, edges: Edges, number: Index) -> State:
        """The state that the caller gave for a sequence."""

        def blank() -> State:
            return [zeros() for _ in HALVES]

        if edges.stored.source is None:
            return blank()
        slot = edges.slots.find(number)
        read = partial(self.read, self.stored(edges.order, edges.stored.source, slot.source))
        return read() if slot.reads is None else lax.cond(slot.reads, read, blank)

    def read(self, tiles: list[Window]) -> State:
        return [tile.read().astype(jnp.float32) for tile in tiles]

    def write(self, tiles: list[Window], state: State) -> None:
        for tile, values in zip(tiles, state, strict=True):
            tile.write(values)

    def _await_prepared(self, number: Index) -> None:
        plgpu.barrier_wait(barrier(self.shared.prepared, number))

    def _step(self, walk: _Walk, *, is_careful: bool) -> list[Array]:
        number = walk.first + walk.taken
        state: State = walk.state
        place = walk.piece._replace(position=walk.piece.position + walk.taken * self.tokens.stride)

        def fetch_next() -> None:
            # The other buffer has been written out.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            stays = walk.taken + 1 < _steps(place)
            self._fetch(
                number + 1, pick(stays, place.position + self.tokens.stride, walk.following)
            )

        if (pause := walk.pause) is not None:
            pl.when(place.position == pause.position)(lambda: unhoisted(lambda: pause.save(state)))
        is_crowded = None
        if is_careful:
            is_crowded = self.shared.is_crowded(number)
            pl.when(is_crowded)(lambda: self.refine(number))
        rounded = [x.astype(jnp.bfloat16) for x in state]
        if self.states_ref is not None:
            slot = div(place.position, SIDE) + self.tokens.reverse
            pl.when(walk.taken > 0)(lambda: self.keep(rounded, slot))
        pl.when(self.has_values)(lambda: self._await_values(number, place))
        values = self._values(number)
        step = self.begin_step(number, place, state, rounded, values, fetch_next, is_crowded)
        if self.tokens.reverse:
            state, result = step.retreat()
        else:
            state, result = step.advance(with_output=self.what is Yield.OUTPUT)
        plgpu.barrier_arrive(barrier(self.shared.consumed, number))
        if self.what is not None:
            self._yield(number, place, result)
        return list(state)

    def begin_step(self, number: Index, place: ChunkPlace, *fields: Any) -> Any:
        return ScannerStep(self.shared, number, *fields)

    def refine(self, number: Index) -> None:
        has_queries = self.inputs.q is not None
        sync_first_two()  # Both scanners have finished reading the previous remainder.
        pl.when(self.half == 0)(
            lambda: refine(self.settings, self.shared, number, has_queries=has_queries)
        )
        sync_first_two()

    def _await_values(self, number: Index, place: ChunkPlace) -> None:
        plgpu.barrier_wait(self._arrival(number))

        @pl.when(place.tokens < SIDE)
        def _() -> None:
            clear_rows(self._values(number), place.tokens)
            sync()

    def _yield(self, number: Index, place: ChunkPlace, result: Array) -> None:
        """Writes the result through v's buffer. A warp overwrites only columns that it has read."""
        tile = self._values(number)
        result = result if self.what is Yield.ERRORS else result.astype(tile.dtype)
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

        assert self.destination is not None
        self.destination(copy)

    def _fetch(self, number: Index, position: Index) -> None:
        @pl.when(self.has_values & (position < self.tokens.stop))
        def _() -> None:
            source = window(self.inputs.v, position, self.head, self.tile)
            plgpu.copy_gmem_to_smem(source, self._values(number), self._arrival(number))

    def _values(self, number: Index) -> Ref:
        return self.shared.values.at[self.half, number & 1]

    def _arrival(self, number: Index) -> Ref:
        return self.shared.values_arrived.at[2 * self.half + (number & 1)]
