"""The summaries of `common/cuts.py`, with a program for each block of columns of S₀ and of M."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.cuts import Cuts, Starts, Summaries
from pallas_kernels.delta_rule.common.edges import Edges, StateTile
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings, Split
from pallas_kernels.delta_rule.triton.join import for_joining, join
from pallas_kernels.delta_rule.triton.steps import take_steps
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_HORIZON = 128  # Chunks next to a cut that are searched for the point of forgetting.


def piece_starts(
    settings: Settings, rows: Rows, split: Split, operands: Any, edges: Edges, *, reverse: bool
) -> Starts | None:
    if split.piece >= rows.length:
        return None
    cuts = Cuts.of(rows, split, len(operands.values) // rows.length, reverse=reverse)
    *_, reach, summaries = launch(
        _delta_rule_summarize,
        *(settings, rows, cuts, operands, edges.for_reading()),
        Output((cuts.total, settings.value_heads), jnp.int32),
        Summaries.outputs(settings, cuts, edges),
        programs=_blocks(settings) * settings.value_heads * cuts.total,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )
    return join(settings, rows, cuts, reach, summaries, edges)


def _blocks(settings: Settings) -> int:
    """The blocks of columns of S₀, and then of M."""
    return settings.value_blocks + ceil_div(settings.key_size, settings.width)


def _delta_rule_summarize(
    settings: Settings,
    rows: Rows,
    cuts: Cuts,
    operands: Any,
    edges: Edges,
    reach_ref: Ref,
    out: Summaries,
) -> None:
    block, head, index = program_index(_blocks(settings), settings.value_heads)
    size, width, keys = settings.chunk, settings.width, settings.keys
    finds_m = block >= settings.value_blocks
    # The blocks of M lie past the last value column, where a load gives 0.
    columns = Span(block * width, width, settings.value_size - block * width)
    first_key = (block - settings.value_blocks) * width

    def summarize(sequence: Sequence, cut: Index) -> Index:
        def chunk_at(distance: Array) -> Chunk:
            offset = distance if cuts.reverse else -1 - distance
            return Chunk(settings, sequence, cut + offset * size)

        tokens, is_first = cuts.before(sequence, cut)
        chunks, distances = ceil_div(tokens, size), iota((_HORIZON,), 0)
        slots = chunk_at(jnp.minimum(distances, chunks - 1)).slot
        retained = jnp.cumsum(operands.prepared.retention[slots, head])
        needed = jnp.min(jnp.where(retained <= FORGOTTEN, distances + 1, chunks + 1))
        reach = jnp.minimum(needed * size, cuts.full_reach(sequence, cut))
        steps = jnp.minimum(needed, chunks)

        def take(step: Any, state: Array) -> Array:
            return (step.retreat(state) if cuts.reverse else step.advance(state))[0]

        @pl.when(~finds_m | cuts.links(reach, 0))
        def _() -> None:
            tile = StateTile(edges.order, head, keys, columns, transposed=True)
            state = (first_key + iota(tile.shape, 0) == iota(tile.shape, 1)).astype(jnp.float32)
            state += edges.first(tile, sequence.number, where=is_first & (reach == tokens))
            state = take_steps(
                operands, head, columns, lambda i: chunk_at(steps - 1 - i), steps, take, state
            )
            m_columns = Span(first_key, width, settings.key_size - first_key)
            lax.cond(
                finds_m,
                lambda: store(
                    out.transitions,
                    index,
                    head,
                    m_columns,
                    keys,
                    value=for_joining(settings, state),
                ),
                lambda: store(out.states, index, head, columns, keys, value=state),
            )

        return reach

    reach = cuts.visit(rows, index, summarize, otherwise=jnp.int32(0))
    store(reach_ref, index, head, value=reach, where=block == 0)
