"""The scanning warpgroups: their walk through a range, and what they fetch and write on the way."""

from collections.abc import Callable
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
from pallas_kernels.warpgroup import SIDE, now, seldom, zero_vector
from pallas_kernels.warpgroup_moves import (
    Window,
    clear_rows,
    copy_rows,
    meet,
    meet_first_two,
    store_tile,
    store_woven,
)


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
    crowded_ref: Ref | None = None  # As in `Written`.

    def run(self, enter: Callable[[Place], State], leave: Callable[[Place, State], None]) -> None:
        """Scans each piece from the state that `enter` gives, and hands its last one to `leave`."""

        def scan_piece(carry: tuple[Array, Place]) -> tuple[Array, Place]:
            first, piece = carry
            steps = ceil_div(piece.end - piece.start, SIDE)

            def body(i: Array, state: State) -> State:
                place = piece._replace(position=piece.position + i * self.tokens.stride)
                return self._step(first + i, place, state, is_inside=i > 0)

            leave(piece, lax.fori_loop(0, steps, body, list(enter(piece))))
            return first + steps, self.tokens.piece_at(piece.end)

        if self.has_values is not True:
            for step in range(2):
                clear_rows(self._values(step), 0)
            meet(fence=True)
        piece = self.tokens.piece_at(self.tokens.begin)
        self._fetch(jnp.int32(0), piece)
        lax.while_loop(
            lambda x: x[1].position < self.tokens.stop, scan_piece, (jnp.int32(0), piece)
        )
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

    def _step(self, number: Index, place: Place, state: State, *, is_inside: Array) -> State:
        def fetch_next() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # What the other slot held has left.
            self._fetch(number + 1, self.tokens.after(place))

        rounded = [x.astype(jnp.bfloat16) for x in state]
        if self.states_ref is not None:
            slot = div(place.position, SIDE) + self.tokens.reverse
            pl.when(is_inside)(lambda: self.keep(rounded, slot))
        plgpu.barrier_wait(barrier(self.shared.prepared, number))
        pl.when(self.has_values)(lambda: self._await_values(number, place))

        def take_step(is_crowded: bool) -> tuple[State, Array]:
            own = rounded
            if is_crowded:
                seldom(lambda: self._refine(number))
                own = [now(x).astype(jnp.bfloat16) for x in state]  # Not held meanwhile.
            values = self._values(number)
            step = Step(self.shared, number, state, own, values, fetch_next, is_crowded)
            if self.tokens.reverse:
                return step.retreat()
            return step.advance(with_output=self.what is Yield.OUTPUT)

        is_crowded = self.shared.is_crowded(number)
        state, result = lax.cond(is_crowded, lambda: take_step(True), lambda: take_step(False))
        plgpu.barrier_arrive(barrier(self.shared.consumed, number))
        if self.crowded_ref is not None:
            flags = zero_vector() + is_crowded.astype(jnp.float32)
            Window(self.crowded_ref, (place.position, self.head), (0,)).write(flags, 1 - self.half)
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
