"""One chunk's step of the forward and of the reverse scan, as in `delta_rule/triton/steps.py`.

E  = T (V − Kr S)                     dV = Tᵀ (Pᵀ dO + Kw dS')
S' = exp(G_last) ∘ S + Kwᵀ E          dS = exp(G_last) ∘ dS' + Qrᵀ dO − Krᵀ dV
O  = Qr S + P E
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tiles import Span, block, load, tile_size
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.kda.prepare import ChannelPrepared
from pallas_kernels.runtime.launch import Index, Ref


class ChannelOperands(NamedTuple):
    """A launch argument: what the steps read."""

    values: Ref  # v in a forward scan, dO in a reverse one.
    prepared: ChannelPrepared

    def step(self, chunk: Chunk, head: Index, columns: Span, in_two_parts: bool) -> "ChannelStep":
        return ChannelStep(*self, chunk, head, columns, in_two_parts)


class ChannelStep(NamedTuple):
    """A chunk, for one block of columns of one value head. States and tokens are transposed."""

    values: Ref
    prepared: ChannelPrepared
    chunk: Chunk
    head: Index
    columns: Span
    in_two_parts: bool

    def advance(self, state: Array) -> tuple[Array, Array]:
        dot = self.chunk.settings.product
        residual = self._values() - dot(state, self._parts("read")[0].T)
        first, *others = (dot(residual, x.T) for x in self._parts("inverse"))
        errors = sum(others, first)
        return self._add(self._decayed(state), errors, *self._parts("written")), errors

    def output(self, state: Array, errors: Array) -> Array:
        dot, prepared = self.chunk.settings.product, self.prepared
        recalled = dot(state, self._tile(prepared.queries).T)
        return recalled + dot(errors, self._tile(prepared.scores).T)

    def retreat(self, d_state: Array) -> tuple[Array, Array]:
        dot, prepared, d_out = self.chunk.settings.product, self.prepared, self._values()
        keys, *remainder = (x.T for x in self._parts("written"))
        d_errors = self._add(dot(d_out, self._tile(prepared.scores)), d_state, keys, *remainder)
        first, *others = (dot(d_errors, x) for x in self._parts("inverse"))
        d_values = sum(others, first)
        d_state = self._decayed(d_state) + dot(d_out, self._tile(prepared.queries))
        return self._add(d_state, -d_values, *self._parts("read")), d_values

    def _add(self, total: Array, x: Array, keys: Array, *remainder: Array) -> Array:
        """`total + x @ keys`. If the keys have a remainder, x gets one too."""
        dot = self.chunk.settings.product
        total += dot(x, keys)
        return total + dot(dot.parts(x)[1], keys) + dot(x, *remainder) if remainder else total

    def _parts(self, name: str) -> list[Array]:
        """A tile of `Rounded`, and its remainder if the chunk may have one."""
        parts = [self._tile(getattr(self.prepared.rounded, name))]
        if self.in_two_parts:
            is_crowded = load(self.prepared.is_crowded, self.chunk.slot, self.head) != 0
            parts.append(self._tile(getattr(self.prepared.remainders, name), is_crowded))
        return parts

    def _tile(self, ref: Ref, where: Array | None = None) -> Array:
        columns = block(0, tile_size(ref.shape[2]), ref.shape[2])
        return load(ref, self.chunk.tokens, self.head, columns, where=where)

    def _values(self) -> Array:
        return load(self.values, self.chunk.tokens, self.head, self.columns).T.astype(jnp.float32)

    def _decayed(self, state: Array) -> Array:
        decay = load(self.prepared.decay, self.chunk.slot, self.head, self.chunk.settings.keys)
        return state * decay[None, :]
