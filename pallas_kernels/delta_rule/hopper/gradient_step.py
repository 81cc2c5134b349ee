"""One chunk of the gradient kernel. For each value head, with w = exp(c_last − c) ∘ β:

    M = dO Eᵀ ∘ G ∘ βᵀ                        N = −strict_lower(dV Eᵀ ∘ G ∘ βᵀ)

    X = exp(c) ∘ dO Sᵀ + M K                  dQ += X                    what the queries read
    Y = −exp(c) ∘ dV Sᵀ + N K                 dK += Y + Z                what the keys read
    Z = w ∘ E dS'ᵀ + Mᵀ Q + Nᵀ K                                         what the keys write

    β ∘ dβ = row_sums(K ∘ Z)                  dc = row_sums(Q ∘ X + K ∘ Y − K ∘ Z)

Most of dc cancels in dg, and does so to float32's precision, since M and N are rounded only once.
In a crowded chunk that one rounding is too much for dg, which gets their remainders' dc too.
The rest is as in `triton/gradients.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, NORM_EPSILON
from pallas_kernels.delta_rule.hopper.decay import log2_gates, running_sums, weigh
from pallas_kernels.delta_rule.hopper.gradient_feed import (
    D_OUT,
    D_VALUES,
    ERRORS,
    Feed,
    Gates,
    GradientVector,
    Turn,
)
from pallas_kernels.delta_rule.triton.gradients import SMALL_BETA, Gradients
from pallas_kernels.mosaic.moves import Window, load_tile, store_tile, sync
from pallas_kernels.mosaic.products import Transposed, add_products, overlap, products
from pallas_kernels.mosaic.tiles import (
    SIDE,
    by_row,
    columns,
    diagonal,
    load_vector,
    lower_triangle,
    now,
    unhoisted,
    widen,
    zero_vector,
    zeros,
)
from pallas_kernels.mosaic.woven import store_woven
from pallas_kernels.runtime.launch import Index, Ref

_Carry = tuple[Array, Array, Gates]  # dQ, dK and the next gates.
_LEAST_BETA = 2.0**-60  # dβ is found by dividing by β, so this stands in for 0.
_SQUARES = GradientVector.QUERY_SQUARES, GradientVector.KEY_SQUARES
_ALONG = GradientVector.ALONG_QUERY, GradientVector.ALONG_KEY


class ChunkGradients(NamedTuple):
    """A warpgroup's part of a chunk."""

    feed: Feed
    chunk: Chunk
    key_head: Index
    out: Gradients

    @classmethod
    def start(cls, *fields: Any) -> "ChunkGradients":
        """Takes q and k, after which the next ones may be fetched."""
        self = cls(*fields)
        for which, x in enumerate(self.feed.take_keys(self.chunk.length)):
            store_tile(self._keys(which), x.astype(jnp.bfloat16))
            if self.chunk.settings.normalize:
                self._vector(_SQUARES[which])[...] = jnp.sum(x * x, axis=1)
        sync(everyone=True)
        return self

    def finish(self, gates: Gates, following: Callable[[Index], Turn]) -> Gates:
        """Finishes the chunk from its first gates, and returns the next chunk's first gates."""
        settings, half = self.chunk.settings, self.feed.half
        members = settings.group * settings.wide_blocks
        norms: list[Any] = [1.0, 1.0]  # Their inverses.
        if settings.normalize:
            norms = [lax.rsqrt(self._total(x) + NORM_EPSILON) for x in _SQUARES]

        def add_head(member: Index, carry: _Carry) -> _Carry:
            head = self.key_head * members + member  # Among the columns of dg and dβ.
            own = self._replace(feed=self.feed.anchored(self.chunk.position + member))
            return own._add_head(
                head, norms[0] * settings.scale, norms[1], carry, following(member)
            )

        *sums, gates = lax.fori_loop(0, members, add_head, (zeros(), zeros(), gates))
        if settings.normalize:  # So far the norms were held constant.
            keys = [self._load_keys(which) for which in range(2)]
            for vector, x, dx in zip(_ALONG, keys, sums, strict=True):
                self._vector(vector)[...] = jnp.sum(x * dx, axis=1)
            sync(everyone=True)
            for which, norm in enumerate(norms):
                sums[which] -= keys[which] * by_row(self._total(_ALONG[which]) * norm * norm)
        corner = self.chunk.position, self.key_head, half * SIDE
        for ref, dx in zip((self.out.q, self.out.k), sums, strict=True):
            store_woven(dx, ref, corner, 0, self.chunk.length)
        return gates

    def _add_head(
        self,
        head: Index,
        query_scale: Any,
        key_scale: Any,
        carry: _Carry,
        following: Turn,
    ) -> _Carry:
        feed, half, (dq, dk, gates) = self.feed, self.feed.half, carry
        feed.warm(following)
        g, beta = (x.astype(jnp.float32) for x in gates[:2])
        beta = jnp.where(jnp.abs(beta) < _LEAST_BETA, _LEAST_BETA, beta)
        # The first warpgroup finds M, and the second N.
        is_first = (half == 0).astype(jnp.float32)
        row_scale = zero_vector() + is_first * query_scale - (1 - is_first) * key_scale

        def share_factors() -> tuple[Array, Array]:
            self._vector(GradientVector.GATE)[...] = log2_gates(g)
            sync()
            c, c_last = running_sums(columns(self._vector(GradientVector.GATE)))
            self._vector(GradientVector.LOG2_DECAY)[...] = c
            self._vector(GradientVector.WEIGHT)[...] = (
                jnp.where(row_scale < 0, -beta, beta) * key_scale
            )
            sync()
            return c, c_last

        def store_matrix(*, remainder: bool) -> None:
            vectors = map(self._vector, (GradientVector.LOG2_DECAY, GradientVector.WEIGHT))
            rows, visible = c + jnp.log2(jnp.abs(row_scale)), lower_triangle(half)
            matrix = weigh(
                raw, visible, rows, *vectors, dtype=jnp.bfloat16, with_remainder=remainder
            )
            store_tile(feed.matrix(half), matrix[1] if remainder else matrix)

        def find_remainder() -> None:
            store_matrix(remainder=True)
            self._vector(GradientVector.REMAINDER)[...] = self._dc_of_matrices()

        def clear_remainder() -> None:
            self._vector(GradientVector.REMAINDER)[...] = zero_vector()

        feed.await_tokens(self.chunk.length)
        pairs = zip(feed.tokens(half), map(Transposed, feed.tokens(ERRORS)), strict=True)
        (raw,), (c, c_last) = overlap([list(pairs)], share_factors)
        lax.cond(gates[2] != 0, lambda: unhoisted(find_remainder), clear_remainder)
        direct = now(diagonal(raw))
        store_matrix(remainder=False)
        feed.await_states(self.chunk)
        with_states = [
            list(zip(feed.tokens(tokens), feed.state(state), strict=True))
            for tokens, state in ((D_OUT, 0), (D_VALUES, 0), (ERRORS, 1))
        ]
        (x, y, z), carried = overlap(with_states, self._state_dots)
        sync(everyone=True, fence=True)
        gates = feed.fetch(following)

        x *= by_row(jnp.exp2(c) * query_scale)
        y *= by_row(-jnp.exp2(c) * key_scale)
        z *= by_row(jnp.exp2(c_last - c) * beta * key_scale)
        carried = now(carried * jnp.exp2(c_last) + jnp.sum(self._load_keys(1) * z, axis=1))
        (m, n), q, k = map(feed.matrix, range(2)), self._keys(0), self._keys(1)
        x, y, z = add_products(
            (x, (m, k)), (y, (n, k)), (z, (Transposed(m), q), (Transposed(n), k))
        )

        reads, dq = now((jnp.sum(self._load_keys(0) * x, axis=1), dq + x))
        keys = self._load_keys(1)
        written = jnp.sum(keys * z, axis=1)
        dc = reads + jnp.sum(keys * y, axis=1) - written
        dc += load_vector(self._vector(GradientVector.REMAINDER))
        self._vector(GradientVector.TO_EARLIER_GATES)[...] = dc + carried
        self._vector(GradientVector.TO_LATER_GATES)[...] = carried
        self._vector(GradientVector.WRITTEN)[...] = written
        dk = now(dk + y + z)
        sync(everyone=True)
        lax.cond(
            half == 0,
            lambda: self._write_dg(head, g),
            lambda: self._write_d_beta(head, beta, direct),
        )
        return dq, dk, gates

    def _dc_of_matrices(self) -> Array:
        """The part of dc that comes from the M and N that were just stored."""
        (m, n), q, k = map(self.feed.matrix, range(2)), self._keys(0), self._keys(1)

        def dots(which: int, *pairs: Any) -> Array:
            return now(jnp.sum(products(*pairs) * self._load_keys(which), axis=1))

        sync(everyone=True, fence=True)
        dc = dots(0, (m, k)) + dots(1, (n, k)) - dots(1, (Transposed(m), q), (Transposed(n), k))
        sync(everyone=True)
        return dc

    def _state_dots(self) -> Array:
        """Returns partial sums of ⟨dS', S⟩, one for each row."""
        pairs = zip(self.feed.state(0), self.feed.state(1), strict=True)
        first, second = (
            now(jnp.sum(widen(load_tile(a)) * widen(load_tile(b)), axis=1)) for a, b in pairs
        )
        return first + second

    def _write_dg(self, head: Index, g: Array) -> None:
        later, earlier = (
            columns(self._vector(which, 0)) + columns(self._vector(which, 1))
            for which in (GradientVector.TO_EARLIER_GATES, GradientVector.TO_LATER_GATES)
        )
        dg = jnp.sum(jnp.where(lower_triangle(1), earlier, later), axis=1)
        self._gates(self.out.g, head).write(jnp.where(g < FORGOTTEN, 0.0, dg), self.chunk.length)

    def _write_d_beta(self, head: Index, beta: Array, direct: Array) -> None:
        d_beta = jnp.where(beta < SMALL_BETA, self._total(GradientVector.WRITTEN), direct) / beta
        self._gates(self.out.beta, head).write(d_beta, self.chunk.length)

    def _gates(self, ref: Ref, head: Index) -> Window:
        return Window(ref, (self.chunk.position, head), (0,))

    def _keys(self, which: int) -> Ref:
        return self.feed.memory.keys.at[self.feed.half, which]

    def _load_keys(self, which: int) -> Array:
        return widen(load_tile(self._keys(which)))

    def _vector(self, which: GradientVector, half: Index | None = None) -> Ref:
        return self.feed.memory.vectors.at[self.feed.half if half is None else half, int(which)]

    def _total(self, which: GradientVector) -> Array:
        return load_vector(self._vector(which, 0)) + load_vector(self._vector(which, 1))
