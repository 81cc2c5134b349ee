"""The states at the cuts of long sequences, from which their pieces are scanned side by side.

A piece maps the state that enters it affinely, `S ↦ M S + S₀`. One kernel finds that summary for
every piece at once: S₀ by scanning from 0, and M by scanning from the identity with no values. A
second one chains the summaries. The state's gradient is affine too, in the other direction.

Where the chunks before a cut forget whatever came earlier, only they are scanned, and M is 0.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.chunks import Chunk
from pallas_kernels.delta_rule.scan import Starts, given_state
from pallas_kernels.delta_rule.settings import FORGOTTEN, Settings, Split
from pallas_kernels.delta_rule.steps import Operands, Step
from pallas_kernels.launch import Index, Output, Ref, launch
from pallas_kernels.sequences import Rows, Sequence, next_boundary
from pallas_kernels.tiles import Product, Span, ceil_div, div, iota, load, pick, program_index, store

_HORIZON = 128  # Chunks next to a cut that are searched for the point of forgetting.


@jax.tree_util.register_static
class Direction(enum.Enum):
    FORWARD = enum.auto()
    REVERSE = enum.auto()


class _Cut(NamedTuple):
    sequence: Sequence
    position: Index


def piece_starts(
    direction: Direction,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: Operands,
    given: Array | None,
) -> Starts:
    """The states that a scan's pieces start from, given those that its sequences start from."""
    if split.piece >= rows.length:
        return Starts(given, None)
    tokens, heads = operands.k.shape[0], settings.value_heads
    # Cuts are at least a piece apart, so `position // piece` numbers them.
    cuts = tokens // split.piece + 1
    places = heads * _cuts_in_row(rows, split.piece) * (tokens // rows.length)
    blocks = _summary_blocks(settings)
    *_, summaries = launch(
        _delta_rule_summarize,
        direction,
        settings,
        rows,
        split.piece,
        operands,
        Output((cuts, heads, blocks * settings.width, settings.key_tile), jnp.float32),
        programs=blocks * places,
        warps=settings.scan_warps,
        stages=settings.scan_stages,
    )
    *_, starts = launch(
        _delta_rule_join,
        direction,
        settings,
        rows,
        split.piece,
        summaries,
        Starts(given, Output((cuts, heads, settings.value_size, settings.key_size), jnp.float32)),
        programs=settings.value_blocks * places,
    )
    return starts


def _summary_blocks(settings: Settings) -> int:
    """A summary holds S₀ᵀ above Mᵀ, each in whole blocks of rows."""
    return settings.value_blocks + ceil_div(settings.key_tile, settings.width)


def _cuts_in_row(rows: Rows, piece: Index) -> Index:
    return ceil_div(rows.length, piece) - 1


def _with_cut(
    rows: Rows, row: Index, number: Index, piece: Index, visit: Callable[[_Cut], None]
) -> None:
    """Visits the cut in the stretch of `piece` tokens after the row's first `number + 1`, if any."""
    low = row * rows.length + (number + 1) * piece
    first, last = rows.extent(row)

    @pl.when((first <= low) & (low < last))
    def _() -> None:
        sequence = rows.sequence_at(row, low)
        position = next_boundary(sequence, low, piece)
        inside = (sequence.start < position) & (position < sequence.end)
        pl.when(inside)(lambda: visit(_Cut(sequence, position)))


def _delta_rule_summarize(
    direction: Direction,
    settings: Settings,
    rows: Rows,
    piece: Index,
    operands: Operands,
    summaries: Ref,
) -> None:
    block, head, number, row = program_index(
        _summary_blocks(settings), settings.value_heads, _cuts_in_row(rows, piece)
    )
    reverse = direction is Direction.REVERSE
    start, shape = block * settings.width, (settings.width, settings.key_tile)
    finds_m = block >= settings.value_blocks
    # The blocks of M lie past the last value column, where a load gives 0.
    columns = Span(start, settings.width, settings.value_size - start)
    if settings.value_size % settings.width == 0:
        columns = columns._replace(count=pick(finds_m, 0, settings.width))

    def summarize(cut: _Cut) -> None:
        def chunk_at(distance: Array) -> Chunk:
            offset = distance if reverse else -1 - distance
            return Chunk(settings, cut.sequence, cut.position + offset * settings.chunk)

        tokens = jnp.minimum(piece, cut.sequence.end - cut.position) if reverse else piece
        chunks = ceil_div(tokens, settings.chunk)
        distances = iota((_HORIZON,), 0)
        slots = chunk_at(jnp.minimum(distances, chunks - 1)).slot
        retained = jnp.cumsum(operands.prepared.retention[slots, head])
        needed = jnp.min(jnp.where(retained <= FORGOTTEN, distances + 1, chunks + 1))
        forgets = needed <= chunks
        steps = pick(forgets, pick(finds_m, 0, needed), chunks)

        def body(i: Array, state: Array) -> Array:
            step = Step(operands, chunk_at(steps - 1 - i), head, columns)
            return (step.retreat(state) if reverse else step.advance(state))[0]

        key = start - settings.value_blocks * settings.width + iota(shape, 0)
        identity = jnp.where((key == iota(shape, 1)) & ~forgets, 1.0, 0.0)
        state = lax.fori_loop(0, steps, body, identity)
        place = Span(start, settings.width), Span(0, settings.key_tile)
        store(summaries, div(cut.position, piece), head, *place, value=state)

    _with_cut(rows, row, number, piece, summarize)


def _delta_rule_join(
    direction: Direction,
    settings: Settings,
    rows: Rows,
    piece: Index,
    summaries: Ref,
    starts: Starts,
) -> None:
    block, head, number, row = program_index(
        settings.value_blocks, settings.value_heads, _cuts_in_row(rows, piece)
    )
    columns, keys = settings.values(block), Span(0, settings.key_tile)
    m_rows = Span(settings.value_blocks * settings.width, settings.key_tile)
    # In bfloat16 a state that is carried unchanged would be rounded at every cut.
    dot = Product.TF32 if settings.product is Product.BF16 else settings.product

    def join(cut: _Cut) -> None:
        sequence, first = cut.sequence, div(cut.position, piece)
        cuts = ceil_div(sequence.end - sequence.start, piece) - 1

        def body(i: Array, state: Array) -> Array:
            slot = first + (cuts - 1 - i if direction is Direction.REVERSE else i)
            state = dot(state, load(summaries, slot, head, m_rows, keys))
            state += load(summaries, slot, head, columns, keys)
            store(starts.joined, slot, head, columns, settings.keys, value=state)
            return state

        @pl.when(cut.position == sequence.start + piece)  # The first cut's program takes them all.
        def _() -> None:
            state = given_state(settings, starts.given, sequence.number, head, columns)
            lax.fori_loop(0, cuts, body, state)

    _with_cut(rows, row, number, piece, join)
