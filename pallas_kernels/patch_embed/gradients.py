"""The gradients of x and of the weight.

Each product rounds its operand as the forward pass did, and keeps the cotangent whole.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.card import Card
from pallas_kernels.launch import Index, InPlace, Output, Ref, launch
from pallas_kernels.patch_embed.direct import Problem
from pallas_kernels.patch_embed.products import accumulate, multiply
from pallas_kernels.row_tiles import own_rows, row_sums
from pallas_kernels.tiles import Span, block, ceil_div, load, program_index, store

_CLEARED_TILE = 8, 256
_LEAST_SHARE = 256  # Of the patches, for a program that writes a partial sum of dW.


def of_images(problem: Problem, x: Array, weight: Array, dy: Array) -> Array:
    """dX, in the place of each patch among x's lines."""
    tiling, count = problem.tiling, len(dy)
    dx: Output | InPlace = Output.like(x)
    if problem.patches.has_leftovers:
        _, zeros = launch(_clear_lines, len(x), dx, programs=pl.cdiv(len(x), _CLEARED_TILE[0]))
        dx = InPlace(zeros)
    *_, lines = launch(
        _patch_embed_dx,
        problem,
        count,
        (weight, dy),
        dx,
        programs=pl.cdiv(count, tiling.rows) * pl.cdiv(problem.patches.depth, tiling.columns),
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return lines


def of_weight(problem: Problem, groups: int, x: Array, dy: Array, card: Card) -> Array:
    """dW over each of `groups` equal runs of the patches, as `[groups, E, K]` in float32."""
    tiling, depth, count = problem.tiling, problem.patches.depth, len(dy) // groups
    tiles = groups * pl.cdiv(problem.width, tiling.rows) * pl.cdiv(depth, tiling.columns)
    share = max(pl.cdiv(count, pl.cdiv(2 * card.multiprocessors, tiles)), _LEAST_SHARE)
    shares = pl.cdiv(count, share)
    *_, partial_sums = launch(
        _patch_embed_dw,
        problem,
        (count, share),
        (x, dy),
        Output((groups * shares, problem.width, depth), jnp.float32),
        programs=tiles * shares,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return row_sums(partial_sums, groups)


def _clear_lines(count: Index, ref: Ref) -> None:
    (height, size), width = _CLEARED_TILE, ref.shape[1]
    rows = own_rows(count, height)

    def step(index: Index, _: None) -> None:
        store(ref, rows, block(index, size, width), value=jnp.zeros(_CLEARED_TILE))

    accumulate(pl.cdiv(width, size), step, None)


def _patch_embed_dx(problem: Problem, count: Index, inputs: tuple[Ref, Ref], dx_ref: Ref) -> None:
    (weight_ref, dy_ref), patches, tiling = inputs, problem.patches, problem.tiling
    column, row = program_index(pl.cdiv(patches.depth, tiling.columns))
    rows = Span(row * tiling.rows, tiling.rows, count - row * tiling.rows)
    columns = block(column, tiling.columns, patches.depth)

    def step(index: Index, dx: Array) -> Array:
        part = block(index, tiling.depth, problem.width)
        dy, weight = load(dy_ref, rows, part), load(weight_ref, part, columns)
        return dx + multiply(dy, weight.T, problem.precision, keep_left=True)

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    dx = accumulate(pl.cdiv(problem.width, tiling.depth), step, zero)
    patches.store(dx_ref, rows, columns, value=dx)


def _patch_embed_dw(
    problem: Problem, sizes: tuple[Index, Index], inputs: tuple[Ref, Ref], dw_ref: Ref
) -> None:
    (count, share), (x_ref, dy_ref) = sizes, inputs
    patches, tiling = problem.patches, problem.tiling
    column, row, partial_sum = program_index(
        pl.cdiv(patches.depth, tiling.columns), pl.cdiv(problem.width, tiling.rows)
    )
    number, group = program_index(ceil_div(count, share), program=partial_sum)
    first, own = group * count + number * share, jnp.minimum(share, count - number * share)
    rows = block(row, tiling.rows, problem.width)
    columns = block(column, tiling.columns, patches.depth)

    def step(index: Index, dw: Array) -> Array:
        part = Span(first + index * tiling.depth, tiling.depth, own - index * tiling.depth)
        dy, x = load(dy_ref, part, rows), patches.load(x_ref, part, columns)
        return dw + multiply(dy.T, x.T, problem.precision, keep_left=True)

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    dw = accumulate(ceil_div(own, tiling.depth), step, zero)
    store(dw_ref, partial_sum, rows, columns, value=dw)
