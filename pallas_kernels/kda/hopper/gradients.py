"""The work of `kda/gradients.py`. A program walks a stretch of one value head.

Each of its two warpgroups has half of the channels. The copies are those of the delta rule's
gradient kernel, and `gradient_step.py` has a chunk's arithmetic.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, program_index
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.common.chunks import Chunk, ScanResults
from pallas_kernels.delta_rule.common.settings import Settings, choose_stretch
from pallas_kernels.delta_rule.hopper.errors import Errors
from pallas_kernels.delta_rule.hopper.gradient_feed import (
    Feed,
    FeedSources,
    Turn,
    Workspace,
    workspace,
)
from pallas_kernels.delta_rule.hopper.pipeline import RuleInputs
from pallas_kernels.kda.gradients import gradient_outputs, summed
from pallas_kernels.kda.hopper.channels import Source
from pallas_kernels.kda.hopper.gradient_step import ChannelGradients
from pallas_kernels.mosaic.moves import Window, sync
from pallas_kernels.mosaic.tiles import SIDE, columns, tiles, unhoisted, zero_vector, zeros
from pallas_kernels.mosaic.woven import store_woven
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, launch


def gradients(
    settings: Settings, rows: Rows, card: Card, tokens: Tokens, results: ScanResults
) -> Tokens:
    batch = len(tokens.v) // rows.length
    stretch = choose_stretch(batch * settings.value_heads, rows.length, card.multiprocessors)
    stretches = batch * ceil_div(rows.length, stretch)
    *_, found = launch(
        _kda_fused_gradients,
        *(settings, rows.for_mosaic(), stretch, tokens._replace(v=None), results),
        gradient_outputs(settings, tokens, stretches),
        programs=settings.value_heads * stretches,
        warps=8,
        mosaic=True,
    )
    return summed(settings, tokens, found._replace(v=results.d_values), batch)


def _kda_fused_gradients(
    settings: Settings, rows: Rows, size: Index, tokens: Tokens, results: ScanResults, out: Tokens
) -> None:
    stretches, half = ceil_div(rows.length, size), lax.axis_index("warpgroup")
    head, stretch, row = program_index(
        settings.value_heads, stretches, program=lax.axis_index("program")
    )
    first, stop = rows.chunks_in(row, stretch, size, SIDE)

    def turn(sequence: Sequence, position: Index) -> Turn:
        return Turn(Chunk(settings, sequence, position), head, position < stop)

    def run(memory: Workspace) -> None:
        inputs = RuleInputs(None, None, results.d_out, None, None)
        feed = Feed(
            replace(settings, key_heads=settings.value_heads),
            FeedSources(inputs, results.d_values, results.states, results.d_states, None),
            *(Errors(results.errors, None, None), memory, half),
        )

        def visit(carry: Any) -> Any:
            sequence, position, sums = carry
            following = rows.next_chunk(row, sequence, position, SIDE, stop)
            source = Source(tokens, Chunk(settings, sequence, position), head)
            found = ChannelGradients(feed.anchored(position), source, out).run(turn(*following))
            return *following, [x + y for x, y in zip(sums, found, strict=True)]

        feed.fetch_tiles(turn(*first))
        sums = [zero_vector() for ref in out[5:] if ref is not None]
        *_, sums = unhoisted(
            lambda: lax.while_loop(lambda carry: carry[1] < stop, visit, (*first, sums))
        )

        corner, vector = (row * stretches + stretch, head, half * SIDE), memory.vectors.at[half, 0]
        for ref, total in zip(out[5:], sums, strict=False):
            sync(everyone=True)
            vector[...] = rows.nan_if_refused(row, total)
            sync()
            store_woven(columns(vector), ref, corner, 0, 1)

    def clear(padding: Span) -> None:
        corner = padding.start, head, half * SIDE
        for ref in (out.q, out.k, out.g):
            store_woven(rows.nan_if_refused(row, zeros()), ref, corner, 0, padding.count)
        blank = rows.nan_if_refused(row, zero_vector())
        Window(out.beta, corner[:2], (0,)).write(blank, padding.count)

    memory = workspace(tokens.k.dtype)._replace(keys=tiles((2, 3), jnp.bfloat16))
    pl.run_scoped(run, memory, collective_axes="warpgroup")
    rows.for_each_padding(row, stretch, size, SIDE, clear)
