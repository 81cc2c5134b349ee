"""Splits the decay from token j to token i into a factor for each, so that no factor overflows.

Any anchor a gives `exp(G[i] − G[j]) = exp(G[i] − a) · exp(a − G[j])`, and both factors are at most
1 if a lies between the two. So the chunk is halved again and again. Each *level* has an anchor in
the middle of each of its blocks, and covers the pairs that lie on either side of one. The last
level covers all pairs within its blocks, so one factor grows there. It comes as soon as that factor
stays in range: at once for most gates, and at blocks of 8 for any.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tiles import Product, Span, block, iota, load_float
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.gates import Activation, read_gate
from pallas_kernels.delta_rule.common.settings import NORM_EPSILON
from pallas_kernels.runtime.launch import Index

LOWEST_GATE = -20.0
"""g is clamped here. That leaves 2e-9 of a state, and four such gates are in float32's range."""

RANGE = 87.0
"""The most that half a block of the last level may decay, in base 2, if it is longer than 4."""

_Carry = TypeVar("_Carry")
_LAST_BLOCK = 8
SHIFT = 14.0  # Centres the last level's factors, which go from 2⁻¹¹⁵ to 2⁸⁷, in that range.


class Level(NamedTuple):
    """Its pairs `[i, j]`, and each token's factor as the later and as the earlier of a pair."""

    pairs: Array
    later: Array
    earlier: Array


class Decay(NamedTuple):
    """A chunk's gates for a block of channels, in base 2.

    Each exponent is a sum of its own gates, by a product with a mask. A difference of running sums
    would lose the small gates after a large one. 16-bit inputs take their gates as float16.
    """

    gates: Array
    dot: Product
    zero: Index  # Depends on the block, or the masks would be hoisted out of its loop and spill.

    @classmethod
    def of(cls, g: Array, chunk: Chunk, channels: Span) -> "Decay":
        dot = Product.F16 if chunk.settings.product is Product.BF16 else chunk.settings.product
        g = jnp.where(g < LOWEST_GATE, LOWEST_GATE, g)  # Unlike `maximum`, this keeps a NaN.
        g = jnp.where(chunk.tokens.exists()[:, None], g, 0.0)
        zero = (chunk.position + chunk.settings.key_tile - channels.start) >> 31
        return cls((g * math.log2(math.e)).astype(dot.dtype), dot, zero)

    def from_start(self) -> Array:
        return jnp.exp2(self._between(0))

    def to_end(self) -> Array:
        return jnp.exp2(self._between(len(self.gates)))

    def whole(self) -> Array:
        return jnp.exp2(jnp.sum(self.gates.astype(jnp.float32), axis=0))

    def fold(self, visit: Callable[[Level, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Runs over the levels, from the largest blocks."""

        def look(half: Array) -> tuple[Array, Array]:
            i, _ = self._indices()
            return half, self._between((i & -2 * half) + half)

        def is_too_far(state: Any) -> Array:
            (half, exponents), _ = state
            return (half > _LAST_BLOCK // 2) & (jnp.min(exponents) < -RANGE)

        def across(state: Any) -> Any:
            ((half, exponents), carry), (i, j) = state, self._indices()
            factors, pairs = jnp.exp2(exponents), (i > j) & (i ^ j >= half) & (i ^ j < 2 * half)
            carry = visit(Level(pairs, factors, factors), carry)
            return look(half >> 1), carry

        first = look(len(self.gates) // 2 + self.zero), carry
        ((half, exponents), carry), (i, j) = (
            lax.while_loop(is_too_far, across, first),
            self._indices(),
        )
        exponents = jnp.where(iota(exponents.shape, 0) & half == 0, -exponents, exponents) + SHIFT
        pairs = (i >= j) & (i ^ j < 2 * half)
        return visit(Level(pairs, jnp.exp2(exponents), jnp.exp2(-exponents)), carry)

    def _between(self, anchor: Index) -> Array:
        """The sum of the gates between each token and the boundary before token `anchor`."""
        i, t = self._indices()
        return self.dot(
            jnp.where((t <= i) != (t < anchor), jnp.ones((), self.gates.dtype), 0), self.gates
        )

    def _indices(self) -> tuple[Array, Array]:
        shape = (len(self.gates),) * 2
        return iota(shape, 0) + self.zero, iota(shape, 1)


class Channels(NamedTuple):
    """A block of a chunk's channels. q and k are in float32, as they lie in memory."""

    span: Span
    q: Array
    k: Array
    gate: Activation
    decay: Decay

    @classmethod
    def read(cls, tokens: Tokens, chunk: Chunk, head: Index, index: Index, size: int) -> "Channels":
        settings = chunk.settings
        span = block(index, size, settings.key_size)
        q, k = (load_float(x, chunk.tokens, settings.key_head(head), span) for x in tokens[:2])
        gate = read_gate(tokens, settings.lower_bound, chunk.tokens, head, span)
        return cls(span, q, k, gate, Decay.of(gate.value, chunk, span))


class RowFactors(NamedTuple):
    """A number for each token of a chunk."""

    query: Array  # The scale, over the query's norm.
    key: Array  # 1, over the key's norm.
    beta: Array
    query_squares: Array
    key_squares: Array

    @classmethod
    def read(cls, tokens: Tokens, chunk: Chunk, head: Index) -> "RowFactors":
        settings = chunk.settings
        q, k = (chunk.keys(x, settings.key_head(head)).astype(jnp.float32) for x in tokens[:2])
        squares = jnp.sum(q * q, axis=1), jnp.sum(k * k, axis=1)
        query, key = (
            lax.rsqrt(x + NORM_EPSILON) if settings.normalize else jnp.ones_like(x) for x in squares
        )
        beta = load_float(tokens.beta, chunk.tokens, head)
        return cls(query * settings.scale, key, beta, *squares)
