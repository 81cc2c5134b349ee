"""Launch settings, from the shape and the card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common.tiles import tile_size
from pallas_kernels.patch_embed.matmul import Precision, is_native
from pallas_kernels.patch_embed.patches import Patches
from pallas_kernels.runtime.card import Card

# Staging holds a whole patch in registers, and pays only if several tiles read it.
_STAGED_DEPTHS = range(129, 4097)
_LEAST_STAGED_WIDTH = 128
_LEAST_SHARE = 256
# Tensor cores truncate their sums instead of rounding them, so the error grows with the length.
LONGEST_GRADIENT_SUM = 4096


@dataclass(frozen=True)
class Tiling:
    """A program computes `rows × columns` of a matmul, and contracts `depth` at each step."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    staged: bool = False

    def within(self, columns: int, depth: int) -> "Tiling":
        """Shrinks the tile to fit an operand of the given size."""
        columns, depth = min(self.columns, tile_size(columns)), min(self.depth, tile_size(depth))
        return replace(self, columns=columns, depth=depth)


def forward_tiling(
    rows: int,
    width: int,
    patches: Patches,
    dtypes: tuple[DTypeLike, DTypeLike],
    precision: Precision,
    card: Card,
) -> Tiling:
    """The tiling for M = `rows` and E = `width`. M never decides between direct and staged."""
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
        has_room = large and card.shared_bytes > 192 * 1024
        return Tiling(128, 256, 64, warps=8, stages=4) if has_room else halves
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


def splitting_tiling(depth: int) -> Tiling:
    """The tile that a program splits in halves, of a matrix with `depth` columns."""
    columns = min(tile_size(depth), 128)
    return Tiling(4096 // columns, columns, 0)


def dx_tiling(
    width: int, depth: int, dtypes: tuple[DTypeLike, DTypeLike], precision: Precision
) -> Tiling:
    return _gradient_tiling(dtypes, precision, Tiling(64, 128, 32)).within(depth, width)


def dw_tiling(depth: int, dtype: DTypeLike, precision: Precision) -> Tiling:
    tiling = _gradient_tiling((dtype, dtype), precision, Tiling(128, 128, 16, stages=4))
    return tiling.within(depth, tiling.depth)


def _gradient_tiling(dtypes: Sequence[DTypeLike], precision: Precision, split: Tiling) -> Tiling:
    """`split` is for operands that come in halves."""
    if precision is Precision.FLOAT32:  # It does not use the tensor cores.
        return Tiling(64, 64, 16, stages=2)
    return Tiling(128, 128, 32) if is_native(*dtypes) else split


def dw_share(count: int, tiles: int, card: Card, *, is_split: bool) -> int:
    """How many of a group's `count` patches go into one partial sum of dW's `tiles`."""
    shares = pl.cdiv(2 * card.multiprocessors, tiles)
    if is_split:
        shares = max(shares, pl.cdiv(count, LONGEST_GRADIENT_SUM))
    return max(pl.cdiv(count, shares), _LEAST_SHARE)


# Under 64 rows, so that Hopper's asynchronous matmuls stay in the staged kernel's main loop.
REPAIR = Tiling(32, 128, 16)
