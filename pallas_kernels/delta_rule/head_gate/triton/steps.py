"""One chunk's step of the forward and of the reverse scan.

    E  = T (V − exp(c) ∘ KS)                         dV = Tᵀ (Pᵀ dO + w ∘ K dS')
    S' = exp(c_last) S + Kᵀ (w ∘ E)                  dS = exp(c_last) dS' + Qᵀ (exp(c) ∘ dO)
    O  = exp(c) ∘ QS + P E                                − Kᵀ (exp(c) ∘ dV)

with `w = exp(c_last − c) ∘ β`.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tiles import iota, load
from pallas_kernels.delta_rule.head_gate.triton.prepared import Factor, decay_matrix
from pallas_kernels.delta_rule.scan.triton.inverse import invert_precisely
from pallas_kernels.delta_rule.scan.triton.steps import Step
from pallas_kernels.runtime.interpreter import unfused
from pallas_kernels.runtime.launch import Ref


class HeadStep(Step):
    def forward_step(self, state: Array) -> tuple[Array, Array]:
        dot, k = self.chunk.settings.matmul, self._keys(self.operands.k)
        residual = self._values() - unfused(dot(state, k.T) * self._factor(Factor.KEY_READ))
        errors = self._times_inverse(residual, transpose=True)
        written = errors * self._factor(Factor.KEY_WRITE)
        return self._add_to_state(unfused(state * self._decay()), written, k), errors

    def output(self, state: Array, errors: Array) -> Array:
        dot = self.chunk.settings.matmul
        recalled = dot(state, self._keys(self.operands.q).T) * self._factor(Factor.QUERY_READ)
        return unfused(recalled) + dot(errors, self._matrix(self.operands.prepared.scores).T)

    def backward_step(self, d_state: Array) -> tuple[Array, Array]:
        dot, prepared = self.chunk.settings.matmul, self.operands.prepared
        q, k, d_out = self._keys(self.operands.q), self._keys(self.operands.k), self._values()
        first, *others = (
            dot(x, k.T) for x in (dot.with_remainder(d_state) if self.compensated else [d_state])
        )
        d_errors = sum(others, first) * self._factor(Factor.KEY_WRITE)
        d_errors += dot(d_out, self._matrix(prepared.scores))
        d_values = self._times_inverse(d_errors, transpose=False)
        d_state = d_state * self._decay() + dot(d_out * self._factor(Factor.QUERY_READ), q)
        return self._add_to_state(d_state, d_values * -self._factor(Factor.KEY_READ), k), d_values

    def _times_inverse(self, x: Array, *, transpose: bool) -> Array:
        dot, prepared = self.chunk.settings.matmul, self.operands.prepared
        parts = [self._matrix(prepared.inverse)]
        if prepared.remainder is not None:
            parts.append(self._matrix(prepared.remainder))
        elif self.compensated:
            parts = lax.cond(
                load(prepared.ill_conditioned, self.chunk.entry, self.head) != 0,
                lambda: dot.with_remainder(invert_precisely(self._lower_gram())),
                lambda: (parts[0], jnp.zeros_like(parts[0])),
            )
        first, *others = (dot(x, part.T if transpose else part) for part in parts)
        return sum(others, first)

    def _lower_gram(self) -> Array:
        """Recomputes `strict_lower(KKᵀ ∘ G ∘ βᵀ)`, of which T is the inverse with I added."""
        k = self._keys(self.operands.k)
        c, beta, key_scale = (
            x.load(self.operands.prepared.factors, self.chunk, self.head)
            for x in (Factor.LOG_DECAY, Factor.BETA, Factor.KEY_SCALE)
        )
        weights = decay_matrix(c) * (beta * key_scale)[None, :] * key_scale[:, None]
        is_below = iota(weights.shape, 0) > iota(weights.shape, 1)
        return jnp.where(is_below, self.chunk.settings.matmul(k, k.T) * weights, 0.0)

    def _add_to_state(self, state: Array, x: Array, k: Array) -> Array:
        dot = self.chunk.settings.matmul
        state += dot(x, k)
        # Beside float16 keys, x is rounded to float16, which is fine enough.
        is_needed = self.compensated and k.dtype == dot.dtype
        return state + dot(dot.with_remainder(x)[1], k) if is_needed else state

    def _keys(self, ref: Ref) -> Array:
        return self.chunk.keys(ref, self.chunk.settings.key_head(self.head))

    def _matrix(self, ref: Ref) -> Array:
        return load(ref, self.chunk.tokens, self.head, self.chunk.whole)

    def _factor(self, factor: Factor) -> Array:
        return factor.load(self.operands.prepared.factors, self.chunk, self.head)[None, :]

    def _decay(self) -> Array:
        return self.operands.prepared.decay[self.chunk.entry, self.head]
