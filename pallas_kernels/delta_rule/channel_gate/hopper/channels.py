"""Half of a chunk's channels in shared memory, and the decay's factors of `../levels.py`."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tiles import pick
from pallas_kernels.delta_rule.channel_gate.levels import CAUSAL_SHIFT, LOWEST_GATE, RANGE, SHIFT
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.gates import Activation
from pallas_kernels.delta_rule.common.numerics import NORM_EPSILON
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.pipeline import window
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import BAND, BandEnds, band, indices, row_numbers
from pallas_kernels.mosaic.moves import Window, any_below, clear_rows, load_tile, store_tile, sync
from pallas_kernels.mosaic.permuted import load_permuted, read_permuted
from pallas_kernels.mosaic.tiles import divide, widen
from pallas_kernels.mosaic.vectors import by_row, zero_vector
from pallas_kernels.mosaic.wgmma import matmul
from pallas_kernels.runtime.launch import Index, Ref

_Carry = TypeVar("_Carry")


class ChunkSource(NamedTuple):
    """A chunk of one value head in global memory."""

    tokens: Tokens
    chunk: Chunk
    head: Index

    def corner(self, half: Index) -> tuple[Index, Index, Index]:
        return self.chunk.position, self.head, half * SIDE

    def gates(self, half: Index) -> Array:
        return read_permuted(self.tokens.g, self.corner(half), self.chunk.length)

    def beta(self) -> Array:
        beta = Window(self.tokens.beta, self.corner(0)[:2], (0,)).read(self.chunk.length)
        return beta.astype(jnp.float32)

    def activate(self, g: Array, half: Index) -> Activation:
        x, a_log, dt_bias = widen(g), self.tokens.a_log, self.tokens.dt_bias
        if a_log is None:
            return Activation(x, x, x)
        if dt_bias is not None:
            x += read_permuted(dt_bias, (self.head, half * SIDE), None).astype(jnp.float32)
        rate = jnp.exp(a_log[self.head].astype(jnp.float32))
        return Activation.at(x, rate, self.chunk.settings.lower_bound, divide)


def gate_tiles_dtype(tokens: Tokens) -> DTypeLike:
    """TMA fills them with a 16-bit g. A float32 one has no room, and waits in the L2 cache."""
    return tokens.g.dtype if tokens.g.dtype.itemsize == 2 else jnp.bfloat16


class SharedChannels(NamedTuple):
    """Tiles in shared memory. The gates are float16, in base 2 and over `BAND`."""

    q_ref: Ref
    k_ref: Ref
    gates_ref: Ref
    arrived: Ref  # A barrier for three arrivals.

    def fetch(self, source: ChunkSource, half: Index) -> None:
        """Starts the copies of q, k and g. The tiles' last readers must have passed a barrier."""
        tokens, key_head = source.tokens, source.chunk.settings.key_head(source.head)
        places = (tokens.q, key_head), (tokens.k, key_head), (tokens.g, source.head)
        for (ref, head), tile in zip(places, self, strict=False):
            own = window(ref, source.chunk.position, head, half)
            if ref.dtype == tile.dtype:
                plgpu.copy_gmem_to_smem(own, tile, self.arrived)
            else:
                plgpu.async_prefetch(own)
                plgpu.barrier_arrive(self.arrived)

    def take(self, source: ChunkSource, half: Index) -> list[Array]:
        """Permutes the tiles in place, once they have arrived, and activates the gates.

        Returns each token's sum of q², its sum of k² and its largest gate.
        """
        plgpu.barrier_wait(self.arrived)

        @pl.when(source.chunk.length < SIDE)
        def _() -> None:  # The next sequence may hold NaN.
            for tile in (self.q_ref, self.k_ref, self.gates_ref):
                clear_rows(tile, source.chunk.length)
            sync()

        squares = []
        for ref in (self.q_ref, self.k_ref):
            store_tile(ref, x := load_permuted(ref))
            squares.append(jnp.sum(widen(x) ** 2, axis=1))
        has_arrived = source.tokens.g.dtype == self.gates_ref.dtype
        g = load_permuted(self.gates_ref) if has_arrived else source.gates(half)
        g = source.activate(g, half).value
        g = jnp.where(g < LOWEST_GATE, LOWEST_GATE, g)  # Unlike `maximum`, this keeps a NaN.
        g = jnp.where(indices(0) < source.chunk.length, g, 0.0)
        store_tile(self.gates_ref, (g * (math.log2(math.e) / BAND)).astype(jnp.float16))
        return [*squares, jnp.max(g, axis=1)]

    def q(self) -> Array:
        return widen(load_tile(self.q_ref))

    def k(self) -> Array:
        return widen(load_tile(self.k_ref))

    def from_start(self) -> Array:
        return jnp.exp2(self._sums(lambda i, anchor: (i + 1, anchor), 0))

    def to_end(self) -> Array:
        return jnp.exp2(self._sums(lambda i, anchor: (i + 1, anchor), SIDE))

    def whole(self) -> Array:
        """The chunk's decay, with a channel in each row."""
        gates = widen(load_tile(self.gates_ref, jnp.float16, transpose=True))
        return jnp.exp2(BAND * jnp.sum(gates, axis=1))

    def fold(
        self,
        across: Callable[[Index, Array, _Carry], _Carry],
        within: Callable[[Index, Array, _Carry], _Carry],
        carry: _Carry,
        causal: bool = False,
    ) -> _Carry:
        """Runs over the levels. Each call gets n, for blocks of 8·2ⁿ tokens, and follows a barrier.

        `across` pairs neighbouring blocks, where a token is the later of all its pairs or of none,
        and so has one factor. `within` is the last level. It gets the later's factor, of which the
        earlier's is the inverse.
        """

        def from_anchors(level: Array) -> Array:
            return self._sums(lambda i, half: (i + 1, (i & half * -2) + half), 4 << level)

        def descend(done: Array, carry: _Carry) -> _Carry:
            factors = jnp.exp2(from_anchors(3 - done))
            sync()
            return across(2 - done, factors, carry)

        if causal:
            carry = lax.fori_loop(0, 3, descend, carry)
            exponents = self._sums(lambda i, size: (i + 1, (i & size * -1) + 1), 8)
            sync()
            return within(jnp.int32(0), jnp.exp2(exponents + CAUSAL_SHIFT), carry)

        def look(level: Array, carry: _Carry) -> tuple[Array, Array, Array, _Carry]:
            exponents = from_anchors(level)
            return pick(any_below(exponents, -RANGE), level, 0), level, exponents, carry

        def halve(state: tuple[Array, Array, Array, _Carry]) -> tuple[Array, Array, Array, _Carry]:
            _, level, exponents, carry = state
            return look(level - 1, across(level - 1, jnp.exp2(exponents), carry))

        _, level, exponents, carry = lax.while_loop(
            lambda x: x[0] > 0, halve, look(jnp.int32(3), carry)
        )
        sign = jnp.where(row_numbers() & (4 << level) == 0, -1.0, 1.0)
        exponents = exponents * by_row(sign) + SHIFT
        return within(level, jnp.exp2(exponents), carry)

    def _sums(self, ends: BandEnds, parameter: Index) -> Array:
        return matmul((band(ends, parameter), self.gates_ref), factors=jnp.float16)


def inverse_norms(settings: Settings, *squares: Array) -> list[Array]:
    """They are 1 without `normalize_qk`."""
    ones = zero_vector() + 1
    return [lax.rsqrt(x + NORM_EPSILON) if settings.normalize else ones for x in squares]
