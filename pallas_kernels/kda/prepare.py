"""The first kernel: everything that does not depend on the state, for all chunks at once.

A program takes one chunk of one value head, and a block of its channels at a time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Product, block, ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.settings import CROWDED, Settings
from pallas_kernels.delta_rule.triton.inverse import invert, invert_precisely
from pallas_kernels.kda.levels import LOWEST_GATE, Channels, Level, RowFactors, anchor_masks
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_BLOCK = 32  # Channels.
_FEW_CHANNELS = 64  # With fewer, any keys are much alike, and the rounding of Kr and Kw shows.


class Rounded(NamedTuple):
    """What a crowded chunk has in two parts; see `settings.CROWDED`."""

    inverse: Ref  # T: [tokens, Hv, chunk]
    read: Ref  # Kr: [tokens, Hv, K]
    written: Ref  # Kw


class ChannelPrepared(NamedTuple):
    """The part of the rule that does not depend on the state. Slots are those of `Chunk.slot`."""

    rounded: Rounded
    remainders: Rounded | None  # Written only for crowded chunks.
    is_crowded: Ref | None  # [slots, Hv]
    queries: Ref  # Qr
    scores: Ref  # P
    decay: Ref  # exp(G_last): [slots, Hv, K]
    retention: Ref  # A bound on the log of the share of a state that outlasts a chunk: [slots, Hv]

    @classmethod
    def outputs(cls, settings: Settings, rows: Rows, count: int) -> "ChannelPrepared":
        heads, dtype = settings.value_heads, settings.product.dtype
        matrix, keys = (
            Output((count, heads, x), dtype) for x in (settings.chunk, settings.key_size)
        )
        slots = count // settings.chunk + count // rows.length * rows.count
        rounded, scalar = Rounded(matrix, keys, keys), Output((slots, heads), jnp.float32)
        crowded = (rounded, scalar) if settings.product is Product.BF16 else (None, None)
        decay = Output((slots, heads, settings.key_size), jnp.float32)
        return cls(rounded, crowded[0], crowded[1], keys, matrix, decay, scalar)


def prepare(settings: Settings, rows: Rows, tokens: Tokens) -> ChannelPrepared:
    count = len(tokens.v)
    *_, prepared = launch(
        _kda_prepare,
        *(
            settings,
            rows,
            tokens._replace(v=None),
            anchor_masks(settings, tokens),
            ChannelPrepared.outputs(settings, rows, count),
        ),
        programs=settings.value_heads
        * ceil_div(rows.length, settings.chunk)
        * count
        // rows.length,
    )
    return prepared


def _kda_prepare(
    settings: Settings, rows: Rows, tokens: Tokens, masks: Ref, out: ChannelPrepared
) -> None:
    size, dot, width = settings.chunk, settings.product, min(settings.key_tile, _BLOCK)
    head, stretch, row = program_index(settings.value_heads, ceil_div(rows.length, size))
    blocks = ceil_div(settings.key_size, width)

    def visit(sequence: Sequence, position: Index) -> None:
        chunk = Chunk(settings, sequence, position)
        factors = RowFactors.read(tokens, chunk, head)
        weights = factors.beta * factors.key

        def read_block(index: Index) -> Channels:
            return Channels.read(tokens, masks, chunk, head, block(index, width, settings.key_size))

        def write_keys(at: Channels, from_start: Array, refs: Rounded, part: int) -> None:
            read = at.k * from_start * factors.key[:, None]
            written = at.k * at.decay.to_end() * weights[:, None]
            for ref, x in ((refs.read, read), (refs.written, written)):
                store(ref, chunk.tokens, head, at.span, value=dot.parts(x)[part])

        def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (qk, kk, slowest), at = sums, read_block(index)
            from_start = at.decay.from_start()
            write_keys(at, from_start, out.rounded, 0)
            queries = at.q * from_start * factors.query[:, None]
            store(out.queries, chunk.tokens, head, at.span, value=queries)
            store(out.decay, chunk.slot, head, at.span, value=at.decay.whole())

            def add_level(level: Level, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                keys = (at.k * level.earlier).astype(dot.dtype).T
                qk, kk = (
                    jnp.where(level.pairs, dot(x * level.later, keys), 0.0) for x in (at.q, at.k)
                )
                return sums[0] + qk, sums[1] + kk

            qk, kk = at.decay.fold(add_level, (qk, kk))
            g = jnp.where(at.span.exists()[None, :], at.g, LOWEST_GATE)
            return qk, kk, jnp.maximum(slowest, jnp.max(g, axis=1))

        zeros, lowest = (
            jnp.zeros((size, size), jnp.float32),
            jnp.full(size, LOWEST_GATE, jnp.float32),
        )
        qk, kk, slowest = lax.fori_loop(0, blocks, add_block, (zeros, zeros, lowest))
        # A token keeps no more than its slowest channel does, and stretches by |1 − β‖k‖²| at most.
        growth = jnp.maximum(jnp.abs(1 - weights * factors.key * factors.key_squares), 1.0)
        retention = jnp.where(chunk.tokens.exists(), slowest + jnp.log(growth), 0.0)
        out.retention[chunk.slot, head] = jnp.sum(retention)

        def write_matrix(ref: Ref, matrix: Array) -> None:
            store(ref, chunk.tokens, head, chunk.whole, value=matrix)

        write_matrix(out.scores, qk * weights[None, :] * factors.query[:, None])
        is_below = iota(kk.shape, 0) > iota(kk.shape, 1)
        a = jnp.where(is_below, kk * weights[None, :] * factors.key[:, None], 0.0)
        if (remainders := out.remainders) is None:
            write_matrix(out.rounded.inverse, invert(a, dot))
            return

        def in_two_parts() -> None:
            refs = out.rounded.inverse, remainders.inverse
            for ref, part in zip(refs, dot.parts(invert_precisely(a)), strict=True):
                write_matrix(ref, part)

            @pl.loop(0, blocks)
            def _(index: Array) -> None:
                at = read_block(index)
                write_keys(at, at.decay.from_start(), remainders, 1)

        is_crowded = jnp.max(jnp.sum(jnp.abs(a), axis=1)) > CROWDED * size / 64
        is_crowded |= settings.key_size < _FEW_CHANNELS
        store(out.is_crowded, chunk.slot, head, value=is_crowded)
        lax.cond(
            is_crowded,
            in_two_parts,
            lambda: write_matrix(out.rounded.inverse, invert(a, Product.F16)),
        )

    rows.for_each_segment(row, stretch, size, size, visit)
