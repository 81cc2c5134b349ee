"""One chunk of the gradient kernel. For each value head, with w = exp(c_last − c) ∘ β:

    M = dO Eᵀ ∘ G ∘ βᵀ                        N = −strict_lower(dV Eᵀ ∘ G ∘ βᵀ)

    X = exp(c) ∘ dO Sᵀ + M K                  dQ += X                    what the queries read
    Y = −exp(c) ∘ dV Sᵀ + N K                 dK += Y + Z                what the keys read
    Z = w ∘ E dS'ᵀ + Mᵀ Q + Nᵀ K                                         what the keys write

    β ∘ dβ = row_sums(K ∘ Z)                  dc = row_sums(Q ∘ X + K ∘ Y − K ∘ Z)

Most of dc cancels in dg, and does so to float32's precision, since M and N are rounded only once.
In an ill-conditioned chunk that one rounding is too much for dg, which gets their remainders' dc
too. The rest is as in `../triton/gradients.py`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY, NORM_EPSILON, SMALL_BETA
from pallas_kernels.delta_rule.head_gate.hopper.decay import log2_gates, running_sums, weigh
from pallas_kernels.delta_rule.head_gate.hopper.gradient_inputs import (
    ChunkGates,
    GradientInputs,
    take_keys,
)
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.loader import D_OUT, D_VALUES, ERRORS, Loader, WorkItem
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import Window, load_tile, store_tile, sync
from pallas_kernels.mosaic.permuted import store_permuted
from pallas_kernels.mosaic.registers import materialize, unhoisted
from pallas_kernels.mosaic.tiles import widen, zeros
from pallas_kernels.mosaic.vectors import by_row, columns, diagonal, load_vector, zero_vector
from pallas_kernels.mosaic.wgmma import Pair, Transposed, add_matmuls, matmul, overlap
from pallas_kernels.runtime.launch import Index, Ref


class _Vector(enum.IntEnum):
    """Per-token vectors in shared memory. Each warpgroup writes a copy or a partial sum."""

    GATE = 0
    LOG2_DECAY = 1
    WEIGHT = 2  # β, over the key's norm.
    QUERY_SQUARES = 3
    KEY_SQUARES = 4
    ALONG_QUERY = 5  # q · dq
    ALONG_KEY = 6
    TO_EARLIER_GATES = 7  # dc, with the token's share of ⟨dS', S'⟩.
    TO_LATER_GATES = 8  # That share alone.
    WRITTEN = 9  # β dβ
    REMAINDER = 10  # Of dc.


_Carry = tuple[Array, Array, ChunkGates]  # dQ, dK and the next gates.
_LEAST_BETA = 2.0**-60  # dβ is found by dividing by β, so this stands in for 0.
_SQUARES = _Vector.QUERY_SQUARES, _Vector.KEY_SQUARES
_ALONG = _Vector.ALONG_QUERY, _Vector.ALONG_KEY


class ChunkGradients(NamedTuple):
    """A warpgroup's part of a chunk."""

    loader: Loader
    inputs: GradientInputs
    chunk: Chunk
    key_head: Index
    out: Tokens

    def start(self) -> None:
        """Takes q and k, after which the next ones may be fetched."""
        for which, x in enumerate(take_keys(self.loader, self.chunk.length)):
            store_tile(self._keys(which), x.astype(jnp.bfloat16))
            if self.chunk.settings.normalize:
                self.loader.vector(_SQUARES[which])[...] = jnp.sum(x * x, axis=1)
        sync(everyone=True)

    def finish(self, gates: ChunkGates, following: Callable[[Index], WorkItem]) -> ChunkGates:
        """Finishes the chunk from its first gates, and returns the next chunk's first gates."""
        settings, half = self.chunk.settings, self.loader.half
        members = settings.group * settings.wide_blocks
        norms: list[Any] = [1.0, 1.0]  # Their inverses.
        if settings.normalize:
            norms = [lax.rsqrt(self.loader.total(x) + NORM_EPSILON) for x in _SQUARES]

        def add_head(member: Index, carry: _Carry) -> _Carry:
            head = self.key_head * members + member  # Among the columns of dg and dβ.
            own = self._replace(loader=self.loader.unhoisted_at(self.chunk.position + member))
            return own._add_head(
                head, norms[0] * settings.scale, norms[1], carry, following(member)
            )

        *sums, gates = lax.fori_loop(0, members, add_head, (zeros(), zeros(), gates))
        if settings.normalize:  # So far the norms were held constant.
            keys = [self._load_keys(which) for which in range(2)]
            for vector, x, dx in zip(_ALONG, keys, sums, strict=True):
                self.loader.vector(vector)[...] = jnp.sum(x * dx, axis=1)
            sync(everyone=True)
            for which, norm in enumerate(norms):
                sums[which] -= keys[which] * by_row(self.loader.total(_ALONG[which]) * norm * norm)
        corner = self.chunk.position, self.key_head, half * SIDE
        for ref, dx in zip((self.out.q, self.out.k), sums, strict=True):
            store_permuted(dx, ref, corner, 0, self.chunk.length)
        return gates

    def _add_head(
        self, head: Index, query_scale: Array, key_scale: Array, carry: _Carry, following: WorkItem
    ) -> _Carry:
        loader, half, (dq, dk, gates) = self.loader, self.loader.half, carry
        loader.prefetch(following)
        g, beta = (x.astype(jnp.float32) for x in (gates.g, gates.beta))
        beta = jnp.where(jnp.abs(beta) < _LEAST_BETA, _LEAST_BETA, beta)
        # The first warpgroup finds M, and the second N.
        is_first = (half == 0).astype(jnp.float32)
        row_scale = zero_vector() + is_first * query_scale - (1 - is_first) * key_scale

        def share_factors() -> tuple[Array, Array]:
            loader.vector(_Vector.GATE)[...] = log2_gates(g)
            sync()
            c, c_last = running_sums(columns(loader.vector(_Vector.GATE)))
            loader.vector(_Vector.LOG2_DECAY)[...] = c
            loader.vector(_Vector.WEIGHT)[...] = jnp.where(row_scale < 0, -beta, beta) * key_scale
            sync()
            return c, c_last

        def store_matrix(*, remainder: bool) -> None:
            vectors = map(loader.vector, (_Vector.LOG2_DECAY, _Vector.WEIGHT))
            rows, visible = c + jnp.log2(jnp.abs(row_scale)), lower_triangle(half)
            matrix = weigh(
                raw, visible, rows, *vectors, dtype=jnp.bfloat16, with_remainder=remainder
            )
            store_tile(loader.matrix(half), matrix[1] if remainder else matrix)

        def find_remainder() -> None:
            store_matrix(remainder=True)
            loader.vector(_Vector.REMAINDER)[...] = self._dc_of_matrices()

        def clear_remainder() -> None:
            loader.vector(_Vector.REMAINDER)[...] = zero_vector()

        loader.await_tokens(self.chunk.length)
        pairs = zip(loader.tokens(half), map(Transposed, loader.tokens(ERRORS)), strict=True)
        (raw,), (c, c_last) = overlap([list(pairs)], share_factors)
        lax.cond(gates.ill_conditioned != 0, lambda: unhoisted(find_remainder), clear_remainder)
        direct = materialize(diagonal(raw))
        store_matrix(remainder=False)
        loader.await_states(self.chunk)
        with_states = [
            list(zip(loader.tokens(tokens), loader.state(state), strict=True))
            for tokens, state in ((D_OUT, 0), (D_VALUES, 0), (ERRORS, 1))
        ]
        (x, y, z), carried = overlap(with_states, self._state_dots)
        sync(everyone=True, fence=True)
        gates = self.inputs.fetch(loader, following)

        x *= by_row(jnp.exp2(c) * query_scale)
        y *= by_row(-jnp.exp2(c) * key_scale)
        z *= by_row(jnp.exp2(c_last - c) * beta * key_scale)
        carried = materialize(carried * jnp.exp2(c_last) + jnp.sum(self._load_keys(1) * z, axis=1))
        (m, n), q, k = map(loader.matrix, range(2)), self._keys(0), self._keys(1)
        x, y, z = add_matmuls((x, (m, k)), (y, (n, k)), (z, (Transposed(m), q), (Transposed(n), k)))

        reads, dq = materialize((jnp.sum(self._load_keys(0) * x, axis=1), dq + x))
        keys = self._load_keys(1)
        written = jnp.sum(keys * z, axis=1)
        dc = reads + jnp.sum(keys * y, axis=1) - written
        dc += load_vector(loader.vector(_Vector.REMAINDER))
        loader.vector(_Vector.TO_EARLIER_GATES)[...] = dc + carried
        loader.vector(_Vector.TO_LATER_GATES)[...] = carried
        loader.vector(_Vector.WRITTEN)[...] = written
        dk = materialize(dk + y + z)
        sync(everyone=True)
        lax.cond(
            half == 0,
            lambda: self._write_dg(head, g),
            lambda: self._write_d_beta(head, beta, direct),
        )
        return dq, dk, gates

    def _dc_of_matrices(self) -> Array:
        """The part of dc that comes from the M and N that were just stored."""
        (m, n), q, k = map(self.loader.matrix, range(2)), self._keys(0), self._keys(1)

        def dots(which: int, *pairs: Pair) -> Array:
            return materialize(jnp.sum(matmul(*pairs) * self._load_keys(which), axis=1))

        sync(everyone=True, fence=True)
        dc = dots(0, (m, k)) + dots(1, (n, k)) - dots(1, (Transposed(m), q), (Transposed(n), k))
        sync(everyone=True)
        return dc

    def _state_dots(self) -> Array:
        """Returns partial sums of ⟨dS', S⟩, one for each row."""
        pairs = zip(self.loader.state(0), self.loader.state(1), strict=True)
        first, second = (
            materialize(jnp.sum(widen(load_tile(a)) * widen(load_tile(b)), axis=1))
            for a, b in pairs
        )
        return first + second

    def _write_dg(self, head: Index, g: Array) -> None:
        later, earlier = (
            columns(self.loader.vector(which, 0)) + columns(self.loader.vector(which, 1))
            for which in (_Vector.TO_EARLIER_GATES, _Vector.TO_LATER_GATES)
        )
        dg = jnp.sum(jnp.where(lower_triangle(1), earlier, later), axis=1)
        self._gates(self.out.g, head).write(
            jnp.where(g < MIN_LOG_DECAY, 0.0, dg), self.chunk.length
        )

    def _write_d_beta(self, head: Index, beta: Array, direct: Array) -> None:
        d_beta = jnp.where(beta < SMALL_BETA, self.loader.total(_Vector.WRITTEN), direct) / beta
        self._gates(self.out.beta, head).write(d_beta, self.chunk.length)

    def _gates(self, ref: Ref, head: Index) -> Window:
        return Window(ref, (self.chunk.position, head), (0,))

    def _keys(self, which: int) -> Ref:
        return self.loader.memory.keys.at[self.loader.half, which]

    def _load_keys(self, which: int) -> Array:
        return widen(load_tile(self._keys(which)))
