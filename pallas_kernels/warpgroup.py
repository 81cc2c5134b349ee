"""64 × 64 tiles in the registers of a Hopper warpgroup, for Mosaic GPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Ref

SIDE = 64
TILE = (SIDE, SIDE)
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)  # A number for each row, or for each column.
SWIZZLE = plgpu.SwizzleTransform(128)


def tiles(count: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory for tiles that the tensor cores read."""
    return plgpu.SMEM(
        (*count, *TILE), dtype, transforms=(plgpu.TilingTransform((8, SIDE)), SWIZZLE)
    )


def copied_tiles(count: tuple[int, ...], dtype: Any) -> Any:
    """The same, and a second view of it for copies, in which a tile may start at any row."""
    return plgpu.RefUnion(
        tiles(count, dtype), plgpu.SMEM((*count, *TILE), dtype, transforms=(SWIZZLE,))
    )


def indices(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, TILE, axis, layout=MATRIX)


def zeros(dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(TILE, dtype), MATRIX)


def by_row(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [0])


def by_column(vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, TILE, [1])


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def products(
    *pairs: tuple[Any, Ref], dtype: Any = jnp.float32, meanwhile: Callable[[], None] = lambda: None
) -> Array:
    """The sum of the pairs' products. `meanwhile` runs while the tensor cores work."""

    def multiply(accumulator: Ref) -> Array:
        for a, b in pairs:
            plgpu.wgmma(accumulator, a, b)
        meanwhile()
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC(TILE, dtype))


def add_products(*terms: tuple[Array, Any, Ref]) -> Sequence[Array]:
    """`c + a @ b` for each `(c, a, b)`, all issued before the first is awaited."""

    def multiply(accumulators: Sequence[Ref]) -> None:
        for accumulator, (_, a, b) in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(multiply)([plgpu.ACC.init(c) for c, _, _ in terms])
