"""The states at the cuts of long sequences, from which their pieces are scanned side by side.

A piece maps the state that enters it affinely, `S ↦ M S + S₀`. One kernel finds that summary for
every piece at once: S₀ by scanning from 0, and M by scanning from the identity with no values. A
second one chains the summaries. The state's gradient is affine too, in the other direction.

Where the chunks before a cut forget whatever came earlier, only they are scanned, M is not needed,
and a new chain starts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Rows, Sequence, next_boundary
from pallas_kernels.common.tiles import (
    Product,
    Span,
    ceil_div,
    div,
    iota,
    load,
    pick,
    program_index,
    store,
)
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.settings import FORGOTTEN, Settings, Split
from pallas_kernels.delta_rule.triton.scan import Starts, given_state
from pallas_kernels.delta_rule.triton.steps import Operands, Step, take_steps
from pallas_kernels.runtime.launch import Index, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_HORIZON = 128  # Chunks next to a cut that are searched for the point of forgetting.


class Summaries(NamedTuple):
    """The summary of the piece before each cut. A cut's index is `position // piece`."""

    offset: Ref  # S₀ᵀ: [cuts, Hv, V, K]
    transition: Ref  # M: [cuts, Hv, K, K]
    forgets: Ref  # 1 where M is 0, and was not written: [cuts, Hv]


def piece_starts(
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Operands,
    given: Array | None,
    *,
    reverse: bool,
) -> Starts:
    """The states that a scan's pieces start from, given those that its sequences start from."""
    if split.piece >= rows.length:
        return Starts(given, None)
    tokens, heads, key_size = operands.k.shape[0], settings.value_heads, settings.key_size
    batch, cuts = tokens // rows.length, tokens // split.piece + 1
    places = heads * cuts_in_row(rows, split.piece) * batch
    states = Output((cuts, heads, settings.value_size, key_size), jnp.float32)
    transitions = Output((cuts, heads, key_size, key_size), jnp.float32)
    *_, summaries = launch(
        _delta_rule_summarize,
        *(reverse, settings, rows, split.piece),
        operands,
        Summaries(states, transitions, Output((cuts, heads), jnp.int32)),
        programs=_summary_blocks(settings) * places,
        stages=settings.scan_stages,
    )
    return join(settings, rows, split.piece, batch, summaries, given, reverse=reverse)


def join(
    settings: Settings,
    rows: Rows,
    piece: int,
    batch: int,
    summaries: Summaries,
    given: Array | None,
    *,
    reverse: bool,
) -> Starts:
    *_, starts = launch(
        _delta_rule_join,
        *(reverse, settings, rows, piece, summaries),
        Starts(given, Output.like(summaries.offset)),
        programs=settings.value_blocks * settings.value_heads * cuts_in_row(rows, piece) * batch,
    )
    return starts if reverse else starts._replace(joined=residual("starts", starts.joined))


def _summary_blocks(settings: Settings) -> int:
    """The blocks of columns of S₀, and then of M."""
    return settings.value_blocks + ceil_div(settings.key_size, settings.width)


def cuts_in_row(rows: Rows, piece: Index) -> Index:
    return ceil_div(rows.length, piece) - 1


def with_cut(
    rows: Rows,
    row: Index,
    number: Index,
    piece: Index,
    visit: Callable[[Sequence, Index], Any],
    otherwise: Any = None,
) -> Any:
    """Visits the cut in stretch `number + 1` of the row, if any. Cuts are a piece or more apart."""
    low = row * rows.length + (number + 1) * piece
    first, last = rows.extent(row)

    def search() -> Any:
        sequence = rows.sequence_at(row, low)
        cut = next_boundary(sequence, low, piece)
        is_inside = (sequence.start < cut) & (cut < sequence.end)
        return lax.cond(is_inside, lambda: visit(sequence, cut), lambda: otherwise)

    return lax.cond((first <= low) & (low < last), search, lambda: otherwise)


