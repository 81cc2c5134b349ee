"""The scanning warpgroups: the forward step of `delta_rule/steps.py`, for 64 columns of the state.

The transposed state is a tile for each half of the keys. E is found as `T V − T (exp(c) ∘ KS)`, so
that the tensor cores read v straight from shared memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    Place,
    Range,
    Shared,
    Vector,
    barrier,
)
from pallas_kernels.launch import Index, Ref
from pallas_kernels.tiles import ceil_div
from pallas_kernels.warpgroup import (
    SIDE,
    add_products,
    products,
    transposed,
    zeros,
)
from pallas_kernels.warpgroup_moves import clear_rows, copy_rows, store_transposed

State = Sequence[Array]
now = lax.optimization_barrier  # Or LLVM puts the work off, and its operands outlast the registers.


class Scanner(NamedTuple):
    shared: Shared
    tokens: Range
    head: Index
    half: Index  # Of the value columns.
    v_ref: Ref
    has_values: Array | bool  # If not, v is 0.
    out_ref: Ref | None

    def run(self, enter: Callable[[Place], State], leave: Callable[[Place, State], None]) -> None:
        """Scans each piece from the state that `enter` gives, and hands its last one to `leave`."""

        def scan_piece(carry: tuple[Array, Place]) -> tuple[Array, Place]:
            first, piece = carry
            steps = ceil_div(piece.end - piece.position, SIDE)

            def body(i: Array, state: State) -> State:
                return self._step(first + i, Place(piece.position + i * SIDE, piece.end), state)

            leave(piece, lax.fori_loop(0, steps, body, list(enter(piece))))
            return first + steps, self.tokens.piece_at(piece.end)

        if self.has_values is not True:
            for step in range(2):
                self._values(step)[...] = zeros(self.v_ref.dtype)
            plgpu.commit_smem()
        piece = self.tokens.piece_at(self.tokens.begin)
        self._fetch(jnp.int32(0), piece)
        lax.while_loop(
            lambda x: x[1].position < self.tokens.stop, scan_piece, (jnp.int32(0), piece)
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _step(self, step: Index, place: Place, state: State) -> State:
        shared, dtype, values = self.shared, self.v_ref.dtype, self._values(step)
        inverse = transposed(shared.matrix(step, scores=False))
        rounded = [x.astype(dtype) for x in state]

        def read(*, query: bool) -> Array:
            keys = (transposed(shared.key_tile(step, half, query=query)) for half in HALVES)
            factor = Vector.QUERY_READ if query else Vector.KEY_READ
            return products(*zip(rounded, keys, strict=True)) * shared.columns(step, factor)

        plgpu.barrier_wait(barrier(shared.prepared, step))
        predicted = now(read(query=False).astype(dtype))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The other slot's outputs have left.
        self._fetch(step + 1, self.tokens.after(place))
        out = None if self.out_ref is None else now(read(query=True))

        @pl.when(self.has_values)
        def _() -> None:
            plgpu.barrier_wait(self._arrival(step))

            @pl.when(place.tokens < SIDE)
            def _() -> None:
                clear_rows(self._values(step, for_copy=True), place.tokens)
                plgpu.commit_smem()

        errors = products((transposed(values), inverse), (predicted, inverse))
        written = (errors * shared.columns(step, Vector.KEY_WRITE)).astype(dtype)
        written, errors = now((written, errors.astype(dtype)))
        decay = shared.vector(step, Vector.DECAY)[0]
        terms = [
            (now(state[half] * decay), written, shared.key_tile(step, half)) for half in HALVES
        ]
        if out is not None:
            terms.append((out, errors, transposed(shared.matrix(step, scores=True))))
        results = add_products(*terms)
        plgpu.barrier_arrive(barrier(shared.consumed, step))
        if out is not None:
            self._write(step, place, results[-1].astype(dtype))
        return list(results[: len(HALVES)])

    def _write(self, step: Index, place: Place, out: Array) -> None:
        tile, corner = (
            self._values(step, for_copy=True),
            (place.position, self.head, self.half * SIDE),
        )
        plgpu.commit_smem()  # All warps are through with v.
        store_transposed(tile, out)
        plgpu.commit_smem()
        lax.cond(
            place.tokens == SIDE,
            lambda: plgpu.copy_smem_to_gmem(tile, self._window(self.out_ref, place)),
            lambda: copy_rows(tile, self.out_ref, corner, place.tokens),
        )

    def _fetch(self, step: Index, place: Place) -> None:
        @pl.when(self.has_values & (place.position < self.tokens.stop))
        def _() -> None:
            window = self._window(self.v_ref, place)
            plgpu.copy_gmem_to_smem(window, self._values(step, for_copy=True), self._arrival(step))

    def _window(self, ref: Ref, place: Place) -> Ref:
        return ref.at[pl.ds(place.position, SIDE), self.head, pl.ds(self.half * SIDE, SIDE)]

    def _values(self, step: Index, *, for_copy: bool = False) -> Ref:
        return self.shared.values[for_copy].at[self.half, step & 1]

    def _arrival(self, step: Index) -> Ref:
        return self.shared.values_arrived.at[2 * self.half + (step & 1)]
