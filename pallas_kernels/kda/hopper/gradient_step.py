"""One chunk of the gradient kernel, with the formulas of `kda/gradients.py`.

In every level but the last, a token is either the later or the earlier one of all its pairs. So one
tile holds both what the keys read and what they write, and one product gives both Y and Z.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.hopper.gradient_feed import D_OUT, D_VALUES, ERRORS, Feed, Turn
from pallas_kernels.kda.gradients import TINY, small_beta
from pallas_kernels.kda.hopper.channels import Channels, Source, inverse_norms
from pallas_kernels.kda.levels import LOWEST_GATE
from pallas_kernels.mosaic.masks import BAND, band, where_blocks
from pallas_kernels.mosaic.moves import Window, load_tile, store_tile, sync
from pallas_kernels.mosaic.products import Transposed, products
from pallas_kernels.mosaic.tiles import (
    SIDE,
    by_row,
    columns,
    diagonal,
    divide,
    indices,
    load_vector,
    lower_triangle,
    now,
    remainder,
    row_numbers,
    to_bfloat16,
    widen,
    zero_from,
    zeros,
)
from pallas_kernels.mosaic.woven import store_woven
from pallas_kernels.runtime.launch import Index, Ref

_M, _N = range(2)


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

    feed: Feed
    source: Source
    out: Tokens

    def run(self, following: Turn) -> list[Array]:
        """Writes the chunk's gradients. Returns the terms of those of `a_log` and `dt_bias`."""
        feed, source, settings = self.feed, self.source, self.source.chunk.settings
        read, beta = source.read(feed.half), source.beta()
        feed.warm(following)
        source._replace(chunk=following.chunk).warm(feed.half, following.exists)
        for which, x in enumerate(self._at.take(source, feed.half, *read)[:2]):
            self._vector(_Vector(which))[...] = x
        direct = self._share_matrix()
        norms = inverse_norms(settings, *map(self._total, list(_Vector)[:2]))
        rows = _Rows(norms[0] * settings.scale, norms[1], beta)

        sums = self._from_states(rows, following)
        sums = self._at.fold(
            partial(self._add_level, rows), partial(self._add_last_level, rows), sums
        )

        self._vector(_Vector.D_BETA)[...] = sums.beta
        along = (_Vector.ALONG_QUERY, self._at.q, sums.q), (_Vector.ALONG_KEY, self._at.k, sums.k)
        for which, load, dx in along if settings.normalize else ():
            self._vector(which)[...] = jnp.sum(load() * dx, axis=1)
        sync(everyone=True)
        for ref, norm, (which, load, dx) in zip(self.out, norms, along, strict=False):
            if settings.normalize:
                dx = dx - load() * by_row(self._total(which) * norm * norm)
            self._write(ref, dx)

        @pl.when(feed.half == _N)
        def _() -> None:
            is_small = beta < small_beta(source.tokens.k.dtype)
            d_beta = jnp.where(is_small, self._total(_Vector.D_BETA), direct / beta)
            Window(self.out.beta, source.corner(0)[:2], (0,)).write(d_beta, source.chunk.length)

        return self._write_gates(sums.decay)

    def _share_matrix(self) -> Array:
        """The first warpgroup stores M, and the second N. That one returns `row_sums(E ∘ dV)`."""
        feed, half = self.feed, self.feed.half
        feed.await_tokens(self.source.chunk.length)
        raw = products(*zip(feed.tokens(half), map(Transposed, feed.tokens(ERRORS)), strict=True))
        matrix = jnp.where(lower_triangle(half), raw * (1 - 2 * half).astype(jnp.float32), 0.0)
        store_tile(feed.matrix(half), to_bfloat16(matrix))
        self._vector(_Vector.PEAK)[...] = jnp.max(jnp.abs(matrix), axis=1)
        direct = diagonal(raw)
        sync(everyone=True, fence=True)
        return direct

    def _from_states(self, rows: _Rows, following: Turn) -> _Sums:
        feed, at = self.feed, self._at

        def with_state(tokens: int, state: int) -> Array:
            return products(*zip(feed.tokens(tokens), feed.state(state), strict=True))

        def wide(ref: Ref) -> Array:
            return widen(load_tile(ref, transpose=True))

        feed.await_states(self.source.chunk)
        pairs = zip(feed.state(0), feed.state(1), strict=True)
        first, second = (now(jnp.sum(wide(x) * wide(y), axis=1)) for x, y in pairs)
        carried = now((first + second) * at.whole())
        start = at.from_start()
        dq = now(with_state(D_OUT, 0) * start * by_row(rows.query))
        dk = now(with_state(D_VALUES, 0) * start * by_row(-rows.key))
        z = now(at.to_end() * with_state(ERRORS, 1) * by_row(rows.key))

        k = at.k()
        d_beta, written = jnp.sum(k * z, axis=1), to_bfloat16(k * z * by_row(rows.beta))
        store_tile(self._scratch(0), written)
        sums = dk + z * by_row(rows.beta), k * dk - widen(written), d_beta
        dk, decay, d_beta = now(sums)
        sync(everyone=True, fence=True)
        feed.fetch_tiles(following)
        self._vector(_Vector.CARRIED)[...] = carried + jnp.sum(wide(self._scratch(0)), axis=1)
        return _Sums(dq, dk, now(decay + at.q() * dq), d_beta)

    def _add_level(self, rows: _Rows, level: Index, factors: Array, sums: _Sums) -> _Sums:
        at, queries, keys = self._at, self._scratch(0), self._scratch(1)
        is_earlier = row_numbers() & (8 << level) == 0
        weights = jnp.where(is_earlier, rows.key * rows.beta, rows.key)

        def own(matrix: Array) -> Array:
            return now(where_blocks(level, 1, matrix, zeros(jnp.bfloat16)))

        store_tile(queries, to_bfloat16(at.q() * factors * by_row(rows.query)))
        store_tile(keys, to_bfloat16(at.k() * factors * by_row(weights)))
        sync(fence=True)
        x = products((own(self._matrix(_M)), keys))
        dq, decay = now(
            (sums.q + x * factors * by_row(rows.query), sums.decay + _load(queries) * x)
        )
        both = own(self._matrix(_N) + self._matrix(_N, transpose=True))
        yz = products((both, keys), (own(self._matrix(_M, transpose=True)), queries))
        decay = now(decay + _load(keys) * yz * by_row(jnp.where(is_earlier, -1.0, 1.0)))
        yz = now(yz * factors)
        d_beta = jnp.where(is_earlier, jnp.sum(at.k() * yz, axis=1) * rows.key, 0.0)
        return _Sums(dq, sums.k + yz * by_row(weights), decay, sums.beta + d_beta)

    def _add_last_level(self, rows: _Rows, level: Index, later: Array, sums: _Sums) -> _Sums:
        """M and N are divided by their peak. Small ones would underflow beside the factors."""
        at, (queries, reads, writes) = self._at, map(self._scratch, range(3))
        peaks = jnp.maximum(*(columns(self._vector(_Vector.PEAK, i)) for i in range(2)))
        peak = now(jnp.maximum(jnp.max(peaks, axis=1), TINY))
        later, shrink = now(later), 1 / peak

        def own(which: int, transpose: bool = False) -> Array:
            matrix = widen(self._matrix(which, transpose)) * by_row(shrink)
            return now(where_blocks(level, 0, to_bfloat16(matrix), zeros(jnp.bfloat16)))

        def add(sums: Any, product: Array, ref: Ref, factors: Array, weights: Array) -> Any:
            dx, decay = sums
            decay += _load(ref) * product * by_row(peak)
            return now((dx + product * factors * by_row(weights * peak), decay))

        store_tile(queries, to_bfloat16(at.q() * later * by_row(rows.query)))
        store_tile(reads, to_bfloat16(at.k() * later * by_row(rows.key)))
        store_tile(writes, to_bfloat16(at.k() * divide(1, later) * by_row(rows.key * rows.beta)))
        sync(fence=True)
        dq, decay = add(
            (sums.q, sums.decay), products((own(_M), writes)), queries, later, rows.query
        )
        dk, decay = add((sums.k, decay), products((own(_N), writes)), reads, later, rows.key)
        z = products((own(_M, True), queries), (own(_N, True), reads))
        earlier = divide(1, later + zero_from(level))  # Kept from above, it would spill.
        d_beta = jnp.sum(at.k() * (z * earlier), axis=1) * rows.key * peak
        dk, decay = add((dk, -decay), z, writes, earlier, rows.key * rows.beta)
        return _Sums(dq, dk, -decay, sums.beta + d_beta)

    def _write_gates(self, decay: Array) -> list[Array]:
        source, half = self.source, self.feed.half
        stored, high = source.gates(half), to_bfloat16(decay / BAND)
        store_tile(self._scratch(0), high)
        store_tile(self._scratch(1), remainder(decay / BAND))
        sync(fence=True)
        from_here = band(lambda i, end: (i, end), SIDE)
        dg = products(*((from_here, self._scratch(i)) for i in range(2)))
        dg += columns(self._vector(_Vector.CARRIED))
        gate = source.activate(stored, half)
        dg = jnp.where((gate.value < LOWEST_GATE) | (indices(0) >= source.chunk.length), 0.0, dg)
        if source.tokens.a_log is None:
            self._write(self.out.g, dg)
            return []
        dg, d_rate = gate.pull_back(dg)
        self._write(self.out.g, dg)
        sync()
        store_tile(self._scratch(0), to_bfloat16(dg))
        sync()
        by_channel = widen(load_tile(self._scratch(0), transpose=True))
        return [jnp.sum(d_rate, axis=1), jnp.sum(by_channel, axis=1)]

    @property
    def _at(self) -> Channels:
        landing, half = self.feed.memory.landing, self.feed.half
        return Channels(landing.at[half, 0], landing.at[half, 1], self._scratch(2))

    def _scratch(self, which: int) -> Ref:
        return self.feed.memory.keys.at[self.feed.half, which]

    def _matrix(self, which: int, transpose: bool = False) -> Array:
        return load_tile(self.feed.matrix(which), transpose=transpose)

    def _vector(self, which: _Vector, half: Any = None) -> Ref:
        return self.feed.memory.vectors.at[self.feed.half if half is None else half, int(which)]

    def _total(self, which: _Vector) -> Array:
        return load_vector(self._vector(which, 0)) + load_vector(self._vector(which, 1))

    def _write(self, ref: Ref, tile: Array) -> None:
        store_woven(tile, ref, self.source.corner(self.feed.half), 0, self.source.chunk.length)


def _load(ref: Ref) -> Array:
    return widen(load_tile(ref))
