"""The summaries of `scan/splits.py`, with a program for each block of columns of S₀ and of M."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence, next_boundary
from pallas_kernels.common.tiles import ceil_div, iota, program_index, store
from pallas_kernels.delta_rule.common.numerics import MIN_LOG_DECAY
from pallas_kernels.delta_rule.common.states import StateIO, StateTile
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.join import for_joining, identity_block
from pallas_kernels.delta_rule.scan.settings import Problem, Settings
from pallas_kernels.delta_rule.scan.splits import SplitPoints, Summaries
from pallas_kernels.delta_rule.scan.triton.steps import Operands, Step, take_steps
from pallas_kernels.runtime.launch import Index, launch

_SEARCHED = 128  # Chunks next to a split point that are searched for the point of forgetting.


def summarize(
    operands: Operands, problem: Problem, split: int, reverse: bool, state_io: StateIO
) -> Summaries:
    points = SplitPoints.of(problem, split, reverse=reverse, subdivide=False)
    settings = problem.settings
    return launch(
        _delta_rule_summarize,
        settings,
        problem.rows,
        operands,
        state_io.for_reading(),
        Summaries.outputs(settings, points, state_io),
        programs=settings.summary_blocks * settings.value_heads * points.total,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )[-1]


def _delta_rule_summarize(
    settings: Settings, rows: Rows, operands: Operands, state_io: StateIO, out: Summaries
) -> None:
    block, head, index = program_index(settings.summary_blocks, settings.value_heads)
    size, keys, finds_m = settings.chunk, settings.keys, block >= settings.value_blocks
    (columns, m_columns), points = settings.summary_columns(block), out.points.at(rows, index)

    def visit(sequence: Sequence, point: Index) -> Index:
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
                settings,
                operands,
                head,
                columns,
                lambda i: chunk_at(steps - 1 - i),
                steps,
                take,
                state,
            )

            def store_m() -> None:
                m = for_joining(settings, points, state)
                store(out.transitions, index, head, m_columns, keys, value=m)

            lax.cond(
                finds_m, store_m, lambda: store(out.states, index, head, columns, keys, value=state)
            )

        return lookback

    lookback = points.visit(rows, index, visit, otherwise=jnp.int32(0))
    store(out.lookback, index, head, value=lookback, where=block == 0)
