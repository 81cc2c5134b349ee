"""From the sequences' sums back to the rows.

    w = exp(s − peak) / total          ds = w · (a − mean)

Each row looks up its sequence's sums, so a tile may hold rows of any number of sequences.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.card import Card
from pallas_kernels.gather import gather_float
from pallas_kernels.launch import Output, Ref, launch
from pallas_kernels.parametric_attention.settings import Tiling
from pallas_kernels.parametric_attention.summary import Inputs, RowTerms, Sums
from pallas_kernels.row_tiles import RowTiles, row_sums, whole_row
from pallas_kernels.sequences import Rows
from pallas_kernels.tiles import Span, ceil_div, load, load_float, program_index, store


@dataclass(frozen=True)
class _Settings:
    height: int
    pooled: bool = False


def weighted_rows(x: Array, rows: Rows, sums: Sums, terms: RowTerms, tiling: Tiling) -> Array:
    *_, y = launch(
        _weigh_rows,
        _Settings(tiling.spread_height),
        rows,
        sums,
        terms,
        x,
        Output.like(x),
        programs=len(x) // rows.length * ceil_div(rows.length, tiling.spread_height),
        warps=tiling.spread_warps,
    )
    return y


def gradients(
    inputs: Inputs,
    rows: Rows,
    sums: Sums,
    terms: RowTerms,
    pooled: bool,
    tiling: Tiling,
    card: Card,
) -> tuple[Array, Array | None, Array]:
    """Those of x and of the keys, and the query's for each batch element."""
    x, keys, query, _ = inputs
    batch = len(x) // rows.length
    tiles = RowTiles.summing(batch, rows.length, tiling.spread_height, card)
    partial_sums = Output((batch * tiles.programs, len(query)), jnp.float32)
    *_, (dx, d_keys, d_query) = launch(
        _weigh_rows_backward,
        _Settings(tiling.spread_height, pooled),
        rows,
        tiles,
        sums._replace(values=sums.values.reshape(-1)),
        terms,
        inputs,
        (Output.like(x), None if keys is None else Output.like(keys), partial_sums),
        programs=batch * tiles.programs,
        warps=tiling.spread_warps,
    )
    return dx, d_keys, row_sums(d_query, batch)


def _weigh_rows(
    settings: _Settings, rows: Rows, sums: Sums, terms: RowTerms, x_ref: Ref, y_ref: Ref
) -> None:
    number, element = program_index(ceil_div(rows.length, settings.height))
    first, last = rows.extent(element)
    start, columns = first + number * settings.height, whole_row(x_ref.shape[1])
    real = Span(start, settings.height, last - start)
    y = load_float(x_ref, real, columns) * _weights(sums, terms, real)[1][:, None]
    store(y_ref, Span(start, settings.height, first + rows.length - start), columns, value=y)


def _weigh_rows_backward(
    settings: _Settings,
    rows: Rows,
    tiles: RowTiles,
    sums: Sums,
    terms: RowTerms,
    inputs: Inputs,
    out: tuple[Ref, Ref | None, Ref],
) -> None:
    dx_ref, d_keys_ref, d_query_ref = out
    keys_ref = inputs.x if inputs.keys is None else inputs.keys
    columns, key_columns = whole_row(inputs.x.shape[1]), inputs.key_columns
    query = load_float(inputs.query, key_columns)[None, :]
    _, last = rows.extent(program_index(tiles.programs)[1])

    def step(tile: Span, d_query: Array) -> Array:
        real = Span(tile.start, tile.size, last - tile.start)
        keys = load_float(keys_ref, real, key_columns)
        numbers, w = _weights(sums, terms, real)
        if settings.pooled:
            dy = gather_float(inputs.dy, numbers, columns, where=real.exists())
        else:
            dy = load_float(inputs.dy, real, columns)
        mean = gather_float(sums.values, numbers, where=real.exists())
        ds = (w * (load(terms.dots, real) - mean))[:, None]
        dx, d_keys = w[:, None] * dy, jnp.where(real.exists()[:, None], ds * query, 0.0)
        if d_keys_ref is None:
            dx += d_keys
        else:
            store(d_keys_ref, tile, key_columns, value=d_keys)
        store(dx_ref, tile, columns, value=dx)
        return d_query + ds * keys

    d_query = tiles.fold(settings.height, step, jnp.zeros((settings.height, key_columns.size)))
    store(d_query_ref, pl.program_id(0), key_columns, value=jnp.sum(d_query, axis=0))


def _weights(sums: Sums, terms: RowTerms, real: Span) -> tuple[Array, Array]:
    """Each row's sequence and weight. Padding has the weight 0."""
    numbers, exists = load(terms.numbers, real), real.exists()
    peak, total = (gather_float(ref, numbers, where=exists) for ref in (sums.peak, sums.total))
    return numbers, jnp.where(exists, jnp.exp(load(terms.logits, real) - peak) / total, 0.0)