def _delta_rule_summarize(
    reverse: bool, settings: Settings, rows: Rows, piece: Index, operands: Operands, out: Summaries
) -> None:
    block, head, number, row = program_index(
        _summary_blocks(settings), settings.value_heads, cuts_in_row(rows, piece)
    )
    width, shape = settings.width, (settings.width, settings.key_tile)
    finds_m = block >= settings.value_blocks
    # The blocks of M lie past the last value column, where a load gives 0.
    columns = Span(block * width, width, settings.value_size - block * width)
    first_key = (block - settings.value_blocks) * width

    def summarize(sequence: Sequence, cut: Index) -> None:
        def chunk_at(distance: Array) -> Chunk:
            offset = distance if reverse else -1 - distance
            return Chunk(settings, sequence, cut + offset * settings.chunk)

        chunks = ceil_div(
            jnp.minimum(piece, sequence.end - cut) if reverse else piece, settings.chunk
        )
        distances = iota((_HORIZON,), 0)
        slots = chunk_at(jnp.minimum(distances, chunks - 1)).slot
        retained = jnp.cumsum(operands.prepared.retention[slots, head])
        needed = jnp.min(jnp.where(retained <= FORGOTTEN, distances + 1, chunks + 1))
        forgets, slot = needed <= chunks, div(cut, piece)
        steps = pick(forgets, needed, chunks)

        def take(step: Step, state: Array) -> Array:
            return (step.retreat(state) if reverse else step.advance(state))[0]

        @pl.when(block == 0)
        def _() -> None:
            out.forgets[slot, head] = pick(forgets, 1, 0)

        @pl.when(~(finds_m & forgets))
        def _() -> None:
            identity = (first_key + iota(shape, 0) == iota(shape, 1)).astype(jnp.float32)
            state = take_steps(
                operands, head, columns, lambda i: chunk_at(steps - 1 - i), steps, take, identity
            )
            m_columns = Span(first_key, width, settings.key_size - first_key)
            lax.cond(
                finds_m,
                lambda: store(out.transition, slot, head, settings.keys, m_columns, value=state.T),
                lambda: store(out.offset, slot, head, columns, settings.keys, value=state),
            )

    with_cut(rows, row, number, piece, summarize)


def _delta_rule_join(
    reverse: bool,
    settings: Settings,
    rows: Rows,
    piece: Index,
    summaries: Summaries,
    starts: Starts,
) -> None:
    block, head, number, row = program_index(
        settings.value_blocks, settings.value_heads, cuts_in_row(rows, piece)
    )
    columns, keys, stride = settings.values(block), settings.keys, -1 if reverse else 1
    # In bfloat16 a state that is carried unchanged would be rounded at every cut.
    dot = Product.TF32 if settings.product is Product.BF16 else settings.product

    def join(sequence: Sequence, cut: Index) -> None:
        earlier, later = div(cut - sequence.start, piece) - 1, div(sequence.end - 1 - cut, piece)
        behind, ahead = (later, earlier) if reverse else (earlier, later)
        first = div(cut, piece)

        def remembers(i: Index) -> Array:
            return summaries.forgets[first + stride * jnp.minimum(i, ahead), head] == 0

        def link(i: Array, state: Array) -> Array:
            slot = first + stride * i
            offset = load(summaries.offset, slot, head, columns, keys)
            state = offset + dot(state, load(summaries.transition, slot, head, keys, keys).T)
            store(starts.joined, slot, head, columns, keys, value=state)
            return state

        def restart() -> Array:
            state = load(summaries.offset, first, head, columns, keys)
            store(starts.joined, first, head, columns, keys, value=state)
            return state

        @pl.when((behind == 0) | ~remembers(0))  # A chain's first program does it all.
        def _() -> None:
            links = lax.while_loop(
                lambda i: (i <= ahead) & remembers(i), lambda i: i + 1, jnp.int32(1)
            )
            state = lax.cond(
                remembers(0),
                lambda: given_state(settings, starts.given, sequence.number, head, columns),
                restart,
            )
            lax.fori_loop(pick(remembers(0), 0, 1), links, link, state)

    with_cut(rows, row, number, piece, join)
