"""The steps of `triton/steps.py`, for one warpgroup's 64 columns of the state.

The transposed state is a tile for each half of the keys. The order of the work keeps a thread's
live values within its registers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from pallas_kernels.delta_rule.hopper.pipeline import HALVES, Shared, Vector
from pallas_kernels.mosaic.moves import load_tile
from pallas_kernels.mosaic.products import Transposed, add_products, products
from pallas_kernels.mosaic.tiles import now, remainder, to_bfloat16, widen
from pallas_kernels.runtime.launch import Index, Ref

State = Sequence[Array]


class ScannerStep(NamedTuple):
    shared: Shared
    number: Index
    state: State
    rounded: State  # The same in bfloat16.
    values_ref: Ref  # V or dO.
    fetch_next: Callable[[], None]
    is_crowded: Array | None  # See `settings.CROWDED`. None in a plain step, which knows it is not.

    def advance(self, *, with_output: bool) -> tuple[State, Array]:
        """The forward step. Returns S'ᵀ, and Oᵀ if `with_output` or else Eᵀ."""
        residual = now(to_bfloat16(self._read(self.rounded, Vector.KEY_READ) + self._values()))
        self.fetch_next()
        out = None
        if with_output:
            # ptxas serialises the products if both read the same registers, so negate.
            out = now(-self._read([-x for x in self.rounded], Vector.QUERY_READ))
        errors = self._times_inverse(residual, Transposed)
        written, errors = now((self._parts(errors, Vector.KEY_WRITE), to_bfloat16(errors)))
        sums = [(self._decayed(half), *((x, self._keys(half)) for x in written)) for half in HALVES]
        if out is None:
            return add_products(*sums), errors
        *state, out = add_products(*sums, (out, (errors, Transposed(self._scores()))))
        return state, out

    def retreat(self) -> tuple[State, Array]:
        """The reverse step. Returns dSᵀ and dVᵀ."""
        d_errors = now(
            self._read(self.rounded, Vector.KEY_WRITE, with_remainder=self.is_crowded is not None)
        )
        self.fetch_next()
        d_out = self._values()
        (d_errors,) = add_products((d_errors, (to_bfloat16(d_out), self._scores())))
        d_errors, queried = now((to_bfloat16(d_errors), self._scaled(d_out, Vector.QUERY_READ)))
        d_values = self._times_inverse(d_errors, lambda ref: ref)
        keyed = self._parts(d_values, Vector.KEY_READ)
        keyed, d_values = now((keyed, d_values.astype(self.values_ref.dtype)))
        sums = (
            (
                self._decayed(half),
                (queried, self._keys(half, query=True)),
                *((x, self._keys(half)) for x in keyed),
            )
            for half in HALVES
        )
        return add_products(*sums), d_values

    def _read(self, state: State, factor: Vector, with_remainder: bool = False) -> Array:
        keys = [Transposed(self._keys(half, query=factor is Vector.QUERY_READ)) for half in HALVES]
        read = products(*zip(state, keys, strict=True))
        for exact, own in zip(self.state, keys, strict=True) if with_remainder else ():
            (read,) = add_products((read, (remainder(now(exact)), own)))
        return read * self.shared.columns(self.number, factor)

    def _values(self) -> Array:
        return widen(load_tile(self.values_ref, transpose=True))

    def _scaled(self, tile: Array, factor: Vector) -> Array:
        return to_bfloat16(tile * self.shared.columns(self.number, factor))

    def _parts(self, tile: Array, factor: Vector) -> list[Array]:
        """Returns the scaled tile in bfloat16, and for a crowded chunk its remainder too."""
        exact = tile * self.shared.columns(self.number, factor)
        return [to_bfloat16(exact), *([] if self.is_crowded is None else [remainder(exact)])]

    def _decayed(self, half: int) -> Array:
        return now(self.state[half] * self.shared.vector(self.number, Vector.DECAY)[0])

    def _keys(self, half: int, *, query: bool = False) -> Ref:
        return self.shared.key_tile(self.number, half, query=query)

    def _times_inverse(self, x: Array, turn: Callable[[Ref], Any]) -> Array:
        product = products((x, turn(self.shared.matrix(self.number, scores=False))))
        if self.is_crowded is None:
            return product
        more = product, (x, turn(self.shared.remainder))
        return lax.cond(self.is_crowded, lambda: add_products(more)[0], lambda: product)

    def _scores(self) -> Ref:
        return self.shared.matrix(self.number, scores=True)
