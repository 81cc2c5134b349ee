"""Launch settings, from the shape and the card."""

from dataclasses import dataclass, replace
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels.card import Card
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.patch_embed.products import Precision, is_native
from pallas_kernels.tiles import tile_size

# Staging holds a whole patch in registers, and pays only if several tiles read it.
_STAGED_DEPTHS = range(129, 4097)
_LEAST_STAGED_WIDTH = 128


@dataclass(frozen=True)
class Tiling:
    """A program computes `rows × columns` of a product, and contracts `depth` at each step."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    staged: bool = False

    def within(self, columns: int, depth: int) -> "Tiling":
        """No larger than an operand of that size needs."""
        return replace(
            self,
            columns=min(self.columns, tile_size(columns)),
            depth=min(self.depth, tile_size(depth)),
        )


def forward_tiling(
    rows: int,
    width: int,
    patches: Patches,
    dtypes: tuple[Any, Any],
    precision: Precision,
    card: Card,
) -> Tiling:
    """For M = `rows` and E = `width`. M changes the tile, but never the kind of pass."""
    waves = pl.cdiv(rows, 128) * pl.cdiv(width, 128) / card.multiprocessors
    large = waves >= 1
    native = is_native(*dtypes)
    if precision is Precision.FLOAT32 and not native:
        return Tiling(64, 64, 16, stages=2)
    if patches.depth <= 64:
        return Tiling(64, 128 if large else 64, 64, stages=1)
    stages = 4 if card.shared_bytes > 128 * 1024 else 3
    halves = Tiling(128, 128, 64) if large else Tiling(64, 64, 64, stages=stages)
    if native and patches.run >= 4:
        return (
            Tiling(128, 256, 64, warps=8, stages=4)
            if large and card.shared_bytes > 192 * 1024
            else halves
        )
    if patches.depth not in _STAGED_DEPTHS or width < _LEAST_STAGED_WIDTH:
        return Tiling(64, 64, 32)
    if 1 <= waves < 6:
        halves = Tiling(64, 128, 64)  # With few waves of programs, the last one counts.
    if precision is Precision.TF32X3:  # Twice the operands, and two sums.
        halves = Tiling(128, 128, 32, warps=8) if large else Tiling(64, 64, 64)
    return replace(halves, staged=True)


def staging_tile(depth: int) -> tuple[int, int]:
    """The patches that a program of 4 warps stages, and the columns of each load."""
    columns = min(tile_size(depth), max(128, pl.next_power_of_2(depth) // 16))
    return 512 // columns, columns


def backward_tiling(dtypes: tuple[Any, Any], precision: Precision) -> Tiling:
    if is_native(*dtypes):
        return Tiling(128, 128, 32)
    return Tiling(64, 64, 16, stages=2) if precision is Precision.FLOAT32 else Tiling(64, 128, 32)


# Under 64 rows, so that Hopper's asynchronous products stay in the staged kernel's main loop.
REPAIR = Tiling(32, 128, 16)
