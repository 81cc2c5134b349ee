"""The arrays of `../triton/prepare.py`. Each warpgroup takes a partition of one value head."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import ceil_div, program_index
from pallas_kernels.delta_rule.channel_gate.buffers import ChannelPrepared, Rounded
from pallas_kernels.delta_rule.channel_gate.hopper.channels import (
    ChunkSource,
    SharedChannels,
    gate_tiles_dtype,
    inverse_norms,
)
from pallas_kernels.delta_rule.channel_gate.triton.steps import channel_operands
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import nan_if_growing
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.inverse import (
    invert,
    invert_compensated,
    mark_if_ill_conditioned,
)
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.delta_rule.scan.schedule import choose_partition_size
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.masks import lower_triangle, where_blocks
from pallas_kernels.mosaic.moves import Window, copy_rows, load_tile, store_tile, sync
from pallas_kernels.mosaic.permuted import store_permuted
from pallas_kernels.mosaic.registers import afresh, materialize, settle, unhoisted
from pallas_kernels.mosaic.tiles import divide, remainder, to_bfloat16, zeros
from pallas_kernels.mosaic.vectors import by_row, columns, zero_vector
from pallas_kernels.mosaic.wgmma import Transposed, matmul
from pallas_kernels.runtime.launch import Index, Ref, launch

_WARPGROUPS = 3  # They hide each other's waits. A fourth would leave too few registers.
_Sums = tuple[Array, Array]  # ⟨Q, K⟩ and ⟨K, K⟩.


class _Vector(enum.IntEnum):
    WEIGHT = 0  # β, over the key's norm.
    RETENTION = 1
    ILL_CONDITIONED = 2  # In its first element.


def prepare(problem: Problem) -> Operands:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    heads = settings.value_heads * problem.batch
    partition = choose_partition_size(
        heads, rows.length, _WARPGROUPS * problem.card.multiprocessors
    )
    jobs = heads * ceil_div(rows.length, partition)
    *_, prepared = launch(
        _kda_fused_prepare,
        settings,
        rows.for_mosaic(),
        partition,
        jobs,
        tokens._replace(v=None),
        ChannelPrepared.outputs(settings, rows, len(tokens.v))._replace(scores=None),
        programs=ceil_div(jobs, _WARPGROUPS),
        warps=4 * _WARPGROUPS,
        mosaic=True,
    )
    return channel_operands(tokens.v, prepared)


def _kda_fused_prepare(
    settings: Settings, rows: Rows, size: Index, jobs: Index, tokens: Tokens, out: ChannelPrepared
) -> None:
    own = lax.axis_index("warpgroup")
    job = lax.axis_index("program") * _WARPGROUPS + own
    head, partition, row = program_index(
        settings.value_heads, ceil_div(rows.length, size), program=job
    )

    def run(*memory: Ref) -> None:
        def walk() -> None:
            def at(start: tuple[Sequence, Index]) -> _ChunkPreparer:
                source = ChunkSource(tokens, Chunk(settings, *start), head)
                return _ChunkPreparer(source, out, own, *memory)

            def visit(start: tuple[Sequence, Index]) -> tuple[Sequence, Index]:
                factors = at(start).take()
                following = rows.next_chunk(row, *start, SIDE, stop)
                at(start).run(*factors)
                sync()
                pl.when(following[1] < stop)(at(following).fetch)
                return following

            first, stop = rows.chunks_in(row, partition, size, SIDE)
            pl.when(first[1] < stop)(at(first).fetch)
            unhoisted(lambda: lax.while_loop(lambda start: start[1] < stop, visit, first))

        pl.when(job < jobs)(walk)

    pl.run_scoped(
        run,
        tiles((_WARPGROUPS, 2, 2), tokens.k.dtype),
        tiles((_WARPGROUPS, 4), gate_tiles_dtype(tokens)),
        plgpu.SMEM((_WARPGROUPS, len(_Vector), SIDE), jnp.float32),
        plgpu.Barrier(num_arrivals=3, num_barriers=2 * _WARPGROUPS),
        collective_axes="warpgroup",
    )


class _ChunkPreparer(NamedTuple):
    source: ChunkSource
    out: ChannelPrepared
    own: Index  # The warpgroup, and its place in the shared memory that follows.
    keys: Ref  # q and k of each half.
    scratch: Ref  # The gates of each half, a right operand, and a second tile for the inverse.
    vectors: Ref
    arrived: Ref

    def fetch(self) -> None:
        for half in HALVES:
            self._channels(half).fetch(self.source, half)

    def run(self, query: Array, key: Array, weights: Array) -> None:
        def add_half(half: Index, sums: _Sums) -> _Sums:
            at = self._channels(half)
            return at.fold(
                lambda level, x, sums: self._add_pairs(at, level, 1, x, x, sums),
                lambda level, x, sums: self._add_pairs(at, level, 0, x, divide(1, x), sums),
                sums,
                causal=self.source.chunk.settings.invariant,
            )

        qk, kk = lax.fori_loop(0, len(HALVES), add_half, (zeros(), zeros()))

        def weighted(pairs: Array, rows: Array, depth: int) -> Array:
            pairs = pairs * columns(self._vector(_Vector.WEIGHT)) * by_row(rows)
            return jnp.where(lower_triangle(depth), pairs, 0.0)

        scores, minus_a = materialize(to_bfloat16(weighted(qk, query, 0))), weighted(kk, -key, 1)
        rounded, flag = minus_a.astype(jnp.float16), self._vector(_Vector.ILL_CONDITIONED)
        mark_if_ill_conditioned(rounded, flag)
        sync()  # All warps are done with the last right operand, too.
        x_ref, a_ref = self._factor, self._scratch(len(HALVES) + 1)

        def plain() -> None:
            inverse = invert(rounded, x_ref, a_ref)
            sync()
            store_tile(x_ref, inverse.astype(jnp.float32).astype(jnp.bfloat16))

        def compensated() -> None:
            low = (minus_a - rounded.astype(jnp.float32)).astype(jnp.float16)
            invert_compensated(rounded, low, x_ref, a_ref)
            sync()
            remainders = self.out.remainders
            assert remainders is not None
            self._copy(a_ref, remainders.inverse)
            sync()

            @pl.loop(0, len(HALVES))
            def _(half: Index) -> None:
                start = self._channels(half).from_start()
                self._write_keys(remainders, half, start, key, weights, is_low=True)

        lax.cond(flag[0] != 0, lambda: unhoisted(compensated), plain)
        sync()
        inverse = load_tile(x_ref, jnp.bfloat16, transpose=True)
        store_tile(a_ref, jnp.where(lower_triangle(), scores, inverse))
        sync()
        # The stores come after the last fence, which would wait for them.
        self._copy(a_ref, self.out.rounded.inverse)
        self._note(self.out.ill_conditioned, zero_vector() + flag[0])
        self._note(self.out.retention, jnp.sum(columns(self._vector(_Vector.RETENTION)), axis=1))

        @pl.loop(0, len(HALVES))
        def _(half: Index) -> None:
            at = self._channels(half)
            start = at.from_start()
            self._write(self.out.queries, half, at.q() * start * by_row(query))
            decay = self._write_keys(self.out.rounded, half, start, key, weights, is_low=False)
            corner = self.source.chunk.entry, self.source.head, half * SIDE
            store_permuted(decay, self.out.decay, corner, 0, 1)

    def take(self) -> tuple[Array, Array, Array]:
        """Fills the shared memory. Returns the factors of q and of k, and the latter times β."""
        source, chunk, beta = self.source, self.source.chunk, self.source.beta()
        (q0, k0, g0), (q1, k1, g1) = (settle(self._channels(i).take(source, i)) for i in HALVES)
        query, key = inverse_norms(chunk.settings, q0 + q1, k0 + k1)
        slowest = jnp.maximum(g0, g1)
        weights = nan_if_growing(slowest, beta * key)
        # A token keeps no more than its slowest channel does, and stretches by |1 − β‖k‖²| at most.
        growth = jnp.maximum(jnp.abs(1 - weights * key * (k0 + k1)), 1.0)
        self._vector(_Vector.RETENTION)[...] = slowest + jnp.log(growth)
        self._vector(_Vector.WEIGHT)[...] = weights
        self._vector(_Vector.ILL_CONDITIONED)[...] = (
            zero_vector() + 1 if chunk.settings.compensates_all else zero_vector()
        )
        sync(fence=True)
        return query * chunk.settings.scale, key, weights

    def _write_keys(
        self, refs: Rounded, half: Index, start: Array, key: Array, weights: Array, *, is_low: bool
    ) -> Array:
        """Writes Kr and Kw, or their remainders. Returns the chunk's decay in each row."""
        at = self._channels(half)
        end = at.to_end()
        for ref, factors, rows in ((refs.read, start, key), (refs.written, end, weights)):
            x = at.k() * factors * by_row(rows)
            self._write(ref, half, remainder(x) if is_low else x)
        return start * end

    def _add_pairs(
        self,
        at: SharedChannels,
        level: Index,
        value: int,
        later: Array,
        earlier: Array,
        sums: _Sums,
    ) -> _Sums:
        """Adds a level's pairs to the blocks that `where_blocks` takes for `level` and `value`."""
        k = at.k()
        store_tile(self._factor, to_bfloat16(k * earlier))
        keys = settle(to_bfloat16(k * later))
        lefts = settle(to_bfloat16(at.q() * later)), keys
        sync(fence=True)
        qk, kk = (
            settle(where_blocks(level, value, total + matmul((x, Transposed(self._factor))), total))
            for x, total in zip(lefts, sums, strict=True)
        )
        return qk, kk

    def _channels(self, half: Index) -> SharedChannels:
        own = afresh(self.own)
        q, k = (self.keys.at[own, half, i] for i in range(2))
        return SharedChannels(q, k, self._scratch(half), self.arrived.at[2 * own + half])

    @property
    def _factor(self) -> Ref:
        return self._scratch(len(HALVES))

    def _scratch(self, which: Index) -> Ref:
        return self.scratch.at[afresh(self.own), which]

    def _vector(self, which: _Vector) -> Ref:
        return self.vectors.at[afresh(self.own), int(which)]

    def _write(self, ref: Ref, half: Index, tile: Array) -> None:
        store_permuted(tile, ref, self.source.corner(half), 0, self.source.chunk.length)

    def _copy(self, tile_ref: Ref, ref: Ref) -> None:
        copy_rows(tile_ref, ref, self.source.corner(0), self.source.chunk.length)

    def _note(self, ref: Ref, values: Array) -> None:
        """Writes the first value to the chunk's entry."""
        Window(ref, (self.source.chunk.entry, self.source.head), (0,)).write(values, 1)
