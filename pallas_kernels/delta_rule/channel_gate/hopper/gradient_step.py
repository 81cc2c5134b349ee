"""One chunk of the gradient kernel, with the formulas of `../triton/gradients.py`.

In every level but the last, a token is either the later or the earlier one of all its pairs. So one
tile holds both what the keys read and what they write, and one matmul gives both Y and Z.
"""

import enum
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.channel_gate.buffers import small_beta
from pallas_kernels.delta_rule.channel_gate.hopper.channels import (
    ChunkSource,
    SharedChannels,
    inverse_norms,
)
from pallas_kernels.delta_rule.channel_gate.hopper.loader import (
    D_OUT,
    D_VALUES,
    ERRORS,
    Loader,
    WorkItem,
)
from pallas_kernels.delta_rule.channel_gate.levels import LOWEST_GATE, TINY
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import (
    BAND,
    band,
    indices,
    lower_triangle,
    row_numbers,
    where_blocks,
)
from pallas_kernels.mosaic.moves import Window, load_tile, store_tile, sync
from pallas_kernels.mosaic.permuted import store_permuted
from pallas_kernels.mosaic.registers import materialize, settle, zero_from
from pallas_kernels.mosaic.tiles import divide, remainder, to_bfloat16, widen, zeros
from pallas_kernels.mosaic.vectors import by_row, columns, diagonal
from pallas_kernels.mosaic.wgmma import Transposed, matmul
from pallas_kernels.runtime.launch import Index, Ref

_M, _N = range(2)
_Pair = tuple[Array, Array]  # dQ or dK, and dG.


class _Vector(enum.IntEnum):
    """Each warpgroup writes its own."""

    QUERY_SQUARES = 0
    KEY_SQUARES = 1
    PEAK = 2  # Of each row of M or of N.
    CARRIED = 3  # What each channel's gates all get.
    ALONG_QUERY = 4  # q · dq
    ALONG_KEY = 5
    D_BETA = 6


class _Rows(NamedTuple):
    """A factor for each token."""

    query: Array
    key: Array
    beta: Array


class _Sums(NamedTuple):
    """The gradients so far, with the norms held constant. `decay` is dG."""

    q: Array
    k: Array
    decay: Array
    beta: Array


