"""A matrix as the sum of two in bfloat16, for the gradients' matmuls.

    a·b ≈ a_high·b_high + a_low·b_high + a_high·b_low,    plus a_low·b_low at "tf32x3"

That keeps 16 bits and float32's range, so it needs no scales. Tensor cores read 16-bit tiles along
either axis, and TF32 ones only along the contracted one, which neither gradient has in memory.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import tf32
from pallas_kernels.common.row_tiles import row_sums
from pallas_kernels.common.tiles import Span, block, ceil_div, program_index, store
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.patch_embed.settings import Tiling, splitting_tiling
from pallas_kernels.runtime.launch import Index, Output, Ref, launch

_ALIGNMENT = 16  # Rows are padded with zeros to a multiple of this, for wide loads.
_HIGH_BITS = -(1 << 16)
_LEAST_LOW = 2.0**-26  # As a share of the value: too little to change a float32.


@dataclass(frozen=True)
class _Settings:
    patches: Patches
    tiling: Tiling
    rounded: bool


def of_operand(patches: Patches, count: int, lines: Array, *, rounded: bool) -> tuple[Array, ...]:
    """The halves of `count` patches, after rounding to TF32 if `rounded`."""
    return _launch(patches, 1, count, lines, rounded=rounded, summed=False)[0]


def of_cotangent(dy: Array, groups: int) -> tuple[tuple[Array, ...], Array]:
    """Its halves, and the sum of each of `groups` equal runs of its rows."""
    matrix, count = Patches.matrix(dy.shape[1]), len(dy) // groups
    halves, sums = _launch(matrix, groups, count, dy, rounded=False, summed=True)
    return halves, row_sums(sums, groups)


def _launch(
    patches: Patches, groups: int, count: int, lines: Array, *, rounded: bool, summed: bool
) -> tuple[tuple[Array, ...], Array]:
    tiling, depth = splitting_tiling(patches.depth), patches.depth
    half = Output((groups * count, pl.cdiv(depth, _ALIGNMENT) * _ALIGNMENT), jnp.bfloat16)
    bands = groups * pl.cdiv(count, tiling.rows)
    settings, programs = _Settings(patches, tiling, rounded), bands * pl.cdiv(depth, tiling.columns)
    out = (half, half), Output((bands, depth), jnp.float32) if summed else None
    *_, halves, sums = launch(
        _split_in_halves, settings, count, lines, *out, programs=programs, warps=tiling.warps
    )
    return halves, sums


def _split_in_halves(
    settings: _Settings, count: Index, ref: Ref, halves: tuple[Ref, Ref], sums_ref: Ref | None
) -> None:
    patches, height, size = settings.patches, settings.tiling.rows, settings.tiling.columns
    column, band = program_index(pl.cdiv(patches.depth, size))
    row, group = program_index(ceil_div(count, height), program=band)
    rows = Span(group * count + row * height, height, count - row * height)
    columns = block(column, size, patches.depth)
    tile = patches.load(ref, rows, columns).astype(jnp.float32)
    values = _split(tf32.operand(tile) if settings.rounded else tile)
    for half_ref, value in zip(halves, values, strict=True):
        store(half_ref, rows, block(column, size, half_ref.shape[1]), value=value)
    if sums_ref is not None:
        store(sums_ref, band, columns, value=jnp.sum(tile, axis=0))


def _split(x: Array) -> tuple[Array, Array]:
    """Splits x into halves that have its sign and are 0 only if it is, so that ∞ gives no NaN."""
    high = tf32.from_bits(tf32.to_bits(x) & _HIGH_BITS)
    low, least = x - high, x * _LEAST_LOW
    return high, jnp.where(jnp.abs(low) > jnp.abs(least), low, least)
