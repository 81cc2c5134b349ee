"""Each sequence's softmax, in one pass over the rows.

    peak = max s          total = Σ exp(s − peak)          mean = Σ exp(s − peak) · value / total

A program takes a partition of rows, whatever sequences they belong to, so a long sequence is shared
among many programs and short ones share one. A tile never holds rows of two sequences, which keeps
a NaN within its own. A sequence that crosses the end of a partition leaves a *tail* there, and a
*head* in each later partition that it reaches. A second kernel adds those up in order. Any other
sequence is spread at once.
"""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common.row_tiles import whole_row
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import (
    Span,
    block,
    ceil_div,
    div,
    load_float,
    pick,
    program_index,
    store,
    sync_threads,
)
from pallas_kernels.parametric_attention import spread
from pallas_kernels.parametric_attention.arrays import (
    AttentionInputs,
    Crossings,
    Partitions,
    Results,
    RowTerms,
    Summary,
    Sums,
)
from pallas_kernels.parametric_attention.settings import Tiling
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_LOWEST = float(jnp.finfo(jnp.float32).min)  # From −inf, a first logit of −inf would give NaN.
_SHORTEST_PARTITION = 32
_EMPTIES = 64  # The most sequences that one program looks through for empty ones.
_JOIN_HEIGHT, _JOIN_WIDTH = 64, 32


class Summed(enum.Enum):
    """What is averaged over each sequence."""

    NOTHING = enum.auto()
    X = enum.auto()
    ROW_DOT = enum.auto()  # a = x · dy, with a row of dy for each row.
    SEQUENCE_DOT = enum.auto()  # The same, with a row of dy for each sequence.


@dataclass(frozen=True)
class _Settings:
    height: int
    value: Summed
    logit_clip: float | None


def summarize(
    inputs: AttentionInputs,
    rows: Rows,
    value: Summed,
    logit_clip: float | None,
    tiling: Tiling,
    card: Card,
) -> Summary:
    """Returns the pooled result if x is averaged, or else the sums that `spread.finish` needs."""
    tokens, width = inputs.x.shape
    batch, height = tokens // rows.length, tiling.summary_height
    share = ceil_div(tokens, tiling.partitions * card.multiprocessors)
    size = ceil_div(max(share, _SHORTEST_PARTITION), height) * height
    number = max(ceil_div(rows.length, size), ceil_div(rows.count, _EMPTIES) * (value is Summed.X))
    partitions, programs = Partitions(size, number), batch * number
    width = {Summed.NOTHING: 0, Summed.X: width}.get(value, 1)

    def sums(count: int, dtype: DTypeLike = jnp.float32) -> Sums:
        scalars = Output((count,), jnp.float32)
        return Sums(scalars, scalars, Output((count, width), dtype) if width else None)

    floats, owners = Output((tokens,), jnp.float32), Output((programs,), jnp.int32)
    results = Results(Output.like(inputs.x), None, None)
    if inputs.dy is not None:
        results = results._replace(
            d_keys=jax.tree.map(Output.like, inputs.keys),
            d_query=Output((programs, len(inputs.query)), jnp.float32),
        )
    *_, crossings, summary = launch(
        _summarize,
        _Settings(height, value, logit_clip),
        rows,
        inputs,
        Crossings(sums(programs), sums(programs)),
        Summary(
            partitions,
            sums(batch * rows.count, inputs.x.dtype if value is Summed.X else jnp.float32),
            None if value is Summed.X else RowTerms(floats, floats if width else None),
            Crossings(owners, owners),
            None if value is Summed.X else results,
        ),
        programs=programs,
        warps=tiling.summary_warps,
    )
    owners, whole = summary.owners.tails, jax.tree.map(InPlace, summary.sums)
    programs *= max(ceil_div(width, _JOIN_WIDTH), 1)  # Of one warp: most add one head to one tail.
    *_, whole = launch(
        _join_partitions, rows, partitions, crossings, owners, whole, programs=programs, warps=1
    )
    return summary._replace(sums=whole)


