"""The steps of `../triton/steps.py`, for one consumer's 64 columns of the state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.head_gate.hopper.refine import refine
from pallas_kernels.delta_rule.head_gate.hopper.ring import HeadRing, Vector
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.delta_rule.scan.hopper.steps import ConsumerStep, Recurrence, State
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.moves import sync
from pallas_kernels.mosaic.registers import materialize, settle
from pallas_kernels.mosaic.tiles import remainder, to_bfloat16
from pallas_kernels.mosaic.wgmma import Pair, Transposed, add_matmuls, matmul
from pallas_kernels.runtime.launch import Index, Ref


def recurrence(settings: Settings, tokens: Tokens, shared: HeadRing, half: Index) -> Recurrence:
    def refine_once(number: Index) -> None:
        sync(first_two=True)  # Both consumers have finished reading the previous remainder.
        has_queries = tokens.q is not None
        pl.when(half == 0)(lambda: refine(settings, shared, number, has_queries=has_queries))
        sync(first_two=True)

    step = partial(_Step, shared=shared, invariant=settings.invariant)
    return Recurrence(shared, tokens.v, step, refine_once)


@dataclass(frozen=True)
class _Step(ConsumerStep):
    shared: HeadRing
    invariant: bool

    def forward_step(self, *, with_output: bool) -> tuple[State, Array]:
        residual = materialize(
            to_bfloat16(self._read(self.rounded, Vector.KEY_READ) + self._values())
        )
        self.fetch_next()
        out = None
        if with_output:
            # ptxas serialises the matmuls if both read the same registers, so negate. It also does
            # if a step that always carries remainders is settled here.
            state = self.rounded if self.invariant else settle(self.rounded)
            out = materialize(-self._read([-x for x in state], Vector.QUERY_READ))
        errors = self._times_inverse(residual, Transposed)
        written, errors = materialize(
            (self._with_remainder(errors, Vector.KEY_WRITE), to_bfloat16(errors))
        )
        sums = [(self._decayed(half), *((x, self._keys(half)) for x in written)) for half in HALVES]
        if out is None:
            return add_matmuls(*sums), errors
        *state, out = add_matmuls(*sums, (out, (errors, Transposed(self._scores()))))
        return state, out

    def backward_step(self) -> tuple[State, Array]:
        compensated = self.ill_conditioned is not None
        d_errors = settle(self._read(self.rounded, Vector.KEY_WRITE, compensated))
        self.fetch_next()
        d_out = self._values()
        (d_errors,) = add_matmuls((d_errors, (to_bfloat16(d_out), self._scores())))
        d_errors, queried = settle((to_bfloat16(d_errors), self._scaled(d_out, Vector.QUERY_READ)))
        d_values = self._times_inverse(d_errors, lambda ref: ref)
        keyed = self._with_remainder(d_values, Vector.KEY_READ)
        keyed, d_values = settle((keyed, d_values.astype(self.values_ref.dtype)))

        def update(half: int) -> tuple[Array | Pair, ...]:
            decayed, queries = self._decayed(half), self._keys(half, query=True)
            return decayed, (queried, queries), *((x, self._keys(half)) for x in keyed)

        return add_matmuls(*map(update, HALVES)), d_values

    def _read(self, state: State, factor: Vector, with_remainder: bool = False) -> Array:
        keys = [Transposed(self._keys(half, query=factor is Vector.QUERY_READ)) for half in HALVES]
        read = matmul(*zip(state, keys, strict=True))
        for exact, own in zip(self.state, keys, strict=True) if with_remainder else ():
            (read,) = add_matmuls((read, (remainder(materialize(exact)), own)))
        return read * self.shared.columns(self.number, factor)

    def _scaled(self, tile: Array, factor: Vector) -> Array:
        return to_bfloat16(tile * self.shared.columns(self.number, factor))

    def _with_remainder(self, tile: Array, factor: Vector) -> list[Array]:
        """The scaled tile in bfloat16, and in a compensated step its remainder too."""
        exact = tile * self.shared.columns(self.number, factor)
        rounded = to_bfloat16(exact)
        if self.ill_conditioned is None:
            return [rounded]
        if self.invariant and factor is Vector.KEY_WRITE:
            # A good chunk must give the bits that it gives in the plain loop, at a call's start.
            exact *= self.ill_conditioned.astype(exact.dtype)
        return [rounded, remainder(exact)]

    def _decayed(self, half: int) -> Array:
        return materialize(self.state[half] * self.shared.vector(self.number, Vector.DECAY)[0])

    def _keys(self, half: int, *, query: bool = False) -> Ref:
        return self.shared.key_tile(self.number, half, query=query)

    def _times_inverse(self, x: Array, orient: Callable[[Ref], Ref | Transposed]) -> Array:
        product = matmul((x, orient(self.shared.matrix(self.number, scores=False))))
        if self.ill_conditioned is None:
            return product
        more = product, (x, orient(self.shared.remainder))
        return lax.cond(self.ill_conditioned, lambda: add_matmuls(more)[0], lambda: product)

    def _scores(self) -> Ref:
        return self.shared.matrix(self.number, scores=True)
