"""The last kernel of the backward pass: dq, dk, dg and dβ. Memory bounds it.

A program walks a stretch of chunks for one key head, and sums over that head's value heads, 128
columns at a time. dg and dβ are written for each such block. Each of its two warpgroups has half of
the keys' channels, in woven order, since the states come so.
`gradient_step.py` has the formulas, and `gradient_feed.py` the copies.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, program_index
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.settings import Settings, choose_stretch
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.gradient_feed import (
    Feed,
    FeedSources,
    Gates,
    Turn,
    Workspace,
    workspace,
)
from pallas_kernels.delta_rule.hopper.gradient_step import ChunkGradients
from pallas_kernels.delta_rule.triton.gradients import Gradients
from pallas_kernels.mosaic.moves import Window, fill_rows
from pallas_kernels.mosaic.tiles import SIDE, unhoisted, zero_vector
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch


def gradients(
    settings: Settings, rows: Rows, card: Card, sources: FeedSources, errors: Errors
) -> Gradients:
    inputs = sources.inputs
    lanes = settings.key_heads * len(inputs.k) // rows.length
    stretch = choose_stretch(lanes, rows.length, card.multiprocessors)
    dq, dk = (Output.like(inputs.k) if x is None else InPlace(x) for x in errors[:2])
    blocks, (tokens, heads) = settings.wide_blocks, inputs.g.shape
    gates = (
        Output((tokens, heads * blocks), x.dtype if blocks == 1 else jnp.float32)
        for x in inputs[3:]
    )
    *_, out = launch(
        _delta_rule_fused_gradients,
        *(settings, rows.for_mosaic(), stretch, sources, errors.others),
        Gradients(dq, dk, *gates),
        programs=lanes * ceil_div(rows.length, stretch),
        warps=8,
        mosaic=True,
    )
    dg, d_beta = (
        dx.reshape(tokens, heads, blocks).sum(2).astype(x.dtype) if blocks > 1 else dx
        for dx, x in zip(out[2:], inputs[3:], strict=True)
    )
    return Gradients(out.q, out.k, dg, d_beta)


def _delta_rule_fused_gradients(
    settings: Settings,
    rows: Rows,
    stretch_size: Index,
    sources: FeedSources,
    other_errors: Ref | None,
    out: Gradients,
) -> None:
    key_head, stretch, row = program_index(
        settings.key_heads, ceil_div(rows.length, stretch_size), program=lax.axis_index("program")
    )
    half, first_head = lax.axis_index("warpgroup"), key_head * settings.group
    blocks = settings.wide_blocks
    (first, begin), stop = rows.chunks_in(row, stretch, stretch_size, SIDE)

    def run(memory: Workspace) -> None:
        hosts = out[:2] if settings.key_size == settings.value_size else (None, None)
        feed = Feed(settings, sources, Errors(hosts[0], hosts[1], other_errors), memory, half)

        def visit(place: tuple[Sequence, Index, Gates]) -> tuple[Sequence, Index, Gates]:
            sequence, position, gates = place
            later, after = rows.next_chunk(row, sequence, position, SIDE, stop)

            def following(member: Index) -> Turn:
                stays = member + 1 < settings.group * blocks
                *own, start = (
                    jnp.where(stays, x, y)
                    for x, y in zip((*sequence, position), (*later, after), strict=True)
                )
                member = jnp.where(stays, member + 1, 0)
                block, head = program_index(blocks, program=member) if blocks > 1 else (0, member)
                return Turn(
                    Chunk(settings, Sequence(*own), start), first_head + head, start < stop, block
                )

            chunk = ChunkGradients.start(
                feed.anchored(position), Chunk(settings, sequence, position), key_head, out
            )
            pl.when(after < stop)(lambda: feed.fetch_keys(after, key_head))
            return later, after, chunk.finish(gates, following)

        pl.when(begin < stop)(lambda: feed.fetch_keys(begin, key_head))
        gates = feed.fetch(Turn(Chunk(settings, first, begin), first_head, begin < stop))
        unhoisted(
            lambda: lax.while_loop(lambda place: place[1] < stop, visit, (first, begin, gates))
        )

    def clear(padding: Span) -> None:
        corner = padding.start, key_head, half * SIDE
        for ref in (out.q, out.k):
            fill_rows(ref, corner, padding.count, nan=rows.is_refused(row))

        @pl.loop(first_head * blocks, (first_head + settings.group) * blocks)
        def _(head: Array) -> None:
            blank = rows.nan_if_refused(row, zero_vector())
            for ref in (out.g, out.beta):
                Window(ref, (padding.start, head), (0,)).write(blank, padding.count)

    pl.run_scoped(run, workspace(out.q.dtype), collective_axes="warpgroup")
    rows.for_each_padding(row, stretch, stretch_size, SIDE, clear)
