"""One chunk's step of the forward and of the reverse scan.

    E  = T (V − exp(c) ∘ KS)                         dV = Tᵀ (Pᵀ dO + w ∘ K dS')
    S' = exp(c_last) S + Kᵀ (w ∘ E)                  dS = exp(c_last) dS' + Qᵀ (exp(c) ∘ dO)
    O  = exp(c) ∘ QS + P E                                − Kᵀ (exp(c) ∘ dV)

with `w = exp(c_last − c) ∘ β`. The columns of the state do not mix, so a program keeps a block of
them in registers. Everything is transposed, which makes what a step computes the left operand of
the next product: the only one that the tensor cores take from registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tiles import Span, ceil_div, iota, load
from pallas_kernels.delta_rule.common.chunks import Chunk, Factor, Prepared, decay_matrix
from pallas_kernels.delta_rule.triton.inverse import invert_precisely
from pallas_kernels.runtime.launch import Index, Ref

_FLAGS_AT_ONCE = 128


class Operands(NamedTuple):
    """A launch argument: what the steps read."""

    q: Ref
    k: Ref
    values: Ref  # v in a forward scan, dO in a reverse one.
    prepared: Prepared

    def step(self, chunk: Chunk, head: Index, columns: Span, in_two_parts: bool) -> "Step":
        return Step(self, chunk, head, columns, in_two_parts)


class Step(NamedTuple):
    """A chunk, for one block of columns of one value head."""

    operands: Operands
    chunk: Chunk
    head: Index
    columns: Span
    in_two_parts: bool  # Whether it may be crowded: see `settings.CROWDED`.

    def advance(self, state: Array) -> tuple[Array, Array]:
        """The forward step. Takes Sᵀ, and returns S'ᵀ and Eᵀ."""
        dot, k = self.chunk.settings.product, self._keys(self.operands.k)
        residual = self._values() - dot(state, k.T) * self._factor(Factor.KEY_READ)
        errors = self._times_inverse(residual, transpose=True)
        written = errors * self._factor(Factor.KEY_WRITE)
        return self._add_to_state(state * self._decay(), written, k), errors

    def output(self, state: Array, errors: Array) -> Array:
        """Oᵀ, from Sᵀ and Eᵀ."""
        dot = self.chunk.settings.product
        recalled = dot(state, self._keys(self.operands.q).T) * self._factor(Factor.QUERY_READ)
        return recalled + dot(errors, self._matrix(self.operands.prepared.scores).T)

    def retreat(self, d_state: Array) -> tuple[Array, Array]:
        """The reverse step. Takes dS'ᵀ, and returns dSᵀ and dVᵀ."""
        dot, prepared = self.chunk.settings.product, self.operands.prepared
        q, k, d_out = self._keys(self.operands.q), self._keys(self.operands.k), self._values()
        first, *others = (
            dot(x, k.T) for x in (dot.parts(d_state) if self.in_two_parts else [d_state])
        )
        d_errors = sum(others, first) * self._factor(Factor.KEY_WRITE)
        d_errors += dot(d_out, self._matrix(prepared.scores))
        d_values = self._times_inverse(d_errors, transpose=False)
        d_state = d_state * self._decay() + dot(d_out * self._factor(Factor.QUERY_READ), q)
        return self._add_to_state(d_state, d_values * -self._factor(Factor.KEY_READ), k), d_values

    def _times_inverse(self, x: Array, *, transpose: bool) -> Array:
        dot, prepared = self.chunk.settings.product, self.operands.prepared
        parts: Any = [self._matrix(prepared.inverse)]
        if self.in_two_parts:
            parts = lax.cond(
                load(prepared.is_crowded, self.chunk.slot, self.head) != 0,
                lambda: dot.parts(invert_precisely(self._lower_gram())),
                lambda: (parts[0], jnp.zeros_like(parts[0])),
            )
        first, *others = (dot(x, part.T if transpose else part) for part in parts)
        return sum(others, first)

    def _lower_gram(self) -> Array:
        """Recomputes `strict_lower(KKᵀ ∘ G ∘ βᵀ)`, of which T is the inverse with I added."""
        k = self._keys(self.operands.k)
        c, beta, key_scale = (
            self.chunk.factor(self.operands.prepared.factors, self.head, x)
            for x in (Factor.LOG_DECAY, Factor.BETA, Factor.KEY_SCALE)
        )
        weights = decay_matrix(c) * (beta * key_scale)[None, :] * key_scale[:, None]
        is_below = iota(weights.shape, 0) > iota(weights.shape, 1)
        return jnp.where(is_below, self.chunk.settings.product(k, k.T) * weights, 0.0)

    def _add_to_state(self, state: Array, x: Array, k: Array) -> Array:
        dot = self.chunk.settings.product
        state += dot(x, k)
        # Beside float16 keys, x is rounded to float16, which is fine enough.
        return (
            state + dot(dot.parts(x)[1], k) if self.in_two_parts and k.dtype == dot.dtype else state
        )

    def _values(self) -> Array:
        tile = load(self.operands.values, self.chunk.tokens, self.head, self.columns)
        return tile.T.astype(jnp.float32)

    def _keys(self, ref: Ref) -> Array:
        return self.chunk.keys(ref, self.chunk.settings.key_head(self.head))

    def _matrix(self, ref: Ref) -> Array:
        return load(ref, self.chunk.tokens, self.head, self.chunk.whole)

    def _factor(self, factor: Factor) -> Array:
        return self.chunk.factor(self.operands.prepared.factors, self.head, factor)[None, :]

    def _decay(self) -> Array:
        return self.operands.prepared.decay[self.chunk.slot, self.head]


def take_steps(
    operands: Any,
    head: Index,
    columns: Span,
    chunk_at: Callable[[Array], Chunk],
    count: Index,
    take: Callable[[Any, Array], Array],
    state: Array,
) -> Array:
    """Folds `take` over `count` chunks, in two parts from the first crowded one on.

    `operands` are `Operands`, or their like for a decay per channel.
    These are two loops, since a branch in one would keep Triton from prefetching the next chunk.
    """

    def step(i: Array, state: Array, *, in_two_parts: bool = False) -> Array:
        return take(operands.step(chunk_at(i), head, columns, in_two_parts), state)

    flags = operands.prepared.is_crowded
    if flags is None:
        return lax.fori_loop(0, count, step, state)

    def search(block: Array, found: Array) -> Array:
        steps = jnp.minimum(block * _FLAGS_AT_ONCE + iota((_FLAGS_AT_ONCE,), 0), count - 1)
        return jnp.min(
            jnp.where(flags[chunk_at(steps).slot, head] != 0, jnp.minimum(steps, found), found)
        )

    plain = lax.fori_loop(0, ceil_div(count, _FLAGS_AT_ONCE), search, jnp.int32(count))
    # Triton fetches nothing early in a `while`, and so needs no more shared memory for it.
    return lax.while_loop(
        lambda carry: count - carry[0] > 0,  # Pallas would turn `<` into a `for`.
        lambda carry: (carry[0] + 1, step(*carry, in_two_parts=True)),
        (plain, lax.fori_loop(0, plain, step, state)),
    )[1]
