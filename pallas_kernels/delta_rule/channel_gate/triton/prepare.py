"""The first kernel: everything that does not depend on the state, for all chunks at once.

A program takes one chunk of one value head, and a block of its channels at a time.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import block, ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.channel_gate.buffers import ChannelPrepared, Rounded
from pallas_kernels.delta_rule.channel_gate.levels import LOWEST_GATE
from pallas_kernels.delta_rule.channel_gate.triton.levels import (
    Channels,
    Level,
    RowFactors,
    anchor_masks,
)
from pallas_kernels.delta_rule.channel_gate.triton.steps import channel_operands
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.numerics import ILL_CONDITIONED
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.triton.inverse import invert, invert_precisely
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.runtime.launch import Index, Ref, launch

_BLOCK = 32  # Channels.
_FEW_CHANNELS = 64  # With fewer, any keys are correlated, and the rounding of Kr and Kw shows.


def prepare(problem: Problem) -> Operands:
    settings, rows, tokens = problem.settings, problem.rows, problem.tokens
    inputs, masks = tokens._replace(v=None), anchor_masks(settings, tokens)
    out = ChannelPrepared.outputs(settings, rows, len(tokens.v))
    programs = settings.value_heads * ceil_div(rows.length, settings.chunk) * problem.batch
    *_, out = launch(
        _kda_prepare,
        settings,
        rows,
        inputs,
        masks,
        out,
        programs=programs,
        same_bits=settings.invariant,
    )
    return channel_operands(tokens.v, out)


def _kda_prepare(
    settings: Settings, rows: Rows, tokens: Tokens, masks: Ref, out: ChannelPrepared
) -> None:
    size, dot, width = settings.chunk, settings.matmul, min(settings.key_tile, _BLOCK)
    head, partition, row = program_index(settings.value_heads, ceil_div(rows.length, size))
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
                store(ref, chunk.tokens, head, at.span, value=dot.with_remainder(x)[part])

        def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (qk, kk, slowest), at = sums, read_block(index)
            from_start = at.decay.from_start()
            write_keys(at, from_start, out.rounded, 0)
            queries = at.q * from_start * factors.query[:, None]
            store(out.queries, chunk.tokens, head, at.span, value=queries)
            store(out.decay, chunk.entry, head, at.span, value=at.decay.whole())

            def add_level(level: Level, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                keys = (at.k * level.earlier).astype(dot.dtype).T
                qk, kk = (
                    jnp.where(level.pairs, dot(x * level.later, keys), 0.0) for x in (at.q, at.k)
                )
                return sums[0] + qk, sums[1] + kk

            qk, kk = at.decay.fold(add_level, (qk, kk), causal=settings.invariant)
            g = jnp.where(at.span.exists()[None, :], at.g, LOWEST_GATE)
            return qk, kk, jnp.maximum(slowest, jnp.max(g, axis=1))

        zeros = jnp.zeros((size, size), jnp.float32)
        lowest = jnp.full(size, LOWEST_GATE, jnp.float32)
        qk, kk, slowest = lax.fori_loop(0, blocks, add_block, (zeros, zeros, lowest))
        # A token keeps no more than its slowest channel does, and stretches by |1 − β‖k‖²| at most.
        growth = jnp.maximum(jnp.abs(1 - weights * factors.key * factors.key_squares), 1.0)
        retention = jnp.where(chunk.tokens.exists(), slowest + jnp.log(growth), 0.0)
        out.retention[chunk.entry, head] = jnp.sum(retention)

        def write_matrix(ref: Ref, matrix: Array) -> None:
            store(ref, chunk.tokens, head, chunk.whole, value=matrix)

        write_matrix(out.scores, qk * weights[None, :] * factors.query[:, None])
        is_below = iota(kk.shape, 0) > iota(kk.shape, 1)
        a = jnp.where(is_below, kk * weights[None, :] * factors.key[:, None], 0.0)
        if (remainders := out.remainders) is None:
            write_matrix(out.rounded.inverse, invert(a, dot))
            return

        def compensated() -> None:
            refs = out.rounded.inverse, remainders.inverse
            for ref, part in zip(refs, dot.with_remainder(invert_precisely(a)), strict=True):
                write_matrix(ref, part)

            @pl.loop(0, blocks)
            def _(index: Array) -> None:
                at = read_block(index)
                write_keys(at, at.decay.from_start(), remainders, 1)

        ill_conditioned = jnp.max(jnp.sum(jnp.abs(a), axis=1)) > ILL_CONDITIONED * size / 64
        ill_conditioned |= settings.key_size < _FEW_CHANNELS or settings.invariant
        store(out.ill_conditioned, chunk.entry, head, value=ill_conditioned)
        lax.cond(
            ill_conditioned,
            compensated,
            lambda: write_matrix(out.rounded.inverse, invert(a, Matmul.F16)),
        )

    rows.for_each_segment(row, partition, size, size, visit)
