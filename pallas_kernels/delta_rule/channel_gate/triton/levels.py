"""A block of a chunk's channels, and its decay's factors at each level of `../levels.py`."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import Span, iota, load, load_float, pick, store
from pallas_kernels.delta_rule.channel_gate.levels import CAUSAL_SHIFT, LOWEST_GATE, RANGE, SHIFT
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON, nan_if_growing
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

START, END, _FIRST_LEVEL = range(3)
"""The numbers of `anchor_masks`."""

_Carry = TypeVar("_Carry")
_LAST_BLOCK = 8


class Level(NamedTuple):
    """Its pairs `[i, j]`, and each token's factor as the later and as the earlier of a pair."""

    pairs: Array
    later: Array
    earlier: Array


class Decay(NamedTuple):
    """A chunk's gates for a block of channels, in base 2.

    Each exponent is a sum of its own gates, by a matmul with a mask. A difference of running sums
    would lose the small gates after a large one. 16-bit inputs take their gates as float16.
    """

    gates: Array
    dot: Matmul
    masks: Ref

    @classmethod
    def of(cls, g: Array, chunk: Chunk, masks: Ref) -> "Decay":
        dot = _gate_matmul(chunk.settings)
        g = jnp.where(g < LOWEST_GATE, LOWEST_GATE, g)  # Unlike `maximum`, this keeps a NaN.
        g = jnp.where(chunk.tokens.exists()[:, None], nan_if_growing(g, g), 0.0)
        return cls((g * math.log2(math.e)).astype(dot.dtype), dot, masks)

    def from_start(self) -> Array:
        return jnp.exp2(self._between(START))

    def to_end(self) -> Array:
        return jnp.exp2(self._between(END))

    def whole(self) -> Array:
        return jnp.exp2(jnp.sum(self.gates.astype(jnp.float32), axis=0))

    def fold(
        self, visit: Callable[[Level, _Carry], _Carry], carry: _Carry, *, causal: bool = False
    ) -> _Carry:
        """Runs over the levels, from the largest blocks."""
        size = len(self.gates)

        def take_level(state: tuple[Array, Array, _Carry]) -> tuple[Array, Array, _Carry]:
            number, half, carry = state
            if causal:
                is_last = half <= _LAST_BLOCK // 2
                exponents = self._between(pick(is_last, number + 1, number))
                signed = exponents + CAUSAL_SHIFT
            else:
                exponents = self._between(number)
                is_last = (half <= _LAST_BLOCK // 2) | ~(jnp.min(exponents) < -RANGE)
                is_early = iota(exponents.shape, 0) & half == 0
                signed = jnp.where(is_early, -exponents, exponents) + SHIFT
            later, earlier = (jnp.exp2(jnp.where(is_last, x, exponents)) for x in (signed, -signed))
            i, j = iota((size, size), 0), iota((size, size), 1)
            pairs = (i >= j) & (i ^ j < 2 * half) & (i ^ j >= pick(is_last, 0, half))
            carry = visit(Level(pairs, later, earlier), carry)
            return number + 1, pick(is_last, 0, half >> 1), carry

        first = jnp.int32(_FIRST_LEVEL), jnp.int32(size // 2), carry
        return lax.while_loop(lambda state: state[1] > 0, take_level, first)[2]

    def mask(self, number: Index) -> Array:
        whole = Span(0, len(self.gates))
        return load(self.masks, number, whole, whole)

    def _between(self, number: Index) -> Array:
        """The sum of the gates between each token and its anchor."""
        return self.dot(self.mask(number), self.gates)


def anchor_masks(settings: Settings, tokens: Tokens) -> Array:
    """For each token, 1 at the tokens between it and its anchor: `[anchors, chunk, chunk]`.

    The anchors are the chunk's start, its end, those of each level, and those of the last causal
    one. If a kernel made these masks itself, they would fill its registers.
    """
    size = settings.chunk
    count = _FIRST_LEVEL + (size // _LAST_BLOCK).bit_length() + settings.invariant
    masks = Output((count, size, size), _gate_matmul(settings).dtype)
    # XLA merges two passes' launches only if they have an input.
    return launch(_kda_masks, tokens.beta, settings.invariant, masks, programs=count)[-1]


def _kda_masks(_: Ref, has_causal: bool, ref: Ref) -> None:
    number, size = pl.program_id(0), ref.shape[1]
    i, t = iota((size, size), 0), iota((size, size), 1)
    half = size // 2 >> jnp.maximum(number - _FIRST_LEVEL, 0)
    edge = pick(number == START, 0, size)
    anchor = jnp.where(number < _FIRST_LEVEL, edge, (i & -2 * half) + half)
    if has_causal:
        anchor = jnp.where(2 * half < _LAST_BLOCK, (i & -_LAST_BLOCK) + 1, anchor)
    store(ref, number, Span(0, size), Span(0, size), value=(t <= i) != (t < anchor))


def _gate_matmul(settings: Settings) -> Matmul:
    return Matmul.F16 if settings.matmul is Matmul.BF16 else settings.matmul


class Channels(NamedTuple):
    """A block of a chunk's channels. q and k are in float32, as they lie in memory."""

    span: Span
    q: Array
    k: Array
    g: Array  # Activated.
    decay: Decay

    @classmethod
    def read(cls, tokens: Tokens, masks: Ref, chunk: Chunk, head: Index, span: Span) -> "Channels":
        settings, refs = chunk.settings, (tokens.q, tokens.k)
        q, k = (load_float(x, chunk.tokens, settings.key_head(head), span) for x in refs)
        g = tokens.gates.read(settings.lower_bound, chunk.tokens, head, span).value
        return cls(span, q, k, g, Decay.of(g, chunk, masks))


class RowFactors(NamedTuple):
    """A number for each token of a chunk."""

    query: Array  # The scale, over the query's norm.
    key: Array  # 1, over the key's norm.
    beta: Array
    query_squares: Array
    key_squares: Array

    @classmethod
    def read(cls, tokens: Tokens, chunk: Chunk, head: Index) -> "RowFactors":
        settings, refs = chunk.settings, (tokens.q, tokens.k)
        q, k = (chunk.keys(x, settings.key_head(head)).astype(jnp.float32) for x in refs)
        squares = jnp.sum(q * q, axis=1), jnp.sum(k * k, axis=1)
        query, key = (
            lax.rsqrt(x + NORM_EPSILON) if settings.normalize else jnp.ones_like(x) for x in squares
        )
        beta = load_float(tokens.beta, chunk.tokens, head)
        return cls(query * settings.scale, key, beta, *squares)
