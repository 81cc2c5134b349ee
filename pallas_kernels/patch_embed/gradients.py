"""The gradients of x and of the weight.

An operand comes in *parts* that add up to it: its two `halves`, or else itself alone.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.row_tiles import own_rows, row_sums
from pallas_kernels.common.tiles import Span, block, ceil_div, load, program_index, store
from pallas_kernels.patch_embed.direct import Problem
from pallas_kernels.patch_embed.matmul import Precision, accumulate, dot
from pallas_kernels.patch_embed.settings import LONGEST_GRADIENT_SUM, dw_share
from pallas_kernels.runtime.card import Card
from pallas_kernels.runtime.launch import Index, InPlace, Output, Ref, launch

_CLEARED_TILE = 8, 256

Parts = tuple[Ref, ...]


def of_images(problem: Problem, x: Array, weight: Parts, dy: Parts) -> Array:
    """dX, in the place of each patch among x's lines."""
    tiling, count = problem.tiling, len(dy[0])
    dx: Output | InPlace = Output.like(x)
    if problem.patches.has_leftovers:
        _, zeros = launch(_clear_lines, len(x), dx, programs=pl.cdiv(len(x), _CLEARED_TILE[0]))
        dx = InPlace(zeros)
    programs = pl.cdiv(count, tiling.rows) * pl.cdiv(problem.patches.depth, tiling.columns)
    inputs, warps, stages = (weight, dy), tiling.warps, tiling.stages
    *_, lines = launch(
        _patch_embed_dx, problem, count, inputs, dx, programs=programs, warps=warps, stages=stages
    )
    return lines


def of_weight(problem: Problem, groups: int, x: Parts, dy: Parts, card: Card) -> Array:
    """dW over each of `groups` equal runs of the patches, as `[groups, E, K]` in float32."""
    tiling, depth, count = problem.tiling, problem.patches.depth, len(dy[0]) // groups
    tiles = groups * pl.cdiv(problem.width, tiling.rows) * pl.cdiv(depth, tiling.columns)
    share = dw_share(count, tiles, card, is_split=len(dy) > 1)
    shares = pl.cdiv(count, share)
    out, sizes = Output((groups * shares, problem.width, depth), jnp.float32), (count, share)
    programs, warps, stages = tiles * shares, tiling.warps, tiling.stages
    *_, partial_sums = launch(
        _patch_embed_dw, problem, sizes, (x, dy), out, programs=programs, warps=warps, stages=stages
    )
    return row_sums(partial_sums, groups)


def _clear_lines(count: Index, ref: Ref) -> None:
    (height, size), width = _CLEARED_TILE, ref.shape[1]
    rows = own_rows(count, height)

    def step(index: Index, _: None) -> None:
        store(ref, rows, block(index, size, width), value=jnp.zeros(_CLEARED_TILE))

    accumulate(pl.cdiv(width, size), step, None)


def _patch_embed_dx(
    problem: Problem, count: Index, inputs: tuple[Parts, Parts], dx_ref: Ref
) -> None:
    (weight, dy), patches, tiling = inputs, problem.patches, problem.tiling
    column, row = program_index(pl.cdiv(patches.depth, tiling.columns))
    rows = Span(row * tiling.rows, tiling.rows, count - row * tiling.rows)
    columns = block(column, tiling.columns, patches.depth)

    def step(index: Index, dx: Array) -> Array:
        inner = block(index, tiling.depth, problem.width)
        products = _products(
            problem.precision,
            [load(ref, rows, block(index, tiling.depth, ref.shape[1])) for ref in dy],
            [load(ref, inner, block(column, tiling.columns, ref.shape[1])).T for ref in weight],
        )
        if problem.width > LONGEST_GRADIENT_SUM and len(dy) > 1:  # Added outside the tensor cores.
            return dx + functools.reduce(operator.add, products)
        return sum(products, dx)

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    dx = accumulate(pl.cdiv(problem.width, tiling.depth), step, zero)
    patches.store(dx_ref, rows, columns, value=dx)


def _patch_embed_dw(
    problem: Problem, sizes: tuple[Index, Index], inputs: tuple[Parts, Parts], dw_ref: Ref
) -> None:
    (count, share), (x, dy) = sizes, inputs
    patches, tiling = problem.patches, problem.tiling
    column, row, partial_sum = program_index(
        pl.cdiv(patches.depth, tiling.columns), pl.cdiv(problem.width, tiling.rows)
    )
    number, group = program_index(ceil_div(count, share), program=partial_sum)
    first, own = group * count + number * share, jnp.minimum(share, count - number * share)
    rows = block(row, tiling.rows, problem.width)
    columns = block(column, tiling.columns, patches.depth)

    def step(index: Index, dw: Array) -> Array:
        inner = Span(first + index * tiling.depth, tiling.depth, own - index * tiling.depth)
        left = [load(ref, inner, block(row, tiling.rows, ref.shape[1])).T for ref in dy]
        if len(x) == 1:  # Triton 3.6 finds no layout on Hopper for a tile that is read transposed.
            right = [patches.load(x[0], inner, columns, in_order=True).T]
        else:
            right = [load(ref, inner, block(column, tiling.columns, ref.shape[1])).T for ref in x]
        return sum(_products(problem.precision, left, right), dw)

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    dw = accumulate(ceil_div(own, tiling.depth), step, zero)
    store(dw_ref, partial_sum, rows, columns, value=dw)


def _products(precision: Precision, a: list[Array], b: list[Array]) -> list[Array]:
    """The terms of `a·bᵀ` from tiles of each one's parts. That of two low halves is about 1e-5."""
    if jnp.float32 in (a[0].dtype, b[0].dtype):
        return [dot(a[0].astype(jnp.float32), b[0].astype(jnp.float32), lax.Precision.HIGHEST)]
    with_low = a if precision is Precision.TF32X3 else a[:1]
    return [dot(p, b[0]) for p in a] + [dot(p, low) for p in with_low for low in b[1:]]
