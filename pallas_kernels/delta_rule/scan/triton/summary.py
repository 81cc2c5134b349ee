"""The summaries of `scan/splits.py`, with a program for each block of columns of S₀ and of M."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence, next_boundary
from pallas_kernels.common.tiles import ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY
from pallas_kernels.delta_rule.common.states import NO_STATES, StateIO, StateTile
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.join import compose, for_joining, identity_block, join
from pallas_kernels.delta_rule.scan.schedule import Schedule
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints, Starts, Summaries
from pallas_kernels.delta_rule.scan.triton.steps import Operands, Step, take_steps
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_SEARCHED = 128  # Chunks next to a split point that are searched for the point of forgetting.


def split_starts(
    settings: Settings,
    rows: Rows,
    schedule: Schedule,
    operands: Operands,
    state_io: StateIO,
    reverse: bool,
) -> Starts | None:
    if schedule.split_size >= rows.length:
        return None
    points = SplitPoints.of(
        rows, schedule.split_size, operands.values, reverse=reverse, subdivide=False
    )
    lookback, summaries = _summarize(settings, rows, points, operands, state_io)
    return join(settings, rows, points, lookback, summaries, state_io)


def summarize_shard(
    settings: Settings, rows: Rows, operands: Operands, reverse: bool
) -> tuple[Array, Array]:
    points = SplitPoints.of(rows, rows.length, operands.values, reverse=reverse, subdivide=False)
    lookback, summaries = _summarize(settings, rows, points, operands, NO_STATES)
    return compose(settings, points, lookback, summaries)


def _summarize(
    settings: Settings, rows: Rows, points: SplitPoints, operands: Operands, state_io: StateIO
) -> tuple[Array, Summaries]:
    *_, lookback, summaries = launch(
        _delta_rule_summarize,
        settings,
        rows,
        points,
        operands,
        state_io.for_reading(),
        Output((points.total, settings.value_heads), jnp.int32),
        Summaries.outputs(settings, points, state_io),
        programs=settings.summary_blocks * settings.value_heads * points.total,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )
    return lookback, summaries


def _delta_rule_summarize(
    settings: Settings,
    rows: Rows,
    points: SplitPoints,
    operands: Operands,
    state_io: StateIO,
    lookback_ref: Ref,
    out: Summaries,
) -> None:
    block, head, index = program_index(settings.summary_blocks, settings.value_heads)
    size, keys, finds_m = settings.chunk, settings.keys, block >= settings.value_blocks
    columns, m_columns = settings.summary_columns(block)

    def summarize(sequence: Sequence, point: Index) -> Index:
        boundary = next_boundary(sequence, point, size)  # A shard may end inside a chunk.

        def chunk_at(distance: Array) -> Chunk:
            offset = distance if points.reverse else -1 - distance
            return Chunk(settings, sequence, boundary + offset * size)

        tokens, is_first = points.before(sequence, point)
        chunks, distances = ceil_div(tokens, size), iota((_SEARCHED,), 0)
        entries = chunk_at(jnp.minimum(distances, chunks - 1)).entry
        retained = jnp.cumsum(operands.prepared.retention[entries, head])
        needed = jnp.min(jnp.where(retained <= MIN_LOG_DECAY, distances + 1, chunks + 1))
        lookback = jnp.minimum(needed * size, points.full_lookback(sequence, point))
        steps = jnp.minimum(needed, chunks)

        def take(step: Step, state: Array) -> Array:
            return (step.backward_step(state) if points.reverse else step.forward_step(state))[0]

        @pl.when(~finds_m | points.links(lookback, 0))
        def _() -> None:
            tile = StateTile(state_io.order, head, keys, columns, transposed=True)
            state = identity_block(m_columns, keys)
            state += state_io.first(tile, sequence.number, where=is_first & (lookback == tokens))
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

        return lookback

    lookback = points.visit(rows, index, summarize, otherwise=jnp.int32(0))
    store(lookback_ref, index, head, value=lookback, where=block == 0)
