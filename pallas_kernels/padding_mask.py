"""Clears the masked rows of `[B, T, D]`. A masked row is not read, so NaN in it goes nowhere."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.card import Card
from pallas_kernels.launch import Index, Output, Ref, launch
from pallas_kernels.row_tiles import tile_height, whole_row
from pallas_kernels.sequences import flatten, unflatten
from pallas_kernels.tiles import Span, block, ceil_div, load, load_float, program_index, store

_WIDEST_TILE = 1024
_MASK_DTYPES = jnp.bool_, jnp.int32, jnp.float32, jnp.bfloat16, jnp.float16  # Read as they are.


def forward(x: Array, mask: Array, *, card: Card) -> tuple[Array]:
    batch, length, width = x.shape
    height, columns = _tile(width)
    x, flat_mask = flatten(x, mask if mask.dtype in _MASK_DTYPES else mask.astype(jnp.bool_))
    *_, y = launch(
        _padding_mask,
        length,
        mask.shape[1],
        x,
        flat_mask,
        Output.like(x),
        programs=ceil_div(width, columns) * ceil_div(length, height) * batch,
    )
    return unflatten(batch, y)


def backward(x: Array, mask: Array, dy: Array, *, card: Card) -> tuple[Array]:
    return forward(dy, mask, card=card)


def _tile(width: int) -> tuple[int, int]:
    columns = min(whole_row(width).size, _WIDEST_TILE)
    return tile_height(columns, 4096), columns


def _padding_mask(length: Index, mask_length: Index, x_ref: Ref, mask_ref: Ref, y_ref: Ref) -> None:
    width = x_ref.shape[1]
    height, size = _tile(width)
    column_block, token_block, row = program_index(ceil_div(width, size), ceil_div(length, height))
    first = token_block * height
    tokens = Span(row * length + first, height, length - first)
    kept = load_float(mask_ref, tokens._replace(start=(row + 1) * mask_length - length + first))
    columns = block(column_block, size, width)
    x = load(x_ref, tokens, columns, where=kept[:, None] != 0)
    store(y_ref, tokens, columns, value=x)
