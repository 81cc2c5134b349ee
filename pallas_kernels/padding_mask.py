"""Clears the masked rows of `[B, T, D]`. A masked row is not read, so NaN in it goes nowhere.

A first kernel looks for values that a mask must not hold, and rows that have them become NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.row_tiles import tile_height, whole_row
from pallas_kernels.common.sequences import flatten, unflatten
from pallas_kernels.common.tiles import (
    Span,
    block,
    ceil_div,
    load,
    load_float,
    pick,
    program_index,
    store,
)
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, Output, Ref, launch
from pallas_kernels.runtime.residuals import residual

_WIDEST_TILE = 1024
_CHECKED = 8192  # Values of the mask that the check reads at a time.
_MASK_DTYPES = jnp.bool_, jnp.int32, jnp.float32, jnp.bfloat16, jnp.float16  # Read as they are.


class _Mask(NamedTuple):
    length: Index
    values: Ref
    refused: Ref | None


def forward(x: Array, mask: Array, total: Array | None, *, card: Card) -> tuple[Array]:
    """For a mask that came as floats, each of `total`'s B entries is the sum of the whole mask."""
    (batch, length, width), mask_length = x.shape, mask.shape[1]
    height, columns = _tile(width)
    x, mask = flatten(x, mask if mask.dtype in _MASK_DTYPES else mask.astype(jnp.float32))
    refused = None
    if mask.dtype != jnp.bool_:
        refused = Output((batch,), jnp.int32)
        *_, refused = launch(
            _check_mask, batch, mask_length, mask, total, refused, programs=batch, warps=16
        )
        refused = residual("refused", refused)
    programs = ceil_div(width, columns) * ceil_div(length, height) * batch
    rows = _Mask(mask_length, mask, refused)
    *_, y = launch(_padding_mask, length, x, rows, Output.like(x), programs=programs)
    return unflatten(batch, y)


def backward(x: Array, mask: Array, total: Array | None, dy: Array, *, card: Card) -> tuple[Array]:
    return forward(dy, mask, total, card=card)


def _tile(width: int) -> tuple[int, int]:
    columns = min(whole_row(width).size, _WIDEST_TILE)
    return tile_height(columns, 4096), columns


def _check_mask(
    batch: Index, mask_length: Index, mask_ref: Ref, total_ref: Ref | None, refused_ref: Ref
) -> None:
    """Flags the rows of `q7x2_jax._core.refusals.refused_by_mask`."""

    def peak(grade: Callable[[Array], Array], start: Index, count: Index) -> Array:
        def step(i: Array, peaks: Array) -> Array:
            span = Span(start + i * _CHECKED, _CHECKED, count - i * _CHECKED)
            return jnp.maximum(peaks, grade(load_float(mask_ref, span)).astype(jnp.float32))

        zeros = jnp.zeros(_CHECKED, jnp.float32)
        return jnp.max(lax.fori_loop(0, ceil_div(count, _CHECKED), step, zeros))

    row = pl.program_id(0)
    own = peak(lambda x: jnp.where((x == 0) | (x == 1), x, 2.0), row * mask_length, mask_length)
    if total_ref is None:
        is_additive = peak(lambda x: x < 0, 0, pick(own == 0, batch * mask_length, 0)) > 0
    else:
        is_additive = (own == 0) & ~(total_ref[row] > 0)
    refused_ref[row] = pick((own == 2) | is_additive, 1, 0)


def _padding_mask(length: Index, x_ref: Ref, mask: _Mask, y_ref: Ref) -> None:
    width = x_ref.shape[1]
    height, size = _tile(width)
    column_block, token_block, row = program_index(ceil_div(width, size), ceil_div(length, height))
    first = token_block * height
    tokens = Span(row * length + first, height, length - first)
    kept = load_float(mask.values, tokens._replace(start=(row + 1) * mask.length - length + first))
    columns = block(column_block, size, width)
    is_refused = None if mask.refused is None else mask.refused[row] != 0
    x = load(x_ref, tokens, columns, where=kept[:, None] != 0)
    if is_refused is not None:
        x = jnp.where(is_refused, jnp.nan, x)
    store(y_ref, tokens, columns, value=x)
