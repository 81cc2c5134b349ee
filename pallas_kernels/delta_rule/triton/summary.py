"""The summaries of `common/cuts.py`, with a program for each block of columns of S₀ and of M."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence, next_boundary
from pallas_kernels.common.tiles import ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.cuts import Cuts, Starts, Summaries
from pallas_kernels.delta_rule.common.edges import NO_STATES, Edges, StateTile
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings, Split
from pallas_kernels.delta_rule.triton.join import compose, for_joining, identity_block, join
from pallas_kernels.delta_rule.triton.steps import take_steps
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_HORIZON = 128  # Chunks next to a cut that are searched for the point of forgetting.


def piece_starts(
    settings: Settings, rows: Rows, split: Split, operands: Any, edges: Edges, *, reverse: bool
) -> Starts | None:
    if split.piece >= rows.length:
        return None
    cuts = Cuts.of(rows, split.piece, operands.values, reverse=reverse, in_parts=False)
    return join(settings, rows, cuts, *_summarize(settings, rows, cuts, operands, edges), edges)


def summarize_edge(
    settings: Settings, rows: Rows, operands: Any, *, reverse: bool
) -> tuple[Array, Array]:
    cuts = Cuts.of(rows, rows.length, operands.values, reverse=reverse, in_parts=False)
    return compose(settings, cuts, *_summarize(settings, rows, cuts, operands, NO_STATES))


def _summarize(
    settings: Settings, rows: Rows, cuts: Cuts, operands: Any, edges: Edges
) -> tuple[Array, Summaries]:
    *_, reach, summaries = launch(
        _delta_rule_summarize,
        *(settings, rows, cuts, operands, edges.for_reading()),
        Output((cuts.total, settings.value_heads), jnp.int32),
        Summaries.outputs(settings, cuts, edges),
        programs=settings.summary_blocks * settings.value_heads * cuts.total,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )
    return reach, summaries


def _delta_rule_summarize(
    settings: Settings,
    rows: Rows,
    cuts: Cuts,
    operands: Any,
    edges: Edges,
    reach_ref: Ref,
    out: Summaries,
) -> None:
    block, head, index = program_index(settings.summary_blocks, settings.value_heads)
    size, keys, finds_m = settings.chunk, settings.keys, block >= settings.value_blocks
    columns, m_columns = settings.summary_columns(block)

    def summarize(sequence: Sequence, cut: Index) -> Index:
        boundary = next_boundary(sequence, cut, size)  # A row's edge may lie inside a chunk.

        def chunk_at(distance: Array) -> Chunk:
            offset = distance if cuts.reverse else -1 - distance
            return Chunk(settings, sequence, boundary + offset * size)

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
            state = identity_block(m_columns, keys)
            state += edges.first(tile, sequence.number, where=is_first & (reach == tokens))
            state = take_steps(
                operands, head, columns, lambda i: chunk_at(steps - 1 - i), steps, take, state
            )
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
