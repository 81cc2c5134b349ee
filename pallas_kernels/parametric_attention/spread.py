"""From a sequence's sums back to its rows.

    w = exp(s − peak) / total          ds = w · (a − mean)

`summary` spreads each sequence that lies within one partition, while its rows are in the cache.
The kernel here takes what is left: the partitions' heads, tails and padding.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.row_tiles import whole_row
from pallas_kernels.common.sequences import Rows, Sequence
from pallas_kernels.common.tiles import Span, ceil_div, load, load_float, pick, program_index, store
from pallas_kernels.parametric_attention.arrays import (
    AttentionInputs,
    Results,
    RowTerms,
    Summary,
    Sums,
)
from pallas_kernels.parametric_attention.settings import Tiling
from pallas_kernels.runtime.launch import InPlace, Ref, launch


@dataclass(frozen=True)
class Settings:
    height: int
    pooled: bool


def finish(
    inputs: AttentionInputs, rows: Rows, summary: Summary, pooled: bool, tiling: Tiling
) -> Results:
    settings, programs = Settings(tiling.spread_height, pooled), len(summary.owners.heads)
    out = summary._replace(results=jax.tree.map(InPlace, summary.results))
    *_, summary = launch(
        _spread_crossings, settings, rows, inputs, out, programs=programs, warps=tiling.spread_warps
    )
    assert summary.results is not None
    return summary.results


def _spread_crossings(
    settings: Settings, rows: Rows, inputs: AttentionInputs, summary: Summary
) -> None:
    partitions, whole, terms, owners, out = summary
    assert terms is not None and out is not None
    here, (partition, element) = pl.program_id(0), program_index(partitions.number)
    low, high = partitions.extent(rows, element, partition)
    head, tail = owners.heads[here], owners.tails[here]

    def take_crossing(i: Array, d_query: Ref) -> Ref:
        number, start, end = rows.sequence(element, pick(i == 0, head, tail))
        mean = None if whole.values is None else load(whole.values, number, 0)
        sums = Sums(whole.peak[number], whole.total[number], mean)
        part = Sequence(number, jnp.maximum(start, low), jnp.minimum(end, high))
        return spread(settings, inputs, terms, out, part, sums, d_query)

    d_query = None if out.d_query is None else load(out.d_query, here, inputs.key_columns)
    d_query = lax.fori_loop(pick(head < 0, 1, 0), pick(tail < 0, 1, 2), take_crossing, d_query)
    if d_query is not None:
        store(out.d_query, here, inputs.key_columns, value=rows.nan_if_refused(element, d_query))

    def clear(tile: Span) -> None:
        for ref in (out.rows, out.d_keys):
            if ref is not None:
                columns = whole_row(ref.shape[1])
                blank = rows.nan_if_refused(element, jnp.zeros((tile.size, columns.size)))
                store(ref, tile, columns, value=blank)

    rows.for_each_padding(element, partition, partitions.size, settings.height, clear)


def spread(
    settings: Settings,
    inputs: AttentionInputs,
    terms: RowTerms,
    out: Results,
    part: Sequence,
    sums: Sums,
    d_query: Ref,
) -> Ref:
    """Writes the results for part of a sequence, and adds its share to `d_query`, if any."""
    columns, key_columns = whole_row(inputs.x.shape[1]), inputs.key_columns

    def weights(tile: Span) -> Array:
        return jnp.exp(load(terms.logits, tile) - sums.peak) * (1 / sums.total)

    def take_tile(i: Array, d_query: Ref) -> Ref:
        tile = part.tokens(part.start + i * settings.height, settings.height)
        if inputs.dy is None:
            y = load_float(inputs.x, tile, columns) * weights(tile)[:, None]
            store(out.rows, tile, columns, value=y)
            return None
        keys = load_float(inputs.x if inputs.keys is None else inputs.keys, tile, key_columns)
        dy = load_float(inputs.dy, part.number if settings.pooled else tile, columns)
        query, dots = load_float(inputs.query, key_columns), load(terms.dots, tile)
        w = weights(tile)
        ds = jnp.where(tile.exists(), w * (dots - sums.values), 0.0)[:, None]
        d_query += jnp.sum(ds * keys, axis=0)
        dx, d_keys = w[:, None] * dy, ds * query[None, :]
        if out.d_keys is None:
            dx += d_keys
        else:
            store(out.d_keys, tile, key_columns, value=d_keys)
        store(out.rows, tile, columns, value=dx)
        return d_query

    return lax.fori_loop(0, ceil_div(part.end - part.start, settings.height), take_tile, d_query)
