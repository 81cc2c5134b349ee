"""The steps of `kda/steps.py` for one warpgroup's 64 columns of the state, and what they read."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.hopper.pipeline import HALVES, KEY_SLOTS
from pallas_kernels.delta_rule.hopper.steps import State
from pallas_kernels.mosaic.moves import load_tile
from pallas_kernels.mosaic.products import Pair, Transposed, add_products, overlap, products
from pallas_kernels.mosaic.tiles import SIDE, columns, now, remainder, tiles, to_bfloat16, widen
from pallas_kernels.runtime.launch import Index, Ref

SLOTS = 3


class Tile(enum.IntEnum):
    """A chunk's tiles. The first three have a second half."""

    READ = 0
    WRITTEN = 2
    QUERIES = 4
    INVERSE = 6
    SCORES = 7


class Ring(NamedTuple):
    """Shared memory and its barriers, with those of `pipeline.Shared` that a scanner uses."""

    tiles: Ref
    values: Ref
    vectors: Ref  # The halves of each slot's decay, and a last one with the slots' crowded flags.
    arrived: Ref
    borrowed: Ref
    values_arrived: Ref
    prepared: Ref
    consumed: Ref

    @classmethod
    def allocate(cls, dtype: Any, copies: int, scanners: int) -> "Ring":
        return cls(
            tiles((SLOTS, Tile.SCORES + 1), jnp.bfloat16),
            tiles((2, 2), dtype),
            plgpu.SMEM((2 * SLOTS + 1, SIDE), jnp.float32),
            plgpu.Barrier(num_arrivals=copies, num_barriers=KEY_SLOTS),
            plgpu.Barrier(num_arrivals=3),
            plgpu.Barrier(num_barriers=4),
            plgpu.Barrier(num_barriers=KEY_SLOTS),
            plgpu.Barrier(num_arrivals=scanners, num_barriers=KEY_SLOTS),
        )

    def tile(self, step: Index, which: int) -> Ref:
        return self.tiles.at[lax.rem(step, SLOTS), int(which)]

    def decay(self, step: Index, half: int) -> Ref:
        return self.vectors.at[2 * lax.rem(step, SLOTS) + half]

    def flag(self, step: Index) -> Ref:
        return self.vectors.at[2 * SLOTS, lax.rem(step, SLOTS)]

    def is_crowded(self, step: Index) -> Array:
        return self.flag(step)[...] != 0


class RingStep(NamedTuple):
    """The fields are those of `ScannerStep`, and a function that fetches remainders."""

    ring: Ring
    number: Index
    state: State
    rounded: State
    values_ref: Ref
    fetch_next: Callable[[], None]
    is_crowded: Array | None
    borrow: Callable[[str, int, int], None]

    def advance(self, *, with_output: bool) -> tuple[State, Array]:
        """The forward step. Returns S'ᵀ, and Oᵀ if `with_output` or else Eᵀ."""
        reads = [self._read(x) for x in (Tile.READ, Tile.QUERIES)[: 1 + with_output]]
        (recalled, *out), state = overlap(reads, self._decayed)
        residual = now(to_bfloat16(self._values() - recalled))
        self.fetch_next()

        def finish(in_two_parts: bool) -> tuple[State, Array]:
            inverses = [Tile.INVERSE, *[Tile.QUERIES] * in_two_parts]
            if in_two_parts:
                self.borrow("written", Tile.READ, Tile.QUERIES)
            exact = products(*((residual, Transposed(self._tile(x))) for x in inverses))
            errors = now(to_bfloat16(exact))
            terms = _terms(exact, errors, Tile.WRITTEN, Tile.READ if in_two_parts else None)
            sums = self._sums(state, terms)
            sums += [(x, (errors, Transposed(self._tile(Tile.SCORES)))) for x in out]
            found = add_products(*sums)
            return found[: len(HALVES)], found[-1] if out else errors

        return self._either(finish)

    def retreat(self) -> tuple[State, Array]:
        """The reverse step. Returns dSᵀ and dVᵀ."""
        d_out = load_tile(self.values_ref, transpose=True)
        d_out = d_out if d_out.dtype == jnp.bfloat16 else now(to_bfloat16(widen(d_out)))
        pairs = [*self._read(Tile.WRITTEN), (d_out, self._tile(Tile.SCORES))]

        def finish(in_two_parts: bool) -> tuple[State, Array]:
            inverses = [Tile.INVERSE, *[Tile.SCORES] * in_two_parts]
            if in_two_parts:
                d_errors = products(*pairs)
                low = self._read(Tile.WRITTEN, [now(remainder(x)) for x in self.state])
                (d_errors,) = add_products((d_errors, *low))
                self.borrow("written", Tile.WRITTEN, Tile.SCORES)
                high = self._read(Tile.WRITTEN, [now(to_bfloat16(x)) for x in now(self.state)])
                (d_errors,), state = add_products((d_errors, *high)), self._decayed()
                self.borrow("read", Tile.WRITTEN, Tile.SCORES)
            else:
                (d_errors,), state = overlap([pairs], self._decayed)
            d_errors = now(to_bfloat16(d_errors))
            self.fetch_next()
            exact = products(*((d_errors, self._tile(x)) for x in inverses))
            keyed, d_values = now((to_bfloat16(-exact), exact.astype(self.values_ref.dtype)))
            terms = _terms(-exact, keyed, Tile.READ, Tile.WRITTEN if in_two_parts else None)
            return add_products(*self._sums(state, [(d_out, Tile.QUERIES), *terms])), d_values

        return self._either(finish)

    def _either(self, finish: Callable[[bool], Any]) -> Any:
        if self.is_crowded is None:
            return finish(False)
        return lax.cond(self.is_crowded, lambda: finish(True), lambda: finish(False))

    def _read(self, which: Tile, state: State | None = None) -> list[Pair]:
        return [(x, Transposed(self._tile(which + i))) for i, x in enumerate(state or self.rounded)]

    def _sums(self, state: State, terms: list[tuple[Array, int]]) -> list[Any]:
        return [(state[i], *((x, self._tile(which + i)) for x, which in terms)) for i in HALVES]

    def _decayed(self) -> State:
        return [now(x * columns(self.ring.decay(self.number, i))) for i, x in enumerate(self.state)]

    def _values(self) -> Array:
        return widen(load_tile(self.values_ref, transpose=True))

    def _tile(self, which: int) -> Ref:
        return self.ring.tile(self.number, which)


def _terms(exact: Array, rounded: Array, keys: int, low_keys: int | None) -> list[Any]:
    """What is summed into the state: left factors, each with the place of its right one."""
    if low_keys is None:
        return [(rounded, keys)]
    low = now(remainder(exact))
    return [(rounded, keys), (low, keys), (rounded, low_keys)]