def _summarize(
    settings: _Settings, rows: Rows, inputs: AttentionInputs, crossings: Crossings, summary: Summary
) -> None:
    partitions, whole, terms, owners, out = summary
    here, (partition, element) = pl.program_id(0), program_index(partitions.number)
    low, high = partitions.extent(rows, element, partition)
    columns = whole_row(1 if whole.values is None else whole.values.shape[1])
    query = load_float(inputs.query, inputs.key_columns)

    def following(sequence: Sequence, position: Array) -> Sequence:
        """Returns the sequence after `sequence`. It searches only if the next one is empty."""
        after = rows.sequence(element, sequence.number - element * rows.count + 1)
        return lax.cond(
            after.end > position, lambda: after, lambda: rows.sequence_at(element, position)
        )

    def take_sequence(state: tuple[Array, Sequence, Ref]) -> tuple[Array, Sequence, Ref]:
        start, previous, d_query = state
        sequence = following(previous, start)
        end = jnp.minimum(sequence.end, high)

        def take_tile(i: Array, sums: Sums) -> Sums:
            position = start + i * settings.height
            tile = Span(position, settings.height, end - position)
            logits, values = _read_rows(settings, inputs, query, sequence, tile)
            if terms is not None:
                store(terms.logits, tile, value=logits)
                if terms.dots is not None:
                    store(terms.dots, tile, value=jnp.sum(values, axis=1))
            return _absorb(sums, Sums(logits, 1.0, values), tile)

        zeros = None if whole.values is None else jnp.zeros(columns.size)
        sums = Sums(jnp.float32(_LOWEST), jnp.float32(0), zeros)
        sums = lax.fori_loop(0, ceil_div(end - start, settings.height), take_tile, sums)
        begins, ends = sequence.start == start, sequence.end == end
        pl.when(begins & (sequence.end > end))(lambda: _write(crossings.tails, here, columns, sums))
        pl.when(sequence.start < start)(lambda: _write(crossings.heads, here, columns, sums))
        done = _finished(sums)
        if out is None or terms is None:
            pl.when(begins & ends)(lambda: _write(whole, sequence.number, columns, done))
        else:
            sync_threads()  # For the terms.
            part = sequence._replace(end=pick(begins & ends, end, sequence.start))
            how = spread.Settings(settings.height, settings.value is Summed.SEQUENCE_DOT)
            d_query = spread.spread(how, inputs, terms, out, part, done, d_query)
        return end, sequence, d_query

    opening = rows.sequence_at(element, low)
    d_query = None if inputs.dy is None else jnp.zeros_like(query)
    state = low, opening._replace(number=opening.number - 1), d_query
    _, final, d_query = lax.while_loop(lambda state: state[0] < high, take_sequence, state)
    if out is not None and d_query is not None:
        store(out.d_query, here, inputs.key_columns, value=d_query)
    for ref, sequence, crosses in (
        (owners.heads, opening, opening.start < low),
        (owners.tails, final, (final.start >= low) & (final.end > high)),
    ):
        number = sequence.number - element * rows.count
        store(ref, here, value=pick((low < high) & crosses, number, -1))
    if settings.value is Summed.X:
        blank = rows.nan_if_refused(element, jnp.zeros(columns.size))

        def clear(empty: Sequence) -> None:
            store(whole.values, empty.number, columns, value=blank)

        rows.for_each_empty(element, partition, partitions.number, clear)


def _read_rows(
    settings: _Settings, inputs: AttentionInputs, query: Array, sequence: Sequence, tile: Span
) -> tuple[Array, Ref]:
    """A tile's logits, and its values as a matrix."""
    columns = whole_row(inputs.x.shape[1])
    needs_x = inputs.keys is None or settings.value is not Summed.NOTHING
    values: Ref = load_float(inputs.x, tile, columns) if needs_x else None
    keys = values
    if inputs.keys is not None:
        keys = load_float(inputs.keys, tile, inputs.key_columns)
    dy = None  # Read before any sum, whose barrier would hold the load back.
    if inputs.dy is not None:
        dy_rows = tile if settings.value is Summed.ROW_DOT else sequence.number
        dy = load_float(inputs.dy, dy_rows, columns)
    logits = jnp.sum(keys * query[None, :], axis=1)
    if (clip := settings.logit_clip) is not None:  # `jnp.clip` would drop a NaN.
        logits = jnp.where(logits > clip, clip, jnp.where(logits < -clip, -clip, logits))
    if dy is not None:
        values = jnp.sum(values * dy, axis=1, keepdims=True)
    return logits, None if settings.value is Summed.NOTHING else values


def _join_partitions(
    rows: Rows, partitions: Partitions, crossings: Crossings, owners: Ref, whole: Sums
) -> None:
    width = 1 if whole.values is None else whole.values.shape[1]
    part, partition, element = program_index(ceil_div(width, _JOIN_WIDTH), partitions.number)
    columns = block(part, min(_JOIN_WIDTH, pl.next_power_of_2(width)), width)
    here = element * partitions.number + partition
    owner = owners[here]

    def read(refs: Sums, index: Span | Index) -> Sums:
        values = None if refs.values is None else load_float(refs.values, index, columns)
        return Sums(load_float(refs.peak, index), load_float(refs.total, index), values)

    @pl.when(owner >= 0)
    def _() -> None:
        sequence = rows.sequence(element, owner)
        heads = div(sequence.end - 1 - element * rows.length, partitions.size) - partition

        def take_heads(i: Array, sums: Sums) -> Sums:
            tile = Span(here + 1 + i * _JOIN_HEIGHT, _JOIN_HEIGHT, heads - i * _JOIN_HEIGHT)
            return _absorb(sums, read(crossings.heads, tile), tile)

        sums = lax.fori_loop(
            0, ceil_div(heads, _JOIN_HEIGHT), take_heads, read(crossings.tails, here)
        )
        _write(whole, sequence.number, columns, _finished(sums), with_scalars=part == 0)


def _absorb(sums: Sums, more: Sums, tile: Span) -> Sums:
    """Adds to `sums` those of each row of a tile."""
    peaks = jnp.where(tile.exists(), more.peak, -jnp.inf)
    peak = jnp.maximum(sums.peak, jnp.max(peaks))
    kept, weights = jnp.exp(sums.peak - peak), jnp.exp(peaks - peak)
    total = kept * sums.total + jnp.sum(weights * more.total)
    if sums.values is None:
        return Sums(peak, total, None)
    return Sums(peak, total, kept * sums.values + jnp.sum(weights[:, None] * more.values, axis=0))


def _finished(sums: Sums) -> Sums:
    return sums if sums.values is None else sums._replace(values=sums.values / sums.total)


def _write(
    refs: Sums, index: Index, columns: Span, sums: Sums, *, with_scalars: Array | None = None
) -> None:
    store(refs.peak, index, value=sums.peak, where=with_scalars)
    store(refs.total, index, value=sums.total, where=with_scalars)
    if refs.values is not None:
        store(refs.values, index, columns, value=sums.values)
