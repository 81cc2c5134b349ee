"""One chunk's step of the forward and of the reverse scan.

E  = T (V − Kr S)                     dV = Tᵀ (Pᵀ dO + Kw dS')
S' = exp(G_last) ∘ S + Kwᵀ E          dS = exp(G_last) ∘ dS' + Qrᵀ dO − Krᵀ dV
O  = Qr S + P E
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tiles import block, iota, load, tile_size
from pallas_kernels.delta_rule.channel_gate.buffers import ChannelPrepared
from pallas_kernels.delta_rule.scan.triton.steps import Operands, Step
from pallas_kernels.runtime.interpreter import unfused
from pallas_kernels.runtime.launch import Ref


def channel_operands(values: Array, prepared: ChannelPrepared) -> Operands:
    return Operands(ChannelStep, q=None, k=None, values=values, prepared=prepared)


class ChannelStep(Step):
    @property
    def prepared(self) -> ChannelPrepared:
        return self.operands.prepared

    def forward_step(self, state: Array) -> tuple[Array, Array]:
        dot = self.chunk.settings.matmul
        residual = self._values() - dot(state, self._with_remainder("read")[0].T)
        first, *others = (dot(residual, x.T) for x in self._with_remainder("inverse"))
        errors, decayed = sum(others, first), unfused(self._decayed(state))
        return self._add(decayed, errors, *self._with_remainder("written")), errors

    def output(self, state: Array, errors: Array) -> Array:
        dot, prepared = self.chunk.settings.matmul, self.prepared
        recalled = dot(state, self._tile(prepared.queries).T)
        return recalled + dot(errors, self._scores().T)

    def backward_step(self, d_state: Array) -> tuple[Array, Array]:
        dot, prepared, d_out = self.chunk.settings.matmul, self.prepared, self._values()
        keys, *remainder = (x.T for x in self._with_remainder("written"))
        d_errors = self._add(dot(d_out, self._scores()), d_state, keys, *remainder)
        first, *others = (dot(d_errors, x) for x in self._with_remainder("inverse"))
        d_values = sum(others, first)
        d_state = self._decayed(d_state) + dot(d_out, self._tile(prepared.queries))
        return self._add(d_state, -d_values, *self._with_remainder("read")), d_values

    def _add(self, total: Array, x: Array, keys: Array, *remainder: Array) -> Array:
        """`total + x @ keys`. If the keys have a remainder, x gets one too."""
        dot = self.chunk.settings.matmul
        total += dot(x, keys)
        return (
            total + dot(dot.with_remainder(x)[1], keys) + dot(x, *remainder) if remainder else total
        )

    def _with_remainder(self, name: str) -> list[Array]:
        """A tile of `Rounded`, and its remainder if the chunk may have one."""
        parts = [self._tile(getattr(self.prepared.rounded, name))]
        if name == "inverse" and self.prepared.scores is None:
            below = _below_diagonal(parts[0])
            parts = [jnp.where(below > 0, parts[0].T, (below == 0).astype(parts[0].dtype))]
        if self.compensated:
            ill_conditioned = load(self.prepared.ill_conditioned, self.chunk.entry, self.head) != 0
            parts.append(self._tile(getattr(self.prepared.remainders, name), ill_conditioned))
        return parts

    def _scores(self) -> Array:
        if self.prepared.scores is not None:
            return self._tile(self.prepared.scores)
        both = self._tile(self.prepared.rounded.inverse)
        return jnp.where(_below_diagonal(both) >= 0, both, 0)

    def _tile(self, ref: Ref, where: Array | None = None) -> Array:
        columns = block(0, tile_size(ref.shape[2]), ref.shape[2])
        return load(ref, self.chunk.tokens, self.head, columns, where=where)

    def _decayed(self, state: Array) -> Array:
        decay = load(self.prepared.decay, self.chunk.entry, self.head, self.chunk.settings.keys)
        return state * decay[None, :]


def _below_diagonal(tile: Array) -> Array:
    return iota(tile.shape, 0) - iota(tile.shape, 1)
