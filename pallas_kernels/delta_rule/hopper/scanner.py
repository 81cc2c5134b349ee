"""The scanning warpgroups: their walk through a range, and what they fetch and write on the way."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.hopper.crowded import refine
from pallas_kernels.delta_rule.hopper.homes import Home
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    Inputs,
    Place,
    Range,
    Shared,
    barrier,
    window,
)
from pallas_kernels.delta_rule.hopper.steps import State, Step
from pallas_kernels.delta_rule.scan import Yield
from pallas_kernels.delta_rule.settings import Settings
from pallas_kernels.launch import Index, Ref
from pallas_kernels.tiles import ceil_div, div
from pallas_kernels.warpgroup import SIDE, now, seldom, zeros
from pallas_kernels.warpgroup_moves import (
    Window,
    clear_rows,
    copy_rows,
    meet,
    meet_first_two,
    store_tile,
    store_woven,
)


class _Walk(NamedTuple):
    first: Index  # The number of the piece's first step.
    piece: Place
    taken: Index  # Of the piece's steps.
    state: list[Array]
    is_halted: Index  # At a crowded chunk, which has been awaited.


class Scanner(NamedTuple):
    settings: Settings
    shared: Shared
    tokens: Range
    head: Index
    half: Index  # Of the value columns.
    inputs: Inputs
    has_values: Array | bool = True  # If not, they are 0.
    what: Yield | None = None
    home: Home | None = None  # Of what it yields.
    states_ref: Ref | None = None  # Gets the states at the boundaries inside pieces.

    def run(self, enter: Callable[[Place], State], leave: Callable[[Place, State], None]) -> None:
        """Scans each piece from the state that `enter` gives, and hands its last one to `leave`.

        A plain loop runs until it meets a crowded chunk, and a careful one from there on. In one
        loop, the careful steps would take registers from the plain ones.
        """

        def scan_piece(is_careful: bool, walk: _Walk) -> _Walk:
            piece = walk.piece
            steps = ceil_div(piece.end - piece.start, SIDE)

            def take_step(walk: _Walk) -> _Walk:
                number = walk.first + walk.taken
                place = piece._replace(position=piece.position + walk.taken * self.tokens.stride)
                rounded = [x.astype(jnp.bfloat16) for x in walk.state]
                if self.states_ref is not None:
                    slot = div(place.position, SIDE) + self.tokens.reverse
                    pl.when(walk.taken > 0)(lambda: self.keep(rounded, slot))
                prepared = barrier(self.shared.prepared, number)
                pl.when(not is_careful or walk.is_halted == 0)(lambda: plgpu.barrier_wait(prepared))

                def go_on() -> _Walk:
                    state = self._step(number, place, walk.state, None if is_careful else rounded)
                    return walk._replace(taken=walk.taken + 1, state=state, is_halted=jnp.int32(0))

                if is_careful:
                    return go_on()
                halt = walk._replace(is_halted=jnp.int32(1))
                return lax.cond(self.shared.is_crowded(number), lambda: halt, go_on)

            def begin() -> list[Array]:
                return list(enter(piece))

            def finish() -> _Walk:
                leave(piece, walk.state)
                following = self.tokens.piece_at(piece.end)
                return walk._replace(first=walk.first + steps, piece=following, taken=jnp.int32(0))

            state = (
                lax.cond(walk.is_halted == 0, begin, lambda: walk.state) if is_careful else begin()
            )
            walk = lax.while_loop(
                lambda x: (x.taken < steps) & (is_careful or x.is_halted == 0),
                take_step,
                walk._replace(state=state),
            )
            return finish() if is_careful else lax.cond(walk.is_halted == 0, finish, lambda: walk)

        def scan(walk: _Walk, *, is_careful: bool) -> _Walk:
            return lax.while_loop(
                lambda x: (x.piece.position < self.tokens.stop) & (is_careful or x.is_halted == 0),
                partial(scan_piece, is_careful),
                walk,
            )

        if self.has_values is not True:
            for step in range(2):
                clear_rows(self._values(step), 0)
            meet(fence=True)
        piece = self.tokens.piece_at(self.tokens.begin)
        self._fetch(jnp.int32(0), piece)
        zero = jnp.int32(0)
        walk = scan(_Walk(zero, piece, zero, [zeros() for _ in HALVES], zero), is_careful=False)
        seldom(lambda: scan(walk, is_careful=True))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def keep(self, state: State, slot: Index) -> None:
        """Writes a state for the gradient kernel, with its keys woven."""
        for half, tile in zip(HALVES, state, strict=True):
            store_woven(tile, self.states_ref, (slot, self.head, self.half * SIDE, half * SIDE), 2)

    def tiles(self, ref: Ref, number: Index, *, keys_first: bool) -> list[Window]:
        """Its tiles of the transposed state, in `[.., Hv, K, V]` or in `[.., Hv, V, K]`."""
        if keys_first:
            return [
                Window(ref, (number, self.head, i * SIDE, self.half * SIDE), (3, 2)) for i in HALVES
            ]
        return [
            Window(ref, (number, self.head, self.half * SIDE, i * SIDE), (2, 3)) for i in HALVES
        ]

    def read(self, ref: Ref, number: Index, *, keys_first: bool) -> State:
        return [
            tile.read().astype(jnp.float32)
            for tile in self.tiles(ref, number, keys_first=keys_first)
        ]

    def write(self, state: State, ref: Ref, number: Index, *, keys_first: bool) -> None:
        for tile, values in zip(self.tiles(ref, number, keys_first=keys_first), state, strict=True):
            tile.write(values)

    def _step(
        self, number: Index, place: Place, state: State, rounded: State | None
    ) -> list[Array]:
        """A careful step rounds the state itself, when it has room for that."""

        def fetch_next() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # What the other slot held has left.
            self._fetch(number + 1, self.tokens.after(place))

        is_crowded = None
        if rounded is None:
            is_crowded = self.shared.is_crowded(number)
            pl.when(is_crowded)(lambda: self._refine(number))
            rounded = [now(x).astype(jnp.bfloat16) for x in state]
        pl.when(self.has_values)(lambda: self._await_values(number, place))
        values = self._values(number)
        step = Step(self.shared, number, state, rounded, values, fetch_next, is_crowded)
        if self.tokens.reverse:
            state, result = step.retreat()
        else:
            state, result = step.advance(with_output=self.what is Yield.OUTPUT)
        plgpu.barrier_arrive(barrier(self.shared.consumed, number))
        if self.what is not None:
            self._yield(number, place, result)
        return list(state)

    def _refine(self, number: Index) -> None:
        has_queries = self.inputs.q is not None
        meet_first_two()  # Both are through with the last remainder.
        pl.when(self.half == 0)(
            lambda: refine(self.settings, self.shared, number, has_queries=has_queries)
        )
        meet_first_two()

    def _await_values(self, number: Index, place: Place) -> None:
        plgpu.barrier_wait(self._arrival(number))

        @pl.when(place.tokens < SIDE)
        def _() -> None:
            clear_rows(self._values(number), place.tokens)
            meet()

    def _yield(self, number: Index, place: Place, result: Array) -> None:
        """A warp overwrites only the columns of the values that it has read itself."""
        tile = self._values(number)
        result = result if self.what is Yield.ERRORS else result.astype(tile.dtype)
        store_tile(tile, result, transpose=True)
        meet(fence=True)

        def copy(ref: Ref, head: Index) -> None:
            lax.cond(
                place.tokens == SIDE,
                lambda: plgpu.copy_smem_to_gmem(tile, window(ref, place.position, head, self.half)),
                lambda: copy_rows(
                    tile, ref, (place.position, head, self.half * SIDE), place.tokens
                ),
            )

        assert self.home is not None
        self.home(copy)

    def _fetch(self, number: Index, place: Place) -> None:
        @pl.when(self.has_values & (place.position < self.tokens.stop))
        def _() -> None:
            source = window(self.inputs.v, place.position, self.head, self.half)
            plgpu.copy_gmem_to_smem(source, self._values(number), self._arrival(number))

    def _values(self, number: Index) -> Ref:
        return self.shared.values.at[self.half, number & 1]

    def _arrival(self, number: Index) -> Ref:
        return self.shared.values_arrived.at[2 * self.half + (number & 1)]
