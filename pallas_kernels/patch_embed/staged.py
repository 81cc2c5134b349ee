"""The forward pass as a float16 matmul, which has twice the rate of TF32 on half the bytes.

Float16 has TF32's 10 mantissa bits, so within its normal range a conversion to it is the rounding
to TF32. One launch scales each row of X and of W into that range by a power of two, and writes

    high = float16(row / scale)          low = float16(2¹¹·(row / scale − high))

the second for "tf32x3" only. The next launch multiplies them and scales the sums back.

A row does not fit if its non-zero elements span more than 2²⁸, or are extreme or not finite. Its
scale is then 0, and the second kernel computes what depends on it as `direct` does.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tf32 import from_bits, to_bits
from pallas_kernels.common.tiles import Span, block, ceil_div, load, program_index, store
from pallas_kernels.patch_embed.direct import PatchInputs, Problem, embed, launch_tiles, load_bias
from pallas_kernels.patch_embed.matmul import Precision, accumulate, dot
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.patch_embed.settings import REPAIR, staging_tile
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_BIAS = 127  # Of float32's exponent.
_TOP, _BOTTOM = 14, -14  # The exponents in float16 that stay normal and finite when rounded.
_SCALE_LIMIT = 63  # Within 2^±this, the product of two scales is a normal number.
_LOW_SCALE = 2.0**11


class _Staged(NamedTuple):
    """An operand, with its rows padded by zeros to a whole number of steps."""

    high: Ref
    low: Ref
    scale: Ref


def forward(problem: Problem, count: int, inputs: PatchInputs) -> Array:
    tiling, depth = problem.tiling, problem.patches.depth
    height, _ = staging_tile(depth)

    def blank(rows: int) -> _Staged:
        part = Output((rows, pl.cdiv(depth, tiling.depth) * tiling.depth), jnp.float16)
        low = part if problem.precision is Precision.TF32X3 else None
        return _Staged(part, low, Output((rows,), jnp.float32))

    counts, operands = (count, problem.width), (inputs.x, inputs.weight)
    programs, out = sum(pl.cdiv(x, height) for x in counts), tuple(map(blank, counts))
    *_, staged = launch(_stage_patches, problem.patches, counts, operands, out, programs=programs)
    return launch_tiles(_embed_staged, problem, count, inputs, staged)


def _stage_patches(
    patches: Patches, counts: tuple[Index, ...], refs: tuple[Ref, ...], out: tuple[_Staged, ...]
) -> None:
    """The first programs take X, and the rest W."""
    height, _ = staging_tile(patches.depth)
    first = pl.program_id(0) * height
    past = first - ceil_div(counts[0], height) * height
    lax.cond(
        past < 0,
        lambda: _stage(patches, refs[0], Span(first, height, counts[0] - first), out[0]),
        lambda: _stage(
            Patches.matrix(patches.depth), refs[1], Span(past, height, counts[1] - past), out[1]
        ),
    )


def _stage(patches: Patches, ref: Ref, rows: Span, out: _Staged) -> None:
    _, size = staging_tile(patches.depth)

    def columns(start: int, extent: int) -> Span:
        return Span(start, size, extent - start if start + size > extent else None)

    padded = out.high.shape[1]
    starts = range(0, padded, size)
    tiles = patches.load_along(ref, rows, [columns(start, patches.depth) for start in starts])
    tiles = [tile.astype(jnp.float32) for tile in tiles]
    exponent, fits = _scale_exponent(tiles)
    store(out.scale, rows, value=jnp.where(fits, from_bits((_BIAS + exponent) << 23), 0.0))
    inverse = from_bits((_BIAS - exponent) << 23)[:, None]
    for start, tile in zip(starts, tiles, strict=True):
        scaled = tile * inverse
        high = scaled.astype(jnp.float16)
        store(out.high, rows, columns(start, padded), value=high)
        if out.low is not None:
            low = (scaled - high.astype(jnp.float32)) * _LOW_SCALE
            store(out.low, rows, columns(start, padded), value=low)


def _scale_exponent(tiles: list[Array]) -> tuple[Array, Array]:
    """For each row of tiles that lie side by side, its scale's exponent and whether it fits."""
    sizes = [to_bits(tile) & 0x7FFFFFFF for tile in tiles]
    largest = jnp.max(functools.reduce(jnp.maximum, sizes), axis=1)
    below = [(size - 1) & 0x7FFFFFFF for size in sizes]  # Which makes 0 the largest.
    least = jnp.min(functools.reduce(jnp.minimum, below), axis=1)
    wanted = (largest >> 23) - _BIAS - _TOP
    exponent = jnp.clip(wanted, -_SCALE_LIMIT, _SCALE_LIMIT)
    return exponent, (wanted <= exponent) & (least >= ((_BIAS + exponent + _BOTTOM) << 23) - 1)


def _embed_staged(
    problem: Problem, count: Index, inputs: PatchInputs, staged: tuple[_Staged, _Staged], y_ref: Ref
) -> None:
    (x, weight), (rows, columns) = staged, problem.own_tile(count)
    depth, padded = problem.tiling.depth, x.high.shape[1]

    def step(index: Index, sums: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        (y, small), part = sums, block(index, depth, padded)
        x_high, weight_high = load(x.high, rows, part), load(weight.high, columns, part)
        if small is not None:
            small += dot(load(x.low, rows, part), weight_high)
            small += dot(x_high, load(weight.low, columns, part))
        return y + dot(x_high, weight_high), small

    zero = jnp.zeros((rows.size, columns.size), jnp.float32)
    y, small = accumulate(padded // depth, step, (zero, None if x.low is None else zero))
    if small is not None:
        y += small * (1 / _LOW_SCALE)
    # Read before the loop, these could hold 64 registers throughout.
    x_scale, weight_scale = load(x.scale, rows), load(weight.scale, columns)
    y = y * (x_scale[:, None] * weight_scale[None, :]) + load_bias(inputs.bias, columns)
    weight_fits = _all_fit(weight_scale, columns)
    all_fit = weight_fits & _all_fit(x_scale, rows)
    store(y_ref, rows, columns, value=y, where=((x_scale != 0) & weight_fits)[:, None])
    pl.when(~all_fit)(lambda: _repair(problem, inputs, x.scale, weight_fits, rows, columns, y_ref))


def _all_fit(scale: Array, span: Span) -> Array:
    return jnp.min(jnp.where(span.exists(), scale, 1.0)) > 0


def _repair(
    problem: Problem,
    inputs: PatchInputs,
    scale_ref: Ref,
    weight_fits: Array,
    rows: Span,
    columns: Span,
    y_ref: Ref,
) -> None:
    """Computes the rows that did not fit float16. It leaves all others untouched."""
    height, width = min(REPAIR.rows, rows.size), min(REPAIR.columns, columns.size)

    def piece(index: Array, _: None) -> None:
        column, row = program_index(columns.size // width, program=index)
        own_rows, own_columns = _part(rows, row, height), _part(columns, column, width)
        scale = load(scale_ref, own_rows)

        @pl.when(~(weight_fits & _all_fit(scale, own_rows)))
        def compute() -> None:
            y = embed(problem, inputs, own_rows, own_columns, REPAIR.depth)
            left_out = (scale == 0) | ~weight_fits
            store(y_ref, own_rows, own_columns, value=y, where=left_out[:, None])

    lax.fori_loop(0, rows.size // height * (columns.size // width), piece, None)


def _part(span: Span, index: Index, size: int) -> Span:
    skipped = index * size
    return Span(span.start + skipped, size, None if span.count is None else span.count - skipped)
