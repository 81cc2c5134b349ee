"""The steps of `../triton/steps.py` for one consumer's 64 columns of the state, and their ring."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES, KEY_STAGES
from pallas_kernels.delta_rule.scan.hopper.steps import ConsumerStep, State
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.moves import load_tile
from pallas_kernels.mosaic.registers import materialize
from pallas_kernels.mosaic.tiles import remainder, to_bfloat16, widen
from pallas_kernels.mosaic.vectors import columns
from pallas_kernels.mosaic.wgmma import Pair, Transposed, add_matmuls, matmul, overlap
from pallas_kernels.runtime.launch import Index, Ref

_T = TypeVar("_T")
STAGES = 3
ARRIVALS = 7  # The most copies that fill a stage.


class Tile(enum.IntEnum):
    """A chunk's tiles. The first three have a second half."""

    READ = 0
    WRITTEN = 2
    QUERIES = 4
    INVERSE = 6
    SCORES = 7


class ChannelRing(NamedTuple):
    """Shared memory and its barriers."""

    tiles: Ref
    values: Ref
    vectors: Ref  # The halves of each stage's decay, and a last one with the stages' flags.
    arrived: Ref
    borrowed: Ref
    values_arrived: Ref
    prepared: Ref
    consumed: Ref

    @classmethod
    def allocate(cls, dtype: DTypeLike, consumers: int) -> "ChannelRing":
        return cls(
            tiles((STAGES, Tile.SCORES + 1), jnp.bfloat16),
            tiles((2, 2), dtype),
            plgpu.SMEM((2 * STAGES + 1, SIDE), jnp.float32),
            plgpu.Barrier(num_arrivals=ARRIVALS, num_barriers=KEY_STAGES),
            plgpu.Barrier(num_arrivals=3),
            plgpu.Barrier(num_barriers=4),
            plgpu.Barrier(num_barriers=KEY_STAGES),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=KEY_STAGES),
        )

    def tile(self, step: Index, which: int) -> Ref:
        return self.tiles.at[lax.rem(step, STAGES), int(which)]

    def decay(self, step: Index, half: int) -> Ref:
        return self.vectors.at[2 * lax.rem(step, STAGES) + half]

    def flag(self, step: Index) -> Ref:
        return self.vectors.at[2 * STAGES, lax.rem(step, STAGES)]

    def ill_conditioned(self, step: Index) -> Array:
        return self.flag(step)[...] != 0


@dataclass(frozen=True)
class ChannelStep(ConsumerStep):
    ring: ChannelRing
    borrow: Callable[[ConsumerStep, str, int, int], None]  # Remainders wait in global memory.

    def forward_step(self, *, with_output: bool) -> tuple[State, Array | None]:
        reads = [self._read(x) for x in (Tile.READ, Tile.QUERIES)[: 1 + with_output]]

        def meanwhile() -> State:
            state = self._decayed()
            self.fetch_next()
            return state

        (recalled, *out), state = overlap(reads, meanwhile)
        residual = materialize(to_bfloat16(self._values() - recalled))

        def finish(compensated: bool) -> tuple[State, Array | None]:
            inverses = [Tile.INVERSE, *[Tile.QUERIES] * compensated]
            if compensated:
                self.borrow(self, "written", Tile.READ, Tile.QUERIES)
            exact = matmul(*((residual, Transposed(self._tile(x))) for x in inverses))
            errors = materialize(to_bfloat16(exact))
            terms = _terms(exact, errors, Tile.WRITTEN, Tile.READ if compensated else None)
            sums = self._sums(state, terms)
            outputs = [(x, (errors, Transposed(self._tile(Tile.SCORES)))) for x in out]
            if out and self.ill_conditioned is None:  # In a branch, ptxas would serialise this.
                (output,) = add_matmuls(*outputs)
                return add_matmuls(*sums, meanwhile=lambda: self.store(output)), None
            found = add_matmuls(*sums, *outputs)
            return found[: len(HALVES)], found[-1] if out else errors

        return self._either(finish)

    def backward_step(self) -> tuple[State, Array]:
        d_out = load_tile(self.values_ref, transpose=True)
        d_out = d_out if d_out.dtype == jnp.bfloat16 else materialize(to_bfloat16(widen(d_out)))
        pairs = [*self._read(Tile.WRITTEN), (d_out, self._tile(Tile.SCORES))]

        def finish(compensated: bool) -> tuple[State, Array]:
            inverses = [Tile.INVERSE, *[Tile.SCORES] * compensated]
            if compensated:
                d_errors = matmul(*pairs)
                low = self._read(Tile.WRITTEN, [materialize(remainder(x)) for x in self.state])
                (d_errors,) = add_matmuls((d_errors, *low))
                self.borrow(self, "written", Tile.WRITTEN, Tile.SCORES)
                high = self._read(
                    Tile.WRITTEN, [materialize(to_bfloat16(x)) for x in materialize(self.state)]
                )
                (d_errors,), state = add_matmuls((d_errors, *high)), self._decayed()
                self.borrow(self, "read", Tile.WRITTEN, Tile.SCORES)
            else:
                (d_errors,), state = overlap([pairs], self._decayed)
            d_errors = materialize(to_bfloat16(d_errors))
            self.fetch_next()
            exact = matmul(*((d_errors, self._tile(x)) for x in inverses))
            keyed, d_values = materialize(
                (to_bfloat16(-exact), exact.astype(self.values_ref.dtype))
            )
            terms = _terms(-exact, keyed, Tile.READ, Tile.WRITTEN if compensated else None)
            return add_matmuls(*self._sums(state, [(d_out, Tile.QUERIES), *terms])), d_values

        return self._either(finish)

    def _either(self, finish: Callable[[bool], _T]) -> _T:
        if self.ill_conditioned is None:
            return finish(False)
        return lax.cond(self.ill_conditioned, lambda: finish(True), lambda: finish(False))

    def _read(self, which: Tile, state: State | None = None) -> list[Pair]:
        return [(x, Transposed(self._tile(which + i))) for i, x in enumerate(state or self.rounded)]

    def _sums(self, state: State, terms: list[tuple[Array, int]]) -> list[Any]:
        return [(state[i], *((x, self._tile(which + i)) for x, which in terms)) for i in HALVES]

    def _decayed(self) -> State:
        return [
            materialize(x * columns(self.ring.decay(self.number, i)))
            for i, x in enumerate(self.state)
        ]

    def _tile(self, which: int) -> Ref:
        return self.ring.tile(self.number, which)


def _terms(
    exact: Array, rounded: Array, keys: int, low_keys: int | None
) -> list[tuple[Array, int]]:
    """The state's update: left operands, each with the tile that holds its right one."""
    if low_keys is None:
        return [(rounded, keys)]
    low = materialize(remainder(exact))
    return [(rounded, keys), (low, keys), (rounded, low_keys)]
