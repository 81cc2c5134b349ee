"""The layouts of a 64 × 64 tile, in a warpgroup's registers and in shared memory."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

SIDE = 64
TILE = (SIDE, SIDE)
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)  # A number for each row, or for each column.
_SWIZZLE = plgpu.SwizzleTransform(128)
SHARED_TILE = plgpu.RefType((_SWIZZLE,))


def tiles(count: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for 16-bit tiles. Run c of row r, of 16 bytes, lies in place `c ^ r % 8`."""
    return plgpu.SMEM((*count, *TILE), dtype, transforms=(_SWIZZLE,))