class ChannelGradients(NamedTuple):
    """A warpgroup's part of a chunk."""

    loader: Loader
    source: ChunkSource
    out: Tokens

    def run(self, following: WorkItem) -> list[Array]:
        """Writes the chunk's gradients. Returns the terms of those of `a_log` and `dt_bias`."""
        loader, source, settings = self.loader, self.source, self.source.chunk.settings
        beta, squares = source.beta(), (_Vector.QUERY_SQUARES, _Vector.KEY_SQUARES)
        for which, x in zip(squares, self._at.take(source, loader.half), strict=False):
            loader.vector(which)[...] = x
        direct = self._share_matrix()
        norms = inverse_norms(settings, *map(loader.total, squares))
        rows = _Rows(norms[0] * settings.scale, norms[1], beta)

        sums = self._from_states(rows, following)
        sums = self._at.fold(
            partial(self._add_level, rows), partial(self._add_last_level, rows), sums
        )

        self.loader.vector(_Vector.D_BETA)[...] = sums.beta
        along = (_Vector.ALONG_QUERY, self._at.q, sums.q), (_Vector.ALONG_KEY, self._at.k, sums.k)
        for which, load, dx in along if settings.normalize else ():
            self.loader.vector(which)[...] = jnp.sum(load() * dx, axis=1)
        sync()
        store_tile(self._scratch(0), to_bfloat16(sums.decay / BAND))
        store_tile(self._scratch(1), remainder(sums.decay / BAND))
        # Loads and stores come after the fence, or it would wait for them.
        sync(everyone=True, fence=True)
        g = source.gates(loader.half)
        for ref, norm, (which, load, dx) in zip(
            (self.out.q, self.out.k), norms, along, strict=True
        ):
            if settings.normalize:
                dx = dx - load() * by_row(self.loader.total(which) * norm * norm)
            self._write(ref, dx)

        @pl.when(loader.half == _N)
        def _() -> None:
            is_small = beta < small_beta(source.tokens.k.dtype)
            d_beta = jnp.where(is_small, self.loader.total(_Vector.D_BETA), direct / beta)
            Window(self.out.beta, source.corner(0)[:2], (0,)).write(d_beta, source.chunk.length)

        sync()
        loader.fetch_channels(following)
        return self._write_gates(g)

    def _share_matrix(self) -> Array:
        """The first warpgroup stores M, and the second N. That one returns `row_sums(E ∘ dV)`."""
        loader, half = self.loader, self.loader.half
        loader.wait(self.source.chunk.length)
        raw = matmul(*zip(loader.tokens(half), map(Transposed, loader.tokens(ERRORS)), strict=True))
        matrix = jnp.where(lower_triangle(half), raw * (1 - 2 * half).astype(jnp.float32), 0.0)
        store_tile(loader.matrix(half), to_bfloat16(matrix))
        self.loader.vector(_Vector.PEAK)[...] = jnp.max(jnp.abs(matrix), axis=1)
        direct = diagonal(raw)
        sync(everyone=True, fence=True)
        return direct

    def _from_states(self, rows: _Rows, following: WorkItem) -> _Sums:
        loader, at = self.loader, self._at

        def with_state(tokens: int, state: int) -> Array:
            return matmul(*zip(loader.tokens(tokens), loader.state(state), strict=True))

        def wide(ref: Ref) -> Array:
            return widen(load_tile(ref, jnp.bfloat16, transpose=True))

        pairs = zip(loader.state(0), loader.state(1), strict=True)
        first, second = (materialize(jnp.sum(wide(x) * wide(y), axis=1)) for x, y in pairs)
        carried = settle((first + second) * at.whole())
        start = at.from_start()
        dq = settle(with_state(D_OUT, 0) * start * by_row(rows.query))
        dk = settle(with_state(D_VALUES, 0) * start * by_row(-rows.key))
        z = settle(at.to_end() * with_state(ERRORS, 1) * by_row(rows.key))

        k = at.k()
        d_beta, written = jnp.sum(k * z, axis=1), to_bfloat16(k * z * by_row(rows.beta))
        store_tile(self._scratch(0), written)
        sums = dk + z * by_row(rows.beta), k * dk - widen(written), d_beta
        dk, decay, d_beta = materialize(sums)
        sync(everyone=True, fence=True)
        loader.fetch(following)
        self.loader.vector(_Vector.CARRIED)[...] = carried + jnp.sum(wide(self._scratch(0)), axis=1)
        return _Sums(dq, dk, settle(decay + at.q() * dq), d_beta)

    def _add_level(self, rows: _Rows, level: Index, factors: Array, sums: _Sums) -> _Sums:
        at, queries, keys = self._at, self._scratch(0), self._scratch(1)
        is_earlier = row_numbers() & (8 << level) == 0
        weights = jnp.where(is_earlier, rows.key * rows.beta, rows.key)

        def own(matrix: Array) -> Array:
            return materialize(where_blocks(level, 1, matrix, zeros(jnp.bfloat16)))

        store_tile(queries, to_bfloat16(at.q() * factors * by_row(rows.query)))
        store_tile(keys, to_bfloat16(at.k() * factors * by_row(weights)))
        sync(fence=True)
        x = matmul((own(self._matrix(_M)), keys))
        dq, decay = settle(
            (sums.q + x * factors * by_row(rows.query), sums.decay + _load(queries) * x)
        )
        both = own(self._matrix(_N) + self._matrix(_N, transpose=True))
        yz = matmul((both, keys), (own(self._matrix(_M, transpose=True)), queries))
        decay = materialize(decay + _load(keys) * yz * by_row(jnp.where(is_earlier, -1.0, 1.0)))
        yz = materialize(yz * factors)
        d_beta = jnp.where(is_earlier, jnp.sum(at.k() * yz, axis=1) * rows.key, 0.0)
        return settle(_Sums(dq, sums.k + yz * by_row(weights), decay, sums.beta + d_beta))

    def _add_last_level(self, rows: _Rows, level: Index, later: Array, sums: _Sums) -> _Sums:
        """M and N are divided by their peak. Small ones would underflow beside the factors."""
        at, (queries, reads, writes) = self._at, map(self._scratch, range(3))
        peaks = jnp.maximum(*(columns(self.loader.vector(_Vector.PEAK, i)) for i in range(2)))
        bits = lax.bitcast_convert_type(jnp.maximum(jnp.max(peaks, axis=1), TINY), jnp.int32)
        peak = lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)  # A power of two.
        later, shrink = settle(later), to_bfloat16(1 / peak)

        def own(which: int, transpose: bool = False) -> Array:
            matrix = self._matrix(which, transpose) * by_row(shrink)
            return materialize(where_blocks(level, 0, matrix, zeros(jnp.bfloat16)))

        def add(sums: _Pair, product: Array, ref: Ref, factors: Array, weights: Array) -> _Pair:
            dx, decay = sums
            decay += _load(ref) * product * by_row(peak)
            return settle((dx + product * factors * by_row(weights * peak), decay))

        store_tile(queries, to_bfloat16(at.q() * later * by_row(rows.query)))
        store_tile(reads, to_bfloat16(at.k() * later * by_row(rows.key)))
        store_tile(writes, to_bfloat16(at.k() * divide(1, later) * by_row(rows.key * rows.beta)))
        sync(fence=True)
        dq, decay = add((sums.q, sums.decay), matmul((own(_M), writes)), queries, later, rows.query)
        dk, decay = add((sums.k, decay), matmul((own(_N), writes)), reads, later, rows.key)
        z = matmul((own(_M, True), queries), (own(_N, True), reads))
        earlier = divide(1, later + zero_from(level))  # Kept from above, it would spill.
        d_beta = jnp.sum(at.k() * (z * earlier), axis=1) * rows.key * peak
        dk, decay = add((dk, -decay), z, writes, earlier, rows.key * rows.beta)
        return _Sums(dq, dk, -decay, sums.beta + d_beta)

    def _write_gates(self, g: Array) -> list[Array]:
        """From dG and its remainder, in the first two scratch tiles."""
        source, half = self.source, self.loader.half
        from_here = band(lambda i, end: (i, end), SIDE)
        dg = matmul(*((from_here, self._scratch(i)) for i in range(2)))
        dg += columns(self.loader.vector(_Vector.CARRIED))
        gate = source.activate(g, half)
        dg = jnp.where((gate.value < LOWEST_GATE) | (indices(0) >= source.chunk.length), 0.0, dg)
        if source.tokens.a_log is None:
            self._write(self.out.g, dg)
            return []
        dg, d_rate = gate.pull_back(dg)
        self._write(self.out.g, dg)
        sync()
        store_tile(self._scratch(0), to_bfloat16(dg))
        sync()
        by_channel = widen(load_tile(self._scratch(0), jnp.bfloat16, transpose=True))
        return [jnp.sum(d_rate, axis=1), jnp.sum(by_channel, axis=1)]

    @property
    def _at(self) -> SharedChannels:
        return self.loader.channels

    def _scratch(self, which: int) -> Ref:
        return self.loader.memory.scratch.at[self.loader.half, which]

    def _matrix(self, which: int, transpose: bool = False) -> Array:
        return load_tile(self.loader.matrix(which), transpose=transpose)

    def _write(self, ref: Ref, tile: Array) -> None:
        store_permuted(tile, ref, self.source.corner(self.loader.half), 0, self.source.chunk.length)


def _load(ref: Ref) -> Array:
    return widen(load_tile(ref, jnp.bfloat16))
